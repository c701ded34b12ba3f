"""Max and average pooling."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused_vendor.backends.triton.pool import TritonPool
from fused_vendor.core import checks
from fused_vendor.core.layouts import Output, in_order
from fused_vendor.core.op import MakeTensor, Options, Sample
from fused_vendor.core.problems.convolution import window_spans
from fused_vendor.extras.base import Sizes, per_dimension
from fused_vendor.ops.arguments import flag, integer
from fused_vendor.ops.tensor_op import TensorOp, result_order
from fused_vendor.runtime import dispatch

WINDOW_SCHEMA = ("int[] kernel_size", "int[] stride", "int[] padding", "bool ceil_mode")


def _window(size: Any, stride: Any, padding: Any, ceil_mode: Any) -> Options:
    size, padding = per_dimension("kernel_size", size, 2, 1), per_dimension("padding", padding, 2, 0)
    if 2 * padding[0] > size[0] or 2 * padding[1] > size[1]:
        raise ValueError(f"padding must be at most half of kernel_size {size}, got {padding}")
    is_omitted = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
    stride = size if is_omitted else per_dimension("stride", stride, 2, 1)
    return size, stride, padding, flag("ceil_mode", ceil_mode)


class Pool(TensorOp):
    tensor_names = ("input",)
    implementations = (TritonPool(),)

    def result_shape(self, x: Tensor, *options: Any) -> list[int]:
        size, stride, padding, ceil_mode = options[:4]
        dilation = options[4] if self.name == "max_pool2d" else (1, 1)
        shape = list(x.shape[:-2])
        for d, span in enumerate(window_spans(size, dilation)):
            room = x.shape[d - 2] + 2 * padding[d] - span
            count = (room + (stride[d] - 1 if ceil_mode else 0)) // stride[d] + 1
            starts_in_padding = ceil_mode and (count - 1) * stride[d] >= x.shape[d - 2] + padding[d]
            shape.append(count - 1 if starts_in_padding else count)
        return shape

    def check(self, x: Tensor, *options: Any) -> None:
        checks.check_tensor("input", x, checks.DTYPES)
        checks.check_dims("input", x, "N, C, H, W", "C, H, W")
        if any([size < 1 for size in (*x.shape[-3:], *self.result_shape(x, *options)[-2:])]):
            raise ValueError(f"input must have a channel and room for one window, got shape {list(x.shape)}")

    def results(self, x: Tensor, *options: Any) -> list[Output]:
        return [Output(self.result_shape(x, *options), x.dtype, result_order(x, 2))]

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        last = make(2, 9, 10, 24).permute(0, 3, 1, 2)
        yield Sample("halving", (make(2, 5, 12, 16), 2))
        yield Sample("overlapping", (make(2, 5, 13, 16), 3, 2, 1))
        yield Sample("channels_last", (last, 3, 2, 1), {"ceil_mode": True})
        yield Sample("uneven", (make(3, 17, 22), (2, 5), (3, 4), (1, 2)), {"ceil_mode": True})
        yield Sample("large_window", (make(2, 3, 11, 12), 7, 1, 2))


class MaxPool(Pool):
    name = "max_pool2d"
    option_schema = (*WINDOW_SCHEMA, "int[] dilation")

    def reference(self, x: Tensor, *options: Any) -> Tensor:
        size, stride, padding, ceil_mode, dilation = options
        return in_order(F.max_pool2d(x, size, stride, padding, dilation, ceil_mode), result_order(x, 2))

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        yield from super().samples(make)
        yield Sample("dilated", (make(2, 3, 14, 15), 3, 2, 1, (2, 3)))


class AvgPool(Pool):
    name = "avg_pool2d"
    option_schema = (*WINDOW_SCHEMA, "bool count_include_pad", "int? divisor_override")

    def reference(self, x: Tensor, *options: Any) -> Tensor:
        return in_order(F.avg_pool2d(x, *options), result_order(x, 2))

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        yield from super().samples(make)
        yield Sample("without_padding", (make(2, 3, 14, 15), 3, 2, 1, True, False))
        yield Sample("divisor", (make(2, 3, 14, 15), 3, 3, 1), {"divisor_override": 5})


MAX_POOL, AVG_POOL = MaxPool(), AvgPool()


@dispatch.register(MAX_POOL)
def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """As torch's, except that `return_indices` must be False."""
    if return_indices:
        raise ValueError("return_indices must be False: use torch's max_pool2d for the indices")
    options = *_window(kernel_size, stride, padding, ceil_mode), per_dimension("dilation", dilation, 2, 1)
    return dispatch.call(MAX_POOL, (input,), options, backend, config)


@dispatch.register(AVG_POOL)
def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """As torch's."""
    divisor = None if divisor_override is None else integer("divisor_override", divisor_override)
    if divisor == 0:
        raise ValueError("divisor_override must not be 0")
    window = _window(kernel_size, stride, padding, ceil_mode)
    options = *window, flag("count_include_pad", count_include_pad), divisor
    return dispatch.call(AVG_POOL, (input,), options, backend, config)
