"""Convolutions as the implicit GEMM.

Its loads are vectors only along channels, or along taps that are aligned, as in a patch embedding. So a
"staged" configuration first copies x and the weight to channels-last, where they are not so already.
"""

import math
from collections.abc import Sequence
from typing import Any

from fused_vendor.backends.triton import tensors
from fused_vendor.backends.triton.block_cost import BlockCost
from fused_vendor.backends.triton.calls import KernelCall, entries_in, extent, stride_arguments
from fused_vendor.backends.triton.gemm import Config, matrix_strides
from fused_vendor.backends.triton.launch import Run, activation_constants
from fused_vendor.backends.triton.rows import Tile
from fused_vendor.backends.triton.tensors import TritonTensors, extents
from fused_vendor.core.layouts import Output, Strided, channels_last_order, has_matrix_form, vector_layout
from fused_vendor.core.problems.convolution import Convolution
from fused_vendor.core.problems.tensors import TensorProblem

# Fitted on 145 convolutions. The last block is for 16 filters or fewer.
BLOCKS = {
    (128, 256, 64, 8, 3): BlockCost(0.68, 0.81, 5.3),
    (128, 128, 64, 4, 3): BlockCost(0.52, 0.44, 2.5),
    (64, 128, 128, 4, 3): BlockCost(0.54, 0.0, 2.9),
    (64, 128, 64, 4, 4): BlockCost(0.34, 0.29, 1.2),
    (128, 64, 64, 4, 3): BlockCost(0.42, 0.34, 1.2),
    (64, 64, 128, 4, 4): BlockCost(0.39, 0.0, 2.1),
    (64, 64, 64, 4, 3): BlockCost(0.38, 0.20, 0.6),
    (64, 32, 128, 4, 4): BlockCost(0.33, 0.31, 1.1),
    (64, 16, 32, 4, 3): BlockCost(0.56, 0.10, 0.3),
}
COSTS = {Config(kind, *block): cost for kind in ("direct", "staged") for block, cost in BLOCKS.items()}
CONFIGS = {config.name: config for config in COSTS}
STAGING_TILE = Tile(64, 64, 4)
# Below this many multiply-adds, more launches cost more than slow loads.
STAGE_FROM_PRODUCTS = 5e7
STAGING_MICROSECONDS = 2.2
STAGED_ELEMENTS_PER_MICROSECOND = 7.6e5
# What an SM loses on each block of x where channels are not innermost. It favours wide tiles.
GATHERED_ELEMENTS_PER_MICROSECOND = 4e4


def _worth_staging(conv: Convolution) -> list[str]:
    if conv.channels % 8 or conv.is_pointwise:
        return []
    return [
        name
        for name, tensor in (("input", conv.x), ("weight", conv.weight))
        if tensor.strides[1] != 1 and 0 not in tensor.shape and has_matrix_form(tensor.meta(), tensor.shape)
    ]


def _microseconds(problem: TensorProblem, conv: Convolution, config: Config, staged: list[str]) -> float:
    blocks = conv.groups * config.tiles(conv.m, conv.filters)
    total = COSTS[config].total(config, blocks, conv.k, problem.device)
    for name in staged:
        elements = math.prod(problem.operands[name].shape)
        total += STAGING_MICROSECONDS + elements / STAGED_ELEMENTS_PER_MICROSECOND
    if conv.x.strides[1] != 1 and "input" not in staged:
        per_sm = math.ceil(blocks / max(1, problem.device.sm_count))
        total += per_sm * config.block_m * conv.k / GATHERED_ELEMENTS_PER_MICROSECOND
    return total


def _innermost_first(tensor: Strided) -> tuple[Any, ...]:
    first, second, *spatial = tensor.broadcast(tensor.shape)
    return stride_arguments(first, second, *reversed(spatial))


class TritonConv(TritonTensors):
    entries = entries_in("conv", "conv", "to_channels_last")

    def counts(self, problem: TensorProblem) -> Sequence[int]:
        conv = Convolution(problem)
        positions = conv.x.shape[0] * math.prod(conv.x.shape[2:])
        programs = conv.groups * CONFIGS[self.configs(problem)[-1]].tiles(conv.m, conv.filters)
        return conv.m, conv.k, positions, programs, conv.groups * (conv.filters + 256)

    def configs(self, problem: TensorProblem) -> Sequence[str]:
        can_stage = bool(_worth_staging(Convolution(problem)))
        return [
            name
            for name, config in CONFIGS.items()
            if config.suits_dtype(problem.dtype, problem.device) and (config.loads == "direct" or can_stage)
        ]

    def default_config(self, problem: TensorProblem) -> str:
        return self.fastest(problem)[1]

    def fastest(self, problem: TensorProblem) -> tuple[float, str]:
        """The estimated microseconds of the default configuration, and its name."""
        conv = Convolution(problem)
        staged = _worth_staging(conv) if conv.products >= STAGE_FROM_PRODUCTS else []
        *usual, thin = [name for name in self.configs(problem) if name.startswith("staged") == bool(staged)]
        names = usual if conv.filters > 16 and usual else [thin]
        estimates = [(_microseconds(problem, conv, CONFIGS[name], staged), name) for name in names]
        return min(estimates, key=lambda estimate: estimate[0])

    def _staging_call(self, problem: TensorProblem, tensor: Strided) -> KernelCall:
        copy = Output(tensor.shape, tensor.dtype, channels_last_order(len(tensor.shape)))
        strides = tuple(tensors.position_strides(each, tensor.shape) for each in (tensor, copy.strided))
        launch = self.matrix_launch(problem, "to_channels_last", STAGING_TILE, tensor.shape)
        return launch(tensor, outputs=[copy], strides=strides)

    def kernel_calls(self, problem: TensorProblem, config: str) -> Sequence[KernelCall]:
        chosen, conv = CONFIGS[config], Convolution(problem)
        operands = {"input": conv.x, "weight": conv.weight}
        staging = {
            name: self._staging_call(problem, operands[name]) for name in self._staged(problem, config)
        }
        x, weight = (operands | {name: call.outputs[0].strided for name, call in staging.items()}).values()
        bias, scale, residual = map(problem.operands.get, ("bias", "output_scale", "residual"))
        maps = scale, residual, problem.results[0].strided
        epilogue = [matrix_strides(None if bias is None else vector_layout(bias.meta()))]
        epilogue += [tensors.position_strides(each, conv.out_shape) for each in maps]
        inputs = x, weight, bias, scale, residual
        call = self.launch(problem, "conv", conv.groups * chosen.tiles(conv.m, conv.filters), chosen.options)(
            *inputs,
            strides=(_innermost_first(x), _innermost_first(weight), *epilogue),
            m=extent(conv.m),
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
        return _worth_staging(Convolution(problem)) if CONFIGS[config].loads == "staged" else []

    def join(self, problem: TensorProblem, config: str, runs: Sequence[Run]) -> Run:
        copies = dict(zip(self._staged(problem, config), runs, strict=False))
        if not copies:
            return runs[0]
        of_x, of_weight = (copies.get(name, lambda tensor: tensor) for name in ("input", "weight"))
        return lambda x, weight, *epilogue: runs[-1](of_x(x), of_weight(weight), *epilogue)
