"""Convolutions with `linear`'s epilogue. Their public functions are among the extras."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.backends.triton.conv import TritonConv
from fused_vendor.core import checks
from fused_vendor.core.activations import activate
from fused_vendor.core.layouts import Output, channels_last_order, has_matrix_form, in_order
from fused_vendor.core.op import MakeTensor, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.convolution import window_spans
from fused_vendor.core.problems.tensors import TensorProblem
from fused_vendor.core.traits import CopiesOperands
from fused_vendor.ops.common import PrivateOp, residual_rewrite
from fused_vendor.ops.tensor_op import TensorOp, result_order


class Conv(TensorOp, CopiesOperands):
    """A padding of None stands for "same"."""

    tensor_names = ("input", "weight", "bias", "output_scale", "residual")
    option_schema = ("int[] stride", "int[]? padding", "int[] dilation", "int groups", "str? activation")
    autocast_names = tensor_names[:-1]
    implementations = (TritonConv(),)

    def __init__(self, dims: int) -> None:
        self.dims = dims
        self.name = f"conv{dims}d"

    def result_shape(self, x: Tensor, weight: Tensor, *others: Any) -> tuple[int, ...]:
        stride, padding, dilation = others[3:6]
        sizes, spans = list(x.shape[-self.dims :]), window_spans(weight.shape[2:], dilation)
        if padding is not None:
            sizes = [(size + 2 * padding[d] - spans[d]) // stride[d] + 1 for d, size in enumerate(sizes)]
        return (*x.shape[: -self.dims - 1], weight.shape[0], *sizes)

    def check(self, x: Tensor, weight: Tensor, bias: Any, scale: Any, residual: Any, *options: Any) -> None:
        spatial, groups = ("L", "H, W", "D, H, W")[self.dims - 1], options[3]
        checks.check_tensor("input", x, checks.DTYPES)
        checks.check_dims("input", x, f"N, C, {spatial}", f"C, {spatial}")
        checks.check_operand("weight", weight, x)
        checks.check_dims("weight", weight, f"filters, C / groups, {spatial}")
        channels, filters = x.shape[-self.dims - 1], weight.shape[0]
        if channels % groups or filters % groups:
            raise ValueError(f"groups must divide {channels} channels and {filters} filters, got {groups}")
        checks.check_shape("weight", weight, (filters, channels // groups, *weight.shape[2:]))
        if weight.numel() == 0:
            raise ValueError(f"weight must not be empty, got shape {list(weight.shape)}")
        shape = self.result_shape(x, weight, bias, scale, residual, *options)
        if any([size < 1 for size in (*shape[-self.dims :], *x.shape[-self.dims :])]):
            raise ValueError(
                f"input must have room for weight {list(weight.shape)}, got shape {list(x.shape)}"
            )
        checks.check_vector("bias", bias, x, filters)
        checks.check_broadcast("output_scale", scale, x, shape)
        checks.check_broadcast("residual", residual, x, shape, torch.float32)
        checks.check_activation(options[4])

    def reference(
        self, x: Tensor, weight: Tensor, bias: Any, scale: Any, residual: Any, *options: Any
    ) -> Tensor:
        stride, padding, dilation, groups, activation = options
        convolve = (F.conv1d, F.conv2d, F.conv3d)[self.dims - 1]
        result = convolve(x, weight, bias, stride, "same" if padding is None else padding, dilation, groups)
        result = activate(result, activation)
        result = result if scale is None else result * scale
        return in_order(result if residual is None else result + residual, result_order(x, self.dims))

    def results(self, *arguments: Any) -> list[Output]:
        x, residual, shape = arguments[0], arguments[4], self.result_shape(*arguments)
        return [Output(shape, checks.result_dtype(x, residual), result_order(x, self.dims))]

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        shape = self.result_shape(*tensors, *options)
        batched = (1, *shape)[-self.dims - 2 :]
        copies: dict[int, Rewrite] = {
            i: lambda tensor: tensor.expand(shape).contiguous()
            for i in (3, 4)
            if tensors[i] is not None and not has_matrix_form(tensors[i], batched)
        }
        return copies | residual_rewrite(tensors, 4)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        def inputs(channels: int, filters: int, taps: int, groups: int = 1) -> tuple[Tensor, ...]:
            spread = (channels // groups * taps**self.dims) ** -0.5
            weight = make(filters, channels // groups, *[taps] * self.dims, scale=spread)
            return make(2, channels, *sizes), weight, make(filters)

        sizes = ((70,), (9, 12), (4, 5, 6))[self.dims - 1]
        ones = (1,) * self.dims
        yield Sample("plain", inputs(3, 20, 3)[:2])
        yield Sample("strided", inputs(16, 24, 3), {"stride": 2, "padding": 1, "activation": "gelu"})
        x, weight, bias = inputs(16, 24, 3)
        x, weight = (in_order(each, channels_last_order(each.dim())) for each in (x, weight))
        options = {"padding": 1, "activation": "relu", "residual": make(2, 24, *sizes)}
        yield Sample("channels_last", (x, weight, bias), options)
        yield Sample("patches", inputs(3, 40, 2), {"stride": 2, "output_scale": make(40, *ones)})
        options = {"groups": 2, "dilation": (3, 1, 2)[: self.dims], "padding": "same", "activation": "silu"}
        yield Sample("groups", inputs(16, 40, 2, 2), options)
        x, weight, bias = inputs(5, 5, 3, 5)
        options = {"groups": 5, "padding": (2, 1, 0)[: self.dims]}
        yield Sample("depthwise_unbatched", (x[0], weight, bias), options)
        yield Sample("pointwise", inputs(24, 40, 1), {"residual": make(2, 40, *ones).float()})


class Stem(PrivateOp[TensorProblem], Conv):
    """`conv1d` for the patterns, which do without the extras. Its name and arguments may change."""

    def __init__(self) -> None:
        self.dims, self.name = 1, "_conv1d"
        PrivateOp.__init__(self)


STEM = Stem()
