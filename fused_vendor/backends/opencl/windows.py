"""Convolutions and pools. One spatial dimension is taken as two, of which the first has size 1."""

import math
from collections.abc import Sequence

import torch

from fused_vendor.backends.opencl.calls import KernelCall, OpenCLImplementation, entry
from fused_vendor.backends.opencl.driver import Limits
from fused_vendor.backends.opencl.operands import Operand
from fused_vendor.backends.opencl.tiles import TILES, ranked_tiles
from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.core.layouts import Strided
from fused_vendor.core.problems.convolution import Convolution, window_spans
from fused_vendor.core.problems.tensors import TensorProblem

TILED, DIRECT, POOL = entry("conv", "tiled_conv"), entry("direct_conv", "direct_conv"), entry("pool", "pool")
GROUP_ITEMS = (256, 64, 16)  # for the kernels with one work-item for each result
MAX_DIRECT_K = 256  # it makes one long sum, whose error grows with its length
LEAST_TILED_FILTERS = 8


def _pair(values: Sequence[int], first: int) -> tuple[int, ...]:
    return (first, *values)[-2:]


def _image_dims(tensor: Strided, shape: Sequence[int]) -> list[tuple[int, int]]:
    """Broadcast to `shape`, as [N, C, H, W]."""
    dims = list(zip(shape, tensor.broadcast(shape), strict=True))
    return dims if len(dims) == 4 else [*dims[:2], (1, 0), dims[2]]


def _windows(
    x: Operand, channels: int, out_shape: Sequence[int], *window: Sequence[int]
) -> tuple[tuple[int, ...], int]:
    """The structure `Windows` in cpp/opencl/windows.cl, and the farthest coordinate of a tap."""
    taps, steps, padding, dilation = map(_pair, window, (1, 1, 0, 1))
    out_sizes = _pair(out_shape[2:], 1)
    spans = window_spans(taps, dilation)
    reach = max((count - 1) * step + span for count, step, span in zip(out_sizes, steps, spans, strict=True))
    fields = (*x.strides, channels, *x.shape[2:], *out_sizes, *taps, *steps, *padding, *dilation)
    return fields, max(reach, max(x.shape[2:]) + max(padding))


def _is_channels_last(problem: TensorProblem) -> int:
    order = problem.results[0].order
    return int(order is not None and list(order) != sorted(order))


def _direct_configs(limits: Limits) -> list[str]:
    return [f"direct_{items}" for items in GROUP_ITEMS if items <= limits.group_items][:2]


def _direct_items(config: str) -> int:
    return int(config.removeprefix("direct_"))


class OpenCLConv(OpenCLImplementation[TensorProblem]):
    entries = (TILED, DIRECT)

    def configs_on(self, problem: TensorProblem, limits: Limits) -> Sequence[str]:
        conv = Convolution(problem)
        tiled = ranked_tiles(conv.groups, conv.m, conv.filters, limits)
        direct = _direct_configs(limits) if conv.k <= MAX_DIRECT_K else []
        return [*direct, *tiled] if conv.filters < LEAST_TILED_FILTERS else [*tiled, *direct]

    def kernel_call(self, problem: TensorProblem, config: str) -> KernelCall:
        conv, result = Convolution(problem), problem.results[0]
        shape, taps = conv.out_shape, conv.weight.shape[2:]

        def like_result(tensor: Strided | None) -> Operand | None:
            """With a row for each group and position, and a column for each filter of the group."""
            if tensor is None:
                return None
            images, (_, step), *positions = _image_dims(tensor, shape)
            groups = (conv.groups, conv.filters * step)
            return Operand.of(tensor.dtype, [groups, images, *positions, (conv.filters, step)])

        x = Operand.of(problem.dtype, _image_dims(conv.x, conv.x.shape))
        filters, channels, *window = _image_dims(conv.weight, conv.weight.shape)
        weight = Operand.of(problem.dtype, [filters, *window, channels], contiguous=True)
        bias = problem.operands.get("bias")
        bias = bias and bias.viewed(lambda vector: vector[(..., *[None] * len(taps))])
        epilogue = [bias, problem.operands.get("output_scale"), problem.operands.get("residual")]
        inputs, out = [x, weight, *map(like_result, epilogue)], like_result(result.strided)
        assert out is not None

        windows, reach = _windows(x, conv.channels, shape, taps, conv.steps, conv.padding, conv.dilation)
        scalars = (ACTIVATIONS.index(problem.options["activation"]), windows, conv.m, conv.filters)
        if tile := TILES.get(config):
            is_half = int(problem.dtype == torch.float16)
            defines = tile.defines() | {"IS_HALF": is_half, "A_ALONG_K": 1, "B_ALONG_K": 1}
            groups = tile.groups(conv.groups, conv.m, conv.filters)
            reach = max(reach, math.prod(taps) * (conv.channels + 3))
            return KernelCall(TILED, defines, groups, tile.items, inputs, out, result, scalars, reach)
        items, more = _direct_items(config), (conv.groups, _is_channels_last(problem))
        groups = math.ceil(out.count / items)
        return KernelCall(DIRECT, {"PACK": 1}, groups, items, inputs, out, result, (*scalars, *more), reach)


class OpenCLPool(OpenCLImplementation[TensorProblem]):
    entries = (POOL,)

    def configs_on(self, problem: TensorProblem, limits: Limits) -> Sequence[str]:
        return _direct_configs(limits)

    def kernel_call(self, problem: TensorProblem, config: str) -> KernelCall:
        images, result, options = problem.first.with_dims(4), problem.results[0], problem.options
        x = Operand.of(problem.dtype, _image_dims(images, images.shape))
        out = Operand.of(problem.dtype, [(math.prod(result.shape), 1)])
        window = [options[name] for name in ("kernel_size", "stride", "padding")]
        dilation = options.get("dilation", (1, 1))
        windows, reach = _windows(x, x.shape[1], (1, *result.shape)[-4:], *window, dilation)
        takes_max, items = int(problem.op == "max_pool2d"), _direct_items(config)
        averaging = int(options.get("count_include_pad", False)), float(options.get("divisor_override") or 0)
        scalars = (windows, out.count, _is_channels_last(problem), takes_max, *averaging)
        groups = math.ceil(out.count / items)
        return KernelCall(POOL, {"PACK": 1}, groups, items, [x], out, result, scalars, reach)
