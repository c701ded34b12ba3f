"""The gated projection of SwiGLU and GEGLU blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.backends.gemm import GemmImplementation
from fused_vendor.backends.native.gemm import NativeGemm
from fused_vendor.backends.triton.gemm import TritonGemm
from fused_vendor.core import checks
from fused_vendor.core.activations import ACTIVATIONS, activate
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import FamiliesByRows
from fused_vendor.core.layouts import layout_of, vector_layout
from fused_vendor.core.op import MakeTensor, Op, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.quantized import Quantized
from fused_vendor.core.traits import CopiesOperands
from fused_vendor.ops.arguments import bias_vector
from fused_vendor.ops.common import dense_copies
from fused_vendor.ops.fp8 import Fp8GatedLinear
from fused_vendor.ops.linear import LINEAR
from fused_vendor.runtime import dispatch


class GatedLinear(Op[GemmProblem], CopiesOperands, FamiliesByRows):
    name = "gated_linear"
    tensor_names = ("x", "gate_weight", "up_weight", "gate_bias", "up_bias")
    option_schema = ("str? activation",)
    autocast_names = tensor_names
    takes_any_spacing = True
    implementations: Sequence[GemmImplementation] = (NativeGemm(), TritonGemm("gated_gemm"))
    result_shape = LINEAR.result_shape

    def check(self, *arguments: Any) -> None:
        x, gate_weight, up_weight, gate_bias, up_bias, activation = arguments
        checks.check_input(x)
        checks.check_weight("gate_weight", gate_weight, x, x.shape[-1])
        checks.check_operand("up_weight", up_weight, x)
        checks.check_shape("up_weight", up_weight, gate_weight.shape)
        checks.check_vector("gate_bias", gate_bias, x, gate_weight.shape[0])
        checks.check_vector("up_bias", up_bias, x, gate_weight.shape[0])
        checks.check_activation(activation)

    def reference(
        self,
        x: Tensor,
        gate_weight: Tensor,
        up_weight: Tensor,
        gate_bias: Tensor | None,
        up_bias: Tensor | None,
        activation: str | None,
    ) -> Tensor:
        gate = activate(F.linear(x, gate_weight, gate_bias), activation)
        return (gate * F.linear(x, up_weight, up_bias)).contiguous()

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        return dense_copies(tensors, {0: (tensors[0].shape, 1)})

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> GemmProblem:
        x, gate_weight, up_weight, gate_bias, up_bias = tensors
        gate = LINEAR.describe(device, (x, gate_weight, gate_bias, None, None), options)
        return replace(gate, up_weight=layout_of(up_weight), up_bias=vector_layout(up_bias))

    def rank(self, problem: GemmProblem) -> Sequence[str]:
        if problem.dtype == torch.float32 and problem.device.kind == "cuda":
            return ()  # in fp32, cuBLAS's two products take less time than Triton's fused one
        if problem.device.kind == "cuda" and not problem.has_aligned_inputs:
            return ("native", "triton") if problem.is_unaligned_decode or problem.k <= 256 else ("native",)
        return super().rank(problem)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        def weight(rows: int = 72) -> Tensor:
            return make(rows, 136, scale=0.15)

        for activation in ACTIVATIONS:
            arguments = (make(150, 136), weight(), weight(), make(72), make(72))
            yield Sample(str(activation), arguments, {"activation": activation})
        yield Sample("gate_first", (make(2, 9, 136), *weight(144).chunk(2)))
        yield Sample("up_first", (make(2, 9, 136), *reversed(weight(144).chunk(2))))
        yield Sample("interleaved", (make(20, 136), *weight(144).view(72, 2, 136).unbind(1)))
        yield Sample("kn_weights", (make(140, 136), *make(136, 144, scale=0.15).T.chunk(2), None, make(72)))


GATED_LINEAR = GatedLinear()
FP8_GATED_LINEAR = Fp8GatedLinear(GATED_LINEAR)


@FP8_GATED_LINEAR.register
@dispatch.register(GATED_LINEAR)
def gated_linear(
    x: Tensor | Quantized,
    gate_weight: Tensor | Quantized,
    up_weight: Tensor | Quantized,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    activation: str | None = "silu",
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """activation(x @ gate_weight.T + gate_bias) * (x @ up_weight.T + up_bias)

    Both weights are [N, K]. They may be separate tensors, or the halves of a packed one in either order.
    Both may be `Quantized` by one scheme, and then x may be too.
    """
    if type(gate_weight) is Quantized:
        x, weights, scales, dtype = FP8_GATED_LINEAR.unpack(x, (gate_weight, up_weight))
        biases = bias_vector(gate_bias, x, weights[0]), bias_vector(up_bias, x, weights[1])
        operands = x, *weights, *biases, *scales
        return dispatch.call(FP8_GATED_LINEAR, operands, (activation, dtype), backend, config)
    biases = bias_vector(gate_bias, x, gate_weight), bias_vector(up_bias, x, up_weight)
    return dispatch.call(GATED_LINEAR, (x, gate_weight, up_weight, *biases), (activation,), backend, config)
