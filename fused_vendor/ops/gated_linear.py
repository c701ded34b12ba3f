"""The gated projection of SwiGLU and GEGLU blocks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused_vendor.backends.native.gemm import NativeGemm
from fused_vendor.backends.triton.gemm import TritonGemm
from fused_vendor.core import checks
from fused_vendor.core.activations import ACTIVATIONS, activate
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import layout_of, vector_layout
from fused_vendor.core.op import MakeTensor, Options, Sample, Tensors
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.quantized import Quantized
from fused_vendor.ops.arguments import bias_vector
from fused_vendor.ops.common import rounded
from fused_vendor.ops.linear import LINEAR
from fused_vendor.ops.weighted import WeightedOp
from fused_vendor.runtime import dispatch


def _check_like_gate(gate: Quantized, up: Quantized) -> None:
    if up.scheme != gate.scheme:
        raise ValueError(f"up_weight must have gate_weight's scheme, {gate.scheme!r}, got {up.scheme!r}")
    if up.scale.numel() != gate.scale.numel() or (up.zeros is None) != (gate.zeros is None):
        raise ValueError("up_weight must have gate_weight's group size, and zero points only if that has")


class GatedLinear(WeightedOp[GemmProblem]):
    name = "gated_linear"
    tensor_names = ("x", "gate_weight", "up_weight", "gate_bias", "up_bias")
    weight_names = ("gate_weight", "up_weight")
    autocast_names = tensor_names
    takes_any_spacing = True
    implementations = (NativeGemm(), TritonGemm("gated_gemm"))
    result_shape = LINEAR.result_shape

    def check_operands(self, *arguments: Any) -> None:
        x, gate_weight, up_weight, gate_bias, up_bias, activation = arguments
        checks.check_weight_shape("gate_weight", gate_weight, x.shape[-1])
        checks.check_shape("up_weight", up_weight, gate_weight.shape)
        if self.format:
            _check_like_gate(gate_weight, up_weight)
        checks.check_vector("gate_bias", gate_bias, x, gate_weight.shape[0])
        checks.check_vector("up_bias", up_bias, x, gate_weight.shape[0])
        checks.check_activation(activation)

    def compute(self, *arguments: Any, linear: Any = F.linear, dtype: Any = None) -> Tensor:
        x, gate_weight, up_weight, gate_bias, up_bias, activation = arguments
        gate = activate(linear(x, gate_weight, gate_bias), activation)
        return rounded(gate * linear(x, up_weight, up_bias), dtype).contiguous()

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> GemmProblem:
        x, gate_weight, up_weight, gate_bias, up_bias, *parts = tensors
        linear, of_up = LINEAR.of(self.format), self.part_layouts(tensors, "up_weight", "up_weight")
        of_gate = (x, gate_weight, gate_bias, None, None, *parts[: len(parts) - len(of_up)])
        gate = linear.describe(device, of_gate, options)
        return replace(gate, up_weight=layout_of(up_weight), up_bias=vector_layout(up_bias), **of_up)

    def plain_samples(self, make: MakeTensor) -> Iterator[Sample]:
        k = self.depth(136)

        def weight(rows: int = 72) -> Tensor:
            return make(rows, k, scale=0.15)

        for activation in ACTIVATIONS:
            arguments = (make(150, k), weight(), weight(), make(72), make(72))
            yield Sample(str(activation), arguments, {"activation": activation})
        yield Sample("gate_first", (make(2, 9, k), *weight(144).chunk(2)))
        yield Sample("up_first", (make(2, 9, k), *reversed(weight(144).chunk(2))))
        yield Sample("interleaved", (make(20, k), *weight(144).view(72, 2, k).unbind(1)))
        yield Sample("kn_weights", (make(140, k), *make(k, 144, scale=0.15).T.chunk(2), None, make(72)))


GATED_LINEAR = GatedLinear()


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
    Both may be `Quantized` by one scheme, and so may x if their format takes that.
    """
    if type(gate_weight) is Quantized:
        op = GATED_LINEAR.in_format[gate_weight.format]
        tensors, options = op.flattened(x, (gate_weight, up_weight), (gate_bias, up_bias), activation)
        return dispatch.call(op, tensors, options, backend, config)
    biases = bias_vector(gate_bias, x, gate_weight), bias_vector(up_bias, x, up_weight)
    return dispatch.call(GATED_LINEAR, (x, gate_weight, up_weight, *biases), (activation,), backend, config)
