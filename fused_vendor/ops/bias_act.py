"""A GEMM's epilogue by itself."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fused_vendor.backends.triton import gradients
from fused_vendor.backends.triton.rows import TritonBiasAct
from fused_vendor.core import checks
from fused_vendor.core.activations import ACTIVATIONS, activate
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import vector_layout
from fused_vendor.core.op import MakeTensor, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.rows import RowProblem
from fused_vendor.core.traits import Backward, CopiesOperands
from fused_vendor.ops.arguments import bias_vector
from fused_vendor.ops.common import add_residual, residual_rewrite
from fused_vendor.ops.rowwise import RowOp, row_problem
from fused_vendor.runtime import dispatch


class BiasAct(RowOp, CopiesOperands):
    name = "bias_act"
    tensor_names = ("x", "bias", "residual")
    option_schema = ("str? activation",)
    row_tensors = (0, 2)
    implementations = (TritonBiasAct(),)

    def check(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None) -> None:
        checks.check_tensor("x", x, checks.DTYPES)
        if bias is not None:
            checks.check_operand("bias", bias, x, torch.float32)
            checks.check_shape("bias", bias, x.shape[-1:])
        checks.check_broadcast("residual", residual, x, x.shape, torch.float32)
        checks.check_activation(activation)

    def reference(
        self, x: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None
    ) -> Tensor:
        result = activate(x if bias is None else x + bias, activation).to(x.dtype)
        return add_residual(result.clone() if result is x else result, residual)

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        return residual_rewrite(tensors, 2)

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> RowProblem:
        x, bias, residual = tensors
        bias = None if bias is None else torch.atleast_1d(bias)
        return row_problem(device, x, residual, bias=vector_layout(bias), activation=options[0])

    def gradients(self, call: Backward) -> Sequence[Tensor | None] | None:
        x, bias, _ = call.tensors
        if x.dim() == 0 or not gradients.can_run(x, call.backend, call.options[0]):
            return None
        return *gradients.bias_act(call.grads[0], x, bias, call.options[0]), call.grads[0]

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        for activation in ACTIVATIONS:
            options = {"activation": activation, "residual": make(37, 200)}
            yield Sample(str(activation), (make(37, 200, scale=2), make(200)), options)
        yield Sample("plain", (make(3, 5, 1100, scale=2),), {"activation": "gelu"})
        options = {"activation": "silu", "residual": make(5, 72).float()}
        yield Sample("fp32_operands", (make(3, 5, 72), make(72).float()), options)


BIAS_ACT = BiasAct()


@dispatch.register(BIAS_ACT)
def bias_act(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None,
    residual: Tensor | None = None,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """activation(x + bias) + residual

    `bias` lies along the last dimension. `residual` broadcasts to x. An fp32 one gives an fp32 result, unless
    it is 0-dimensional, which counts as a plain number, as in torch.
    """
    return dispatch.call(BIAS_ACT, (x, bias_vector(bias, x), residual), (activation,), backend, config)
