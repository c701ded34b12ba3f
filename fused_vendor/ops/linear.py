"""A matrix product with its whole epilogue."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.backends.cublaslt.gemm import CublasLtGemm
from fused_vendor.backends.cutlass.gemm import CutlassGemm
from fused_vendor.backends.native.gemm import NativeGemm
from fused_vendor.backends.triton.gemm import TritonGemm
from fused_vendor.core import aliasing, checks
from fused_vendor.core.activations import ACTIVATIONS, activate
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import dense_layout, layout_of, optional_layout, vector_layout
from fused_vendor.core.op import MakeTensor, Options, Sample, Tensors
from fused_vendor.core.problems.gemm import GemmProblem, tf32_is_allowed
from fused_vendor.core.quantized import Quantized
from fused_vendor.core.schemes import along_k
from fused_vendor.ops.arguments import bias_vector, may_broadcast
from fused_vendor.ops.common import add_residual, rounded
from fused_vendor.ops.weighted import WeightedOp
from fused_vendor.runtime import dispatch, torch_ops


class Linear(WeightedOp[GemmProblem]):
    name = "linear"
    tensor_names = ("x", "weight", "bias", "output_scale", "residual")
    weight_names = ("weight",)
    autocast_names = ("x", "weight", "bias", "output_scale")
    row_tensors = (0, 3, 4, 5)  # the last is `out`
    takes_any_spacing = True
    implementations = (NativeGemm(), CutlassGemm(), CublasLtGemm(), TritonGemm("fused_gemm"))

    def check_operands(self, *arguments: Any) -> None:
        x, weight, bias, scale, residual, activation = arguments
        checks.check_weight_shape("weight", weight, x.shape[-1])
        shape = self.result_shape(x, weight)
        checks.check_vector("bias", bias, x, shape[-1])
        checks.check_broadcast("output_scale", scale, x, shape)
        checks.check_broadcast("residual", residual, x, shape, torch.float32)
        checks.check_activation(activation)

    def compute(self, *arguments: Any, linear: Any = F.linear, dtype: Any = None) -> Tensor:
        x, weight, bias, scale, residual, activation = arguments
        result = activate(linear(x, weight, bias), activation)
        return add_residual(rounded(result if scale is None else result * scale, dtype), residual)

    def result_shape(self, x: Tensor, weight: Tensor, *_: Any) -> tuple[int, ...]:
        return (*x.shape[:-1], weight.shape[0])

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> GemmProblem:
        x, weight, bias, scale, residual = tensors[:5]
        out = tensors[-1] if len(tensors) > len(self.tensor_names) else None
        shape = self.result_shape(*tensors)
        return GemmProblem(
            device,
            shape,
            k=self.format.shape_of(weight)[1] if self.format else x.shape[-1],
            activation=options[0],
            x=layout_of(x),
            weight=layout_of(weight),
            out=dense_layout(self.out_dtype(tensors, options), shape[-1]) if out is None else layout_of(out),
            bias=vector_layout(bias),
            scale=optional_layout(scale, shape),
            residual=optional_layout(residual, shape),
            in_place=out is not None and residual is not None and aliasing.same_elements(out, residual),
            tf32=not self.format and tf32_is_allowed(x.dtype),
            **self._quantization(tensors, options),
        )

    def _quantization(self, tensors: Tensors, options: Options) -> dict[str, Any]:
        if not (format := self.format):
            return {}
        (x, weight), x_scale, scale = tensors[:2], self.x_scale(tensors), self.parts(tensors, "weight")[0]
        return {
            "format": format,
            **self.part_layouts(tensors, "weight", "weight"),
            "weight_scheme": format.scheme_of(weight, scale),
            "group_size": format.group_size(format.shape_of(weight)[1], scale),
            "x_scale": optional_layout(x_scale, (*x.shape[:-1], 2)),
            "x_scheme": along_k(scale if x_scale is None else x_scale) if format.quantizes_x else None,
            "value_dtype": None if x_scale is None else options[1],
        }

    def plain_samples(self, make: MakeTensor) -> Iterator[Sample]:
        k = self.depth(136)

        def inputs(*rows: int) -> tuple[Tensor, Tensor, Tensor]:
            return make(*rows, k), make(72, k, scale=0.15), make(72)

        yield Sample("plain", inputs(33)[:2])
        for activation in ACTIVATIONS:
            yield Sample(str(activation), inputs(150), {"activation": activation, "residual": make(150, 72)})
        yield Sample("kn_weight", (make(40, k), make(k, 72, scale=0.15).T, make(72)), {"activation": "gelu"})
        yield Sample("layer_scale", inputs(3, 50), {"output_scale": make(72), "residual": make(3, 50, 72)})
        gate = {"output_scale": make(3, 1, 72), "residual": make(3, 50, 72), "activation": "silu"}
        yield Sample("gate", inputs(3, 50), gate)
        yield Sample("shared_residual", inputs(3, 50), {"residual": make(50, 72), "activation": "gelu_tanh"})
        yield Sample("fp32_residual", inputs(70), {"residual": make(70, 72).float(), "activation": "gelu"})
        yield Sample("vector", inputs(), {"activation": "relu"})


LINEAR = Linear()


def _with_bias_as_residual(op: WeightedOp[Any], tensors: Tensors, options: Options) -> Tensors:
    """F.linear takes a bias that differs from row to row. Only a residual may do so in the kernels."""
    if tensors[3] is not None or tensors[4] is not None or options[0] is not None:
        return tensors
    x, weight, bias, _, _, *parts = torch_ops.autocast(op, tensors)
    bare = (x, weight, None, None, None, *parts, *options)
    op.check(*bare)
    checks.check_broadcast("bias", bias, op.gathered(*bare)[0], op.result_shape(x, weight))
    return x, weight, None, None, bias, *parts


@dispatch.register(LINEAR)
def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    output_scale: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """residual + output_scale * activation(x @ weight.T + bias)

    `x` is [..., K] and `weight` is [N, K], possibly a transposed view. `output_scale` and `residual`
    broadcast to the result. An fp32 residual gives an fp32 result, unless it is 0-dimensional, which counts
    as a plain number, as in torch. `out` may be the residual itself. The weight may be `Quantized`, and
    so may x if its format takes that.
    """
    if type(weight) is Quantized:
        op = LINEAR.in_format[weight.format]
        tensors, options = op.flattened(x, (weight,), (bias, output_scale, residual), activation)
        if bias is not None and getattr(tensors[2], "ndim", 1) > 1:
            tensors = _with_bias_as_residual(op, tensors, options)
        return dispatch.call(op, tensors, options, backend, config, out)
    tensors = x, weight, bias, output_scale, residual
    if bias is not None and may_broadcast(bias):
        tensors = x, weight, bias_vector(bias, x, weight), output_scale, residual
        if tensors[2].ndim > 1:
            tensors = _with_bias_as_residual(LINEAR, tensors, (activation,))
    return dispatch.call(LINEAR, tensors, (activation,), backend, config, out)
