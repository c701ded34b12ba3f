"""A matrix product with its whole epilogue."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.backends.cublaslt.gemm import CublasLtGemm
from fused_vendor.backends.cutlass.gemm import CutlassGemm
from fused_vendor.backends.gemm import GemmImplementation
from fused_vendor.backends.native.gemm import NativeGemm
from fused_vendor.backends.triton.gemm import TritonGemm
from fused_vendor.core import aliasing, checks
from fused_vendor.core.activations import ACTIVATIONS, activate
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import FamiliesByRows
from fused_vendor.core.layouts import dense_layout, layout_of, optional_layout, vector_layout
from fused_vendor.core.op import MakeTensor, Op, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.gemm import GemmProblem, tf32_is_allowed
from fused_vendor.core.quantized import Quantized
from fused_vendor.core.traits import CopiesOperands, WritesOut
from fused_vendor.ops import fp8
from fused_vendor.ops.arguments import bias_vector, may_broadcast
from fused_vendor.ops.common import add_residual, dense_copies, residual_rewrite
from fused_vendor.runtime import dispatch, torch_ops


class Linear(Op[GemmProblem], CopiesOperands, FamiliesByRows, WritesOut):
    name = "linear"
    tensor_names = ("x", "weight", "bias", "output_scale", "residual")
    option_schema = ("str? activation",)
    autocast_names = ("x", "weight", "bias", "output_scale")
    row_tensors = (0, 3, 4, 5)  # the last is `out`
    takes_any_spacing = True
    implementations: Sequence[GemmImplementation] = (
        NativeGemm(),
        CutlassGemm(),
        CublasLtGemm(),
        TritonGemm("fused_gemm"),
    )

    def check(self, *arguments: Any) -> None:
        x, weight, bias, scale, residual, activation = arguments
        checks.check_input(x)
        checks.check_weight("weight", weight, x, x.shape[-1])
        shape = self.result_shape(x, weight)
        checks.check_vector("bias", bias, x, shape[-1])
        checks.check_broadcast("output_scale", scale, x, shape)
        checks.check_broadcast("residual", residual, x, shape, torch.float32)
        checks.check_activation(activation)

    def reference(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: Tensor | None,
        residual: Tensor | None,
        activation: str | None,
    ) -> Tensor:
        result = activate(F.linear(x, weight, bias), activation)
        return add_residual(result if scale is None else result * scale, residual)

    def result_shape(self, x: Tensor, weight: Tensor, *_: Any) -> tuple[int, ...]:
        return (*x.shape[:-1], weight.shape[0])

    def out_dtype(self, tensors: Tensors, options: Options) -> torch.dtype:
        return checks.result_dtype(tensors[0], tensors[4])

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        shape = self.result_shape(*tensors)
        limits = {0: (tensors[0].shape, 1), 3: (shape, 2), 4: (shape, 2)}
        return dense_copies(tensors, limits) | residual_rewrite(tensors, 4)

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> GemmProblem:
        x, weight, bias, scale, residual = tensors[:5]
        out = tensors[5] if len(tensors) > 5 else None
        shape = self.result_shape(*tensors)
        return GemmProblem(
            device,
            shape,
            k=x.shape[-1],
            activation=options[0],
            x=layout_of(x),
            weight=layout_of(weight),
            out=dense_layout(checks.result_dtype(x, residual), shape[-1]) if out is None else layout_of(out),
            bias=vector_layout(bias),
            scale=optional_layout(scale, shape),
            residual=optional_layout(residual, shape),
            in_place=out is not None and residual is not None and aliasing.same_elements(out, residual),
            tf32=tf32_is_allowed(x.dtype),
        )

    def rank(self, problem: GemmProblem) -> Sequence[str]:
        if problem.dtype == torch.float32:
            return ("cublaslt", "triton")
        if problem.device.kind == "hip":
            return ("triton",)
        if problem.device.kind == "cuda" and problem.device.capability > (9, 0):
            return ("cublaslt", "triton")  # only cuBLASLt uses these GPUs' newer tensor cores
        if problem.device.kind == "cuda" and not problem.device.is_hopper:
            # The SM80 kernel has no split-K, so with few rows it would leave most SMs idle.
            is_tall = problem.batch_rows > 256
            return ("cutlass", "cublaslt", "triton") if is_tall else ("cublaslt", "cutlass", "triton")
        if problem.is_unaligned_decode:
            return ("native", "triton", "cublaslt")
        return super().rank(problem)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        def inputs(*rows: int) -> tuple[Tensor, Tensor, Tensor]:
            return make(*rows, 136), make(72, 136, scale=0.15), make(72)

        yield Sample("plain", inputs(33)[:2])
        for activation in ACTIVATIONS:
            yield Sample(str(activation), inputs(150), {"activation": activation, "residual": make(150, 72)})
        yield Sample(
            "kn_weight", (make(40, 136), make(136, 72, scale=0.15).T, make(72)), {"activation": "gelu"}
        )
        yield Sample("layer_scale", inputs(3, 50), {"output_scale": make(72), "residual": make(3, 50, 72)})
        gate = {"output_scale": make(3, 1, 72), "residual": make(3, 50, 72), "activation": "silu"}
        yield Sample("gate", inputs(3, 50), gate)
        yield Sample("shared_residual", inputs(3, 50), {"residual": make(50, 72), "activation": "gelu_tanh"})
        yield Sample("fp32_residual", inputs(70), {"residual": make(70, 72).float(), "activation": "gelu"})
        yield Sample("vector", inputs(), {"activation": "relu"})


LINEAR = Linear()
FP8_LINEAR = fp8.Fp8Linear(LINEAR)


def _bias_as_residual(x: Any, weight: Any, bias: Tensor) -> Tensors:
    """F.linear takes a bias that differs from row to row. Only a residual may do so in the kernels."""
    x, weight, bias, _, _ = torch_ops.autocast(LINEAR, (x, weight, bias, None, None))
    LINEAR.check(x, weight, None, None, None, None)
    checks.check_broadcast("bias", bias, x, LINEAR.result_shape(x, weight))
    return x, weight, None, None, bias


def _fp8_arguments(x: Any, weight: Quantized, *epilogue: Any) -> tuple[Tensors, Options]:
    bias, scale, residual, activation = epilogue
    x, (data,), scales, dtype = FP8_LINEAR.unpack(x, (weight,))
    tensors, options = (x, data, bias_vector(bias, x, data), scale, residual, *scales), (activation, dtype)
    is_matrix = isinstance(tensors[2], Tensor) and tensors[2].dim() > 1
    if not (is_matrix and activation is None and scale is None and residual is None):
        return tensors, options
    x, _, bias, *_ = torch_ops.autocast(FP8_LINEAR, tensors)  # as in `_bias_as_residual`
    FP8_LINEAR.check(x, data, None, None, None, *scales, *options)
    fp8.check_broadcast("bias", bias, x, LINEAR.result_shape(x, data), fp8.value_dtype(x, dtype))
    return (x, data, None, None, bias, *scales), options


@FP8_LINEAR.register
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
    then x may be too.
    """
    if type(weight) is Quantized:
        arguments = _fp8_arguments(x, weight, bias, output_scale, residual, activation)
        return dispatch.call(FP8_LINEAR, *arguments, backend, config, out)
    if bias is not None and may_broadcast(bias):
        bias = bias_vector(bias, x, weight)
        if bias.ndim > 1 and activation is None and output_scale is None and residual is None:
            return dispatch.call(LINEAR, _bias_as_residual(x, weight, bias), (None,), backend, config, out)
    tensors = x, weight, bias, output_scale, residual
    return dispatch.call(LINEAR, tensors, (activation,), backend, config, out)
