"""Attention's three projections on 4-bit weights as one Triton kernel."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.triton import four_bit
from fused_vendor.backends.triton.calls import Integer, KernelCall, Pointer, entries_in, stride_arguments
from fused_vendor.backends.triton.gemm import matrix_strides
from fused_vendor.backends.triton.launch import Run, TritonImplementation
from fused_vendor.core.layouts import Output, dense_strides
from fused_vendor.core.op import Launch, Resize, Sizes, Tensors, Variant
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.problems.qkv import QkvProblem
from fused_vendor.core.reasons import Decline

HEAD_SIZES = (16, 32, 64, 128)
PARTS_AT = 11  # among the op's tensors


def _works_on_heads(problem: QkvProblem) -> bool:
    return bool(problem.norm_weights or problem.tables or problem.caches)


def _tile(problem: QkvProblem, config: str) -> four_bit.FourBitConfig:
    chosen = four_bit.CONFIGS[config]
    if not _works_on_heads(problem):
        return chosen
    return replace(chosen, block_n=problem.head_size, warps=max(4, problem.head_size // 16))


def _made(problem: QkvProblem) -> Sequence[GemmProblem]:
    """The products whose results are allocated, in the order of the kernel's parameters."""
    q, k, v = problem.products
    return [q] if problem.caches else [k, v, q]


def _programs(problem: QkvProblem, tile: four_bit.FourBitConfig, m: int) -> int:
    return sum(tile.tiles(m, each.n) for each in problem.products)


class TritonFourBitQkv(TritonImplementation[QkvProblem]):
    entries = entries_in("four_bit_qkv", "four_bit_qkv")

    def decline(self, problem: QkvProblem) -> Decline | None:
        if _works_on_heads(problem) and problem.head_size not in HEAD_SIZES:
            return Decline("unsupported_shape", f"the head size must be one of {HEAD_SIZES}")
        whole = problem.as_one_product(max(HEAD_SIZES))
        return decline_extents(whole.m, whole.n, whole.k)

    def configs(self, problem: QkvProblem) -> Sequence[str]:
        first = problem.products[0]
        suited = [name for name, config in four_bit.CONFIGS.items() if config.suits(first)]
        return [name for name in suited if _tile(problem, name).fits(problem.device)]

    def _default(self, problem: QkvProblem, m: int) -> str:
        configs = [four_bit.CONFIGS[name] for name in self.configs(problem)]
        return four_bit.default_among(configs, m, problem.as_one_product(1).n, problem.device).name

    def default_config(self, problem: QkvProblem) -> str:
        return self._default(problem, problem.products[0].m)

    def variant_of(self, problem: QkvProblem, config: str | None) -> Variant | None:
        default = lru_cache(2048)(partial(self._default, problem))
        return None if config is None else lambda sizes: default(-(-sizes[1] // 8) * 8)

    def kernel_calls(self, problem: QkvProblem, config: str) -> Sequence[KernelCall]:
        products, tile = problem.products, _tile(problem, config)
        first, position = products[0], problem.position
        norms, tables = (*(problem.norm_weights or (None, None)), None), problem.tables or (None, None)
        outs = [matrix_strides(each.out) for each in products]
        outs[1:] = [stride_arguments(*each.strides) for each in problem.caches] or outs[1:]
        scalars = {
            "strides": tuple(
                (
                    matrix_strides(four_bit.x_for(each, "weight")),
                    four_bit.strides_of(each, "weight"),
                    *map(matrix_strides, (each.bias, norm)),
                    out,
                )
                for each, norm, out in zip(products, norms, outs, strict=True)
            ),
            "table_strides": tuple(map(matrix_strides, tables)),
            "position_stride": Integer(position.strides[0]) if position and position.shape else None,
            "m": Integer(first.m, bits=32),
            "length": Integer(first.out_shape[-2] if problem.caches else 1, bits=32),
            "slots": Integer(problem.caches[0].shape[2] if problem.caches else 0),
            "eps": problem.eps,
            "WIDTHS": tuple(each.n for each in products),
            "INTERLEAVED": problem.interleaved,
            "PTX": problem.device.kind == "cuda",
            "GROUPS": tuple(map(four_bit.group_of, products)),
            **tile.loop(*products),
        }
        outputs = [Output(each.out_shape, problem.dtype) for each in _made(problem)]
        others = *[each.bias for each in products], *norms[:2], *tables, position
        tensors = [pointer for each in products for pointer in four_bit.pointers_of(each, "weight")]
        tensors += map(Pointer.to, (*others, *problem.caches, *outputs))
        # Triton keeps an assertion only with `debug`, which would also check every sum of integers.
        asserts = problem.caches and not scalars["PTX"]
        options = tile.options | ({"debug": True, "sanitize_overflow": False} if asserts else {})
        programs, varying = _programs(problem, tile, first.m), ("m", "length", "table_strides")
        return [
            KernelCall("four_bit_qkv", "four_bit_qkv", programs, tensors, outputs, scalars, options, varying)
        ]

    def join(self, problem: QkvProblem, config: str, runs: Sequence[Run]) -> Run:
        (project,), format = runs, problem.products[0].format
        assert format
        end = PARTS_AT + 3 * len(format.kinds)

        def run(*given: Any) -> Any:
            operands = four_bit.operands_of(given[0], given[1:4], given[PARTS_AT:end])
            if problem.caches:
                return project(*operands, *given[4:PARTS_AT], given[-1], *given[end:-1])
            k, v, q = project(*operands, *given[4:PARTS_AT], None)
            return q, k, v

        return run

    def resizer(self, problem: QkvProblem, config: str, runs: Sequence[partial[Any]]) -> Resize:
        tile, made = _tile(problem, config), _made(problem)
        tables = runs[0].args[1][2]

        def resized(sizes: Sizes, _: Tensors) -> Run:
            m, leading = sizes[1:3]
            batched = [(*each[:2], leading[-1], each[3]) if each[2:] else each for each in tables]
            varying = m, leading[-1], tuple(batched)
            shapes = [(*leading, each.n) for each in made]
            outputs = [(shape, dense_strides(shape), problem.dtype) for shape in shapes]
            run = partial(runs[0].func, _programs(problem, tile, m), varying, (), outputs)
            return self.join(problem, config, [run])

        return resized

    def prepare(self, problem: QkvProblem, config: str) -> Launch:
        launch = super().prepare(problem, config)
        if not (orders := sum(each.weight_order is not None for each in problem.products)):
            return launch
        return replace(launch, launches=1 + orders, note="x is first put in the weights' order")
