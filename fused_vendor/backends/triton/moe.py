"""`moe` as Triton kernels: up to two that sort the pairs, two grouped products, and the weighted sum.

The host never learns the routing. Each product is launched with as many programs as the worst routing needs,
and those that find no tile end at once.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from math import ceil
from operator import itemgetter
from typing import Any

import torch

from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.triton.calls import (
    Caller,
    Descriptor,
    Integer,
    KernelCall,
    caller,
    dependent_launch,
    entries_in,
    stride_arguments,
)
from fused_vendor.backends.triton.four_bit import NO_STRIDES
from fused_vendor.backends.triton.gemm import BAND_ROWS, dot_precision, matrix_strides
from fused_vendor.backends.triton.launch import Run, TritonImplementation, activation_constants, decline_erf
from fused_vendor.backends.triton.moe_configs import CONFIGS, Block, Config, default_config
from fused_vendor.core.layouts import Output, Strided
from fused_vendor.core.op import Resize, Sizes, Tensors, Variant
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.moe import MoeProblem
from fused_vendor.core.reasons import Decline
from fused_vendor.core.schemes import SPAN

MAX_EXPERTS = 2048  # the sort holds a count for each in registers
# Up to this many pairs, the products find their own rows, and nothing is sorted.
UNSORTED_PAIRS = 32
# Up to this many, the sort needs no launch that counts first.
UNCOUNTED_PAIRS = 1024
SORT_BLOCK = 128
MAX_STRETCHES = 128  # each program of the sort reads the counts of all
SUM_ELEMENTS = 1024  # in a program of `sum_experts`
TOKEN_BYTES = 16384  # of weights, which a program of `down_and_sum` loads at a time
MAX_CHOICES = 8  # of a token, that are loaded at a time
OF_A_WEIGHT = ("", "_scale", "_zeros", "_order", "_bias")  # its operands, as the products take them


def sorting_launches(problem: MoeProblem) -> int:
    return (problem.pairs > UNSORTED_PAIRS) + (problem.pairs > UNCOUNTED_PAIRS)


def _ids_in_registers(problem: MoeProblem) -> int | None:
    return None if sorting_launches(problem) else 16 if problem.pairs <= 16 else UNSORTED_PAIRS


def _caller(problem: MoeProblem, kernel: str, programs: int, sizes: dict[str, int], **options: int) -> Caller:
    """`sizes` are the scalars that follow the number of tokens."""
    module = "moe_grouping" if kernel.endswith("_pairs") else "moe"
    dependent = dependent_launch(problem.device)
    return partial(
        caller(module, kernel, programs, problem.device, **options, **dependent),
        varying=tuple(sizes),
        id_strides=matrix_strides(problem.expert_ids),
        EXPERTS=problem.experts,
        TOP_K=problem.top_k,
        WIDTH=problem.width,
        INNER=problem.inner,
        DEPENDENT=bool(dependent),
        **{name: Integer(size, bits=32) for name, size in sizes.items()},
    )


def sorting_calls(problem: MoeProblem, tile_rows: int) -> list[KernelCall]:
    """The last call's outputs are the tables that triton_kernels/moe_grouping.py describes."""
    span = ceil(problem.pairs / (MAX_STRETCHES * SORT_BLOCK)) * SORT_BLOCK
    stretches, tile_count = ceil(problem.pairs / span), problem.most_tiles(tile_rows)
    bins = max(32, power_of_two_at_least(problem.experts))
    sizes = {"pair_count": problem.pairs, "span": span}
    counts = Output((stretches, bins), torch.int32) if problem.pairs > UNCOUNTED_PAIRS else None
    tables = [Output((problem.pairs,), torch.int32), Output((tile_count, 4), torch.int32)]
    tiling = {"ALL_PAIRS": UNCOUNTED_PAIRS, "TILE_ROWS": tile_rows, "BAND": BAND_ROWS // tile_rows}
    count = _caller(problem, "count_pairs", stretches, sizes, num_warps=8)
    sort = _caller(problem, "sort_pairs", stretches, sizes | {"tile_count": tile_count}, num_warps=8)
    calls = [count(problem.expert_ids, outputs=[counts], BINS=bins, BLOCK=512)] if counts else []
    return [*calls, sort(problem.expert_ids, counts, outputs=tables, BINS=bins, BLOCK=SORT_BLOCK, **tiling)]


def _operands(problem: MoeProblem, weight: str) -> list[Any]:
    return [getattr(problem, weight + suffix) for suffix in OF_A_WEIGHT]


def _scaling(problem: MoeProblem, name: str, depth: int) -> dict[str, Any]:
    """The scalars that go with that weight and its parts. A step along K must stay under one scale."""
    weight, scale, *others = _operands(problem, name)
    strides = [each and stride_arguments(*each.broadcast(each.shape)) for each in (scale, *others)]
    changes_along_k, format = scale is not None and scale.shape[2] > 1, problem.format
    group = format.group_size(weight.shape[2] * format.packing, scale.meta()) if format else SPAN
    step = min(depth, group) if changes_along_k or problem.is_four_bit else depth
    return {
        "weight_strides": stride_arguments(*weight.strides),
        "scale_strides": strides[0],
        "other_strides": tuple(each or NO_STRIDES for each in strides[1:3]) if problem.is_four_bit else None,
        "bias_strides": strides[3],
        "FORMAT": format.name if format and problem.is_four_bit else None,
        "GROUP": group,
        "STEPS": depth // step,
        "SCALE_ROWS": SPAN if scale and scale.shape[1] < weight.shape[1] else 1,
        "HAS_FP8": weight.dtype == torch.float8_e4m3fn and problem.device.has_fp8,
        "BLOCK_K": step,
    }


def _product_calls(problem: MoeProblem, config: Config, tables: Sequence[Output | None]) -> list[KernelCall]:
    hidden = Output((problem.pairs, problem.inner), problem.dtype)
    is_sorted = config.loads == "tma" and tables[0] is not None

    def product(
        kernel: str, block: Block, x: Any, name: str, parts: int, out: Output, *others: Any, **scalars: Any
    ) -> Any:
        """The named weight is `parts` matrices, one below the other. A tile takes the same rows of each."""
        weight, *of_weight = _operands(problem, name)
        n, k = out.shape[1], weight.shape[2]
        block_n, block_k = block.cols // parts, block.depth * 2 // problem.dtype.itemsize
        operand: Strided | Descriptor = weight
        if config.loads == "tma":
            stacked = 1 if problem.interleaved else parts
            shape = (problem.experts, stacked, weight.shape[1] // stacked, k)
            strides = (weight.strides[0], shape[2] * weight.strides[1], weight.strides[1], 1)
            operand = Descriptor(weight.dtype, shape, strides, (1, stacked, block.cols // stacked, block_k))
            if x is hidden and is_sorted:
                x = Descriptor(x.dtype, tuple(x.shape), x.strides, (config.rows, block_k))
        programs, sizes = problem.most_tiles(config.rows) * ceil(n / block_n), {"pair_count": problem.pairs}
        return _caller(problem, kernel, programs, sizes, num_warps=block.warps, num_stages=block.stages)(
            *(x, operand, *of_weight, *others, problem.expert_ids, *tables),
            outputs=[out],
            PRECISION=dot_precision(problem.tf32, problem.device),
            ALL_PAIRS=_ids_in_registers(problem),
            BLOCK_M=config.rows,
            BLOCK_N=block_n,
            **_scaling(problem, name, block_k),
            **scalars,
        )

    gating = activation_constants(problem.activation, problem.dtype, problem.device)
    gating |= {"x_strides": matrix_strides(problem.x), "SORTED": is_sorted}
    gating |= {
        "INTERLEAVED": problem.interleaved,
        "limit": problem.limit,
        "up_offset": problem.up_offset or None,
    }
    on_input = problem.expert_weights if problem.weights_on_input else None
    gating["share_strides"] = on_input and matrix_strides(on_input)
    up = product("experts_up", config.up, problem.x, "gate_up", 2, hidden, on_input, **gating)
    if config.down is None:
        return [up, _down_and_sum(problem, hidden, config.token_cols)]
    pair_rows = Output((problem.pairs, problem.width), problem.dtype)
    down = product("experts_down", config.down, hidden, "down", 1, pair_rows)
    return [up, down, _sum_experts(problem, pair_rows)]


def _choices_at_once(problem: MoeProblem) -> int:
    return min(MAX_CHOICES, power_of_two_at_least(problem.top_k))


def _last_call(problem: MoeProblem, kernel: str, rows: int, cols: int, *inputs: Any, **scalars: Any) -> Any:
    """It applies the router's weights and the residual, to tiles of `rows` tokens."""
    shares = None if problem.weights_on_input else problem.expert_weights
    programs = ceil(problem.tokens / rows) * ceil(problem.width / cols)
    return _caller(problem, kernel, programs, {"token_count": problem.tokens}, num_warps=4, num_stages=1)(
        *(*inputs, problem.expert_ids, shares, problem.residual),
        outputs=[Output(problem.out_shape, problem.out_dtype)],
        share_strides=matrix_strides(problem.expert_weights),
        residual_strides=matrix_strides(problem.residual),
        ROWS=rows,
        COLS=cols,
        CHOICES=_choices_at_once(problem),
        **scalars,
    )


def _sum_experts(problem: MoeProblem, pair_rows: Output | None) -> KernelCall:
    cols = min(SUM_ELEMENTS, power_of_two_at_least(problem.width))
    return _last_call(problem, "sum_experts", SUM_ELEMENTS // cols, cols, pair_rows)


def _down_and_sum(problem: MoeProblem, hidden: Output, cols: int) -> KernelCall:
    depth = TOKEN_BYTES // (_choices_at_once(problem) * cols * problem.down.dtype.itemsize)
    scalars = _scaling(problem, "down", min(depth, power_of_two_at_least(problem.inner)))
    inputs = hidden, problem.down, problem.down_scale, problem.down_bias
    return _last_call(problem, "down_and_sum", 1, cols, *inputs, **scalars)


@cache
def _pickers(inputs: tuple[str, ...], weights_on_input: bool) -> list[Any]:
    """What each of four kernels takes from the op's tensors, followed by a None for all that it lacks."""
    before, after = ("expert_weights", "") if weights_on_input else ("", "expert_weights")
    gate_up, down = [[name + suffix for suffix in OF_A_WEIGHT] for name in ("gate_up", "down")]
    last = "expert_ids", after, "residual"
    kernels = (
        ("x", *gate_up, before, "expert_ids"),
        (*down, "expert_ids"),
        ("down", "down_scale", "down_bias", *last),
        last,
    )
    return [itemgetter(*[inputs.index(name) if name in inputs else -1 for name in each]) for each in kernels]


def _with_tokens(problem: MoeProblem, sizes: Sizes) -> MoeProblem:
    return replace(problem, out_shape=(*sizes[2], problem.width))


class TritonMoe(TritonImplementation[MoeProblem]):
    entries = entries_in("moe_grouping", "count_pairs", "sort_pairs")
    entries += entries_in("moe", "experts_up", "experts_down", "sum_experts", "down_and_sum")

    def decline(self, problem: MoeProblem) -> Decline | None:
        if problem.experts > MAX_EXPERTS:
            return Decline("too_large", f"there must be at most {MAX_EXPERTS} experts, got {problem.experts}")
        if problem.down_bias and not problem.inner:
            return Decline("empty_reduction", "experts with a bias must have a hidden feature")
        widest = max(problem.width, 2 * problem.inner)
        most_programs = max(problem.tokens, problem.most_tiles(16)) * ceil(widest / 4)
        return decline_erf(problem.activation, problem.dtype) or decline_extents(
            problem.pairs, widest, most_programs
        )

    def configs(self, problem: MoeProblem) -> Sequence[str]:
        return [name for name, config in CONFIGS.items() if config.suits(problem)]

    def default_config(self, problem: MoeProblem) -> str:
        return default_config(problem).name

    def variant_of(self, problem: MoeProblem, config: str | None) -> Variant:
        def variant(sizes: Sizes) -> tuple[Any, ...]:
            resized = _with_tokens(problem, sizes)
            is_declined = self.decline(resized) is not None
            return is_declined, default_config(resized), sorting_launches(resized), _ids_in_registers(resized)

        return variant

    def kernel_calls(self, problem: MoeProblem, config: str) -> Sequence[KernelCall]:
        if not problem.has_products:
            return [_sum_experts(problem, None)]
        chosen = CONFIGS[config]
        sorting = sorting_calls(problem, chosen.rows) if sorting_launches(problem) else []
        return [*sorting, *_product_calls(problem, chosen, sorting[-1].outputs if sorting else (None, None))]

    def join(self, problem: MoeProblem, config: str, runs: Sequence[Run]) -> Run:
        of_up, of_down, of_token, of_sum = _pickers(problem.inputs, problem.weights_on_input)
        if not problem.has_products:
            return lambda *given: runs[0](None, *of_sum((*given, None)))
        sorting = runs[: sorting_launches(problem)]
        project_up, *project_down, add_up = runs[len(sorting) :]

        def run(*given: Any) -> Any:
            ids, given = given[3], (*given, None)
            tables = sorting[-1](ids, sorting[0](ids) if sorting[1:] else None) if sorting else (None, None)
            rows = project_up(*of_up(given), *tables)
            if not project_down:
                return add_up(rows, *of_token(given))
            rows = project_down[0](rows, *of_down(given), *tables)  # this frees the hidden rows
            return add_up(rows, *of_sum(given))

        return run

    def resizer(self, problem: MoeProblem, config: str, runs: Sequence[partial[Any]]) -> Resize:
        def resized(sizes: Sizes, _: Tensors) -> Run:
            calls = self.kernel_calls(_with_tokens(problem, sizes), config)
            fitted = [partial(run.func, *call.sizes()) for run, call in zip(runs, calls, strict=True)]
            return self.join(problem, config, fitted)

        return resized
