"""Convolutions as the implicit GEMM.

Its loads are vectors only along channels, or along taps that are aligned, as in a patch embedding. So a
"staged" configuration first copies x and the weight to channels-last, where they are not so already.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fused_vendor.backends import decline_extents
from fused_vendor.backends.triton.calls import Integer, KernelCall, Pointer, stride_arguments
from fused_vendor.backends.triton.gemm import Config, largest_that_fills, matrix_strides
from fused_vendor.backends.triton.launch import Run, activation_constants, decline_erf
from fused_vendor.backends.triton.rows import Tile
from fused_vendor.backends.triton.tensors import TritonTensors, by_position, extents, pointers, tile_count
from fused_vendor.layouts import Output, Strided, channels_last_order, has_matrix_form, vector_layout
from fused_vendor.problems.convolution import Convolution
from fused_vendor.problems.tensors import TensorProblem
from fused_vendor.registry import Decline

BLOCKS = (
    (128, 256, 64, 8, 3),
    (128, 128, 64, 4, 3),
    (64, 128, 64, 4, 4),
    (128, 64, 64, 4, 3),
    (64, 64, 64, 4, 3),
    (64, 16, 32, 4, 3),
)
CONFIGS = {
    config.name: config
    for config in (Config(kind, *block) for kind in ("direct", "staged") for block in BLOCKS)
}
STAGING_TILE = Tile(64, 64, 4)
# Below this many multiply-adds, more launches cost more than slow loads.
STAGE_FROM_PRODUCTS = 5e7


def _worth_staging(conv: Convolution) -> list[str]:
    def is_eligible(tensor: Strided) -> bool:
        return (
            tensor.strides[1] != 1 and 0 not in tensor.shape and has_matrix_form(tensor.meta(), tensor.shape)
        )

    is_pointwise = conv.k == conv.channels and set(conv.steps) == {1} and not any(conv.padding)
    if conv.channels % 8 or is_pointwise:
        return []
    return [name for name, tensor in (("input", conv.x), ("weight", conv.weight)) if is_eligible(tensor)]


def _innermost_first(tensor: Strided) -> tuple[Any, ...]:
    first, second, *spatial = tensor.broadcast(tensor.shape)
    return stride_arguments(first, second, *reversed(spatial))


class TritonConv(TritonTensors):
    entries = (("triton_kernels/conv.py", "conv"), ("triton_kernels/conv.py", "to_channels_last"))

    def decline(self, problem: TensorProblem) -> Decline | None:
        conv = Convolution.of(problem)
        positions = conv.x.shape[0] * math.prod(conv.x.shape[2:])
        programs = conv.groups * CONFIGS[self.configs(problem)[-1]].tiles(conv.m, conv.filters)
        return decline_erf(problem.options["activation"], problem.dtype) or decline_extents(
            conv.m, conv.k, positions, programs, conv.groups * (conv.filters + 256)
        )

    def configs(self, problem: TensorProblem) -> Sequence[str]:
        can_stage = bool(_worth_staging(Convolution.of(problem)))
        return [
            name
            for name, config in CONFIGS.items()
            if config.suits_dtype(problem.dtype, problem.device) and (config.loads == "direct" or can_stage)
        ]

    def default_config(self, problem: TensorProblem) -> str:
        conv = Convolution.of(problem)
        stages = _worth_staging(conv) and conv.products >= STAGE_FROM_PRODUCTS
        configs = [
            CONFIGS[name] for name in self.configs(problem) if name.startswith("staged") == bool(stages)
        ]
        if conv.filters <= 16:
            return configs[-1].name
        # A large tile has an SM nearly to itself, so it needs two waves to hide its ends.
        least = 2 * problem.device.sm_count / conv.groups
        configs = [
            each
            for each in configs
            if each.block_m * each.block_n < 128**2 or each.tiles(conv.m, conv.filters) >= least
        ]
        return largest_that_fills(
            configs[:-1] or configs, conv.m, conv.filters, problem.device, conv.groups
        ).name

    def _staging_call(self, tensor: Strided) -> KernelCall:
        copy = Output(tensor.shape, tensor.dtype, channels_last_order(len(tensor.shape)))
        n = tensor.shape[1]
        m = math.prod(tensor.shape) // n
        return self.call(
            "to_channels_last",
            tile_count(STAGING_TILE, m, n),
            [Pointer.to(tensor)],
            [copy],
            STAGING_TILE,
            strides=tuple(matrix_strides(by_position(each, tensor.shape)) for each in (tensor, copy.strided)),
            m=Integer.aligned(m, bits=32),
            n=Integer.aligned(n, bits=32),
        )

    def kernel_calls(self, problem: TensorProblem, config: str) -> Sequence[KernelCall]:
        chosen, conv = CONFIGS[config], Convolution.of(problem)
        operands = {"input": conv.x, "weight": conv.weight}
        staging = {name: self._staging_call(operands[name]) for name in self._staged(problem, config)}
        x, weight = (operands | {name: call.outputs[0].strided for name, call in staging.items()}).values()
        bias, scale, residual = map(problem.operands.get, ("bias", "output_scale", "residual"))
        epilogue: list[Any] = [
            bias and vector_layout(bias.meta()),
            *[
                each and by_position(each, conv.out_shape)
                for each in (scale, residual, problem.results[0].strided)
            ],
        ]
        call = self.call(
            "conv",
            conv.groups * chosen.tiles(conv.m, conv.filters),
            [Pointer.to(x), Pointer.to(weight), *pointers(problem, "bias", "output_scale", "residual")],
            problem.results,
            chosen.options,
            strides=(_innermost_first(x), _innermost_first(weight), *map(matrix_strides, epilogue)),
            m=Integer.aligned(conv.m, bits=32),
            sizes=extents(*x.shape[:1:-1]),
            out_sizes=extents(*conv.out_shape[:1:-1]),
            GROUPS=conv.groups,
            FILTERS=conv.filters,
            CHANNELS=conv.channels,
            K=conv.k,
            TAPS=weight.shape[:1:-1],
            STEPS=conv.steps[::-1],
            PADDING=conv.padding[::-1],
            DILATION=conv.dilation[::-1],
            PADDED=conv.leaves_input[::-1],
            CHANNELS_INSIDE=x.strides[1] == 1,
            **activation_constants(problem.options["activation"], problem.dtype, problem.device),
            **chosen.constants(problem.dtype, problem.tf32, problem.device),
        )
        return [*staging.values(), call]

    def _staged(self, problem: TensorProblem, config: str) -> list[str]:
        return _worth_staging(Convolution.of(problem)) if CONFIGS[config].loads == "staged" else []

    def join(self, problem: TensorProblem, config: str, runs: Sequence[Run]) -> Run:
        copies = dict(zip(self._staged(problem, config), runs, strict=False))
        if not copies:
            return runs[0]
        of_x, of_weight = (copies.get(name, lambda tensor: tensor) for name in ("input", "weight"))
        return lambda x, weight, *epilogue: runs[-1](of_x(x), of_weight(weight), *epilogue)
