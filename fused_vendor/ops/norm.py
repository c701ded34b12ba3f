"""LayerNorm and RMSNorm over the last dimension, each with a form that first adds a residual."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.backends.native.rows import NativeNorm
from fused_vendor.backends.triton import gradients
from fused_vendor.backends.triton.rows import TritonNorm
from fused_vendor.core import checks
from fused_vendor.core.activations import ACTIVATIONS, activate
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import vector_layout
from fused_vendor.core.op import MakeTensor, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.rows import RowProblem
from fused_vendor.core.traits import Backward, CopiesOperands
from fused_vendor.ops.arguments import number
from fused_vendor.ops.common import add_residual, residual_rewrite, widened
from fused_vendor.ops.rowwise import RowOp, row_problem
from fused_vendor.runtime import dispatch


def _rms_eps(eps: Any) -> float:
    """For None, torch takes the epsilon of the dtype that it computes in, whatever x's is."""
    return torch.finfo(torch.float32).eps if eps is None else number("eps", eps)


class Norm(RowOp, CopiesOperands):
    implementations = (TritonNorm(), NativeNorm())

    def __init__(self, *, centred: bool, adds: bool) -> None:
        self.centred = centred
        self.adds = adds
        self.name = "add_" * adds + ("layer_norm" if centred else "rms_norm")
        self.tensor_names = ("x", *["residual"] * adds, "weight", *["bias"] * centred)
        self.option_schema = ("float eps", *["str? activation"] * centred)
        self.outputs = 1 + adds
        self.kept_output = 1 if adds else None
        self.row_tensors = (0, 1) if adds else (0,)

    def _in_full(self, arguments: tuple[Any, ...]) -> list[Any]:
        """x, residual, weight, bias, eps and activation, with None for those that this form lacks."""
        given = dict(zip((*self.tensor_names, "eps", "activation"), arguments, strict=False))
        return [given.get(name) for name in ("x", "residual", "weight", "bias", "eps", "activation")]

    def check(self, *arguments: Any) -> None:
        x, residual, weight, bias, eps, activation = self._in_full(arguments)
        checks.check_input(x)
        if self.adds:
            checks.check_operand("residual", residual, x, torch.float32)
            checks.check_broadcast("residual", residual, x, x.shape, torch.float32)
        checks.check_vector("weight", weight, x, x.shape[-1], torch.float32)
        checks.check_vector("bias", bias, x, x.shape[-1], torch.float32)
        checks.check_number("eps", eps, least=0)
        checks.check_activation(activation)

    def reference(self, *arguments: Any) -> Any:
        x, residual, weight, bias, eps, activation = self._in_full(arguments)
        total = add_residual(x, residual)
        operands = [total, weight, bias]
        if any(each is not None and each.dtype != total.dtype for each in operands):
            operands = [None if each is None else widened(each) for each in operands]
        if self.centred:
            normed = F.layer_norm(operands[0], x.shape[-1:], operands[1], operands[2], eps)
        else:
            # torch's CUDA rms_norm misreads a symbolic width.
            normed = F.rms_norm(operands[0], [int(x.shape[-1])], operands[1], eps)
        normed = activate(normed, activation).to(x.dtype)
        return (normed, total) if self.adds else normed

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        return residual_rewrite(tensors, 1) if self.adds else {}

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> RowProblem:
        x, residual, weight, bias, eps, activation = self._in_full((*tensors, *options))
        fields = {"weight": vector_layout(weight), "bias": vector_layout(bias), "centred": self.centred}
        return row_problem(device, x, residual, **fields, activation=activation, eps=float(eps))

    def gradients(self, call: Backward) -> Sequence[Tensor | None] | None:
        x, _, weight, bias, eps, activation = self._in_full((*call.tensors, *call.options))
        if not gradients.can_run(x, call.backend, activation):
            return None
        sum_grad, total = (call.grads[1], call.kept) if self.adds else (None, x)
        of_total, *of_parameters = gradients.norm(
            call.grads[0], sum_grad, total, weight, bias, eps, activation, self.centred
        )
        return [of_total] * (1 + self.adds) + of_parameters[: 1 + self.centred]

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        def inputs(*shape: int, parameters: bool = True) -> list[Tensor]:
            vectors = [make(shape[-1]) for _ in range((1 + self.centred) * parameters)]
            return [make(*shape, scale=2) + 1, *[make(*shape)] * self.adds, *vectors]

        yield Sample("plain", tuple(inputs(37, 200, parameters=False)))
        yield Sample("affine", tuple(inputs(3, 5, 768)), {"eps": 0.5})
        yield Sample("wide", tuple(inputs(3, 40001)))
        x, *others = inputs(3, 5, 72)
        yield Sample("fp32_operands", (x, *[other.float() for other in others]))
        if self.adds:
            yield Sample("shared_residual", (x, make(5, 72), *others[1:]))
        for activation in ACTIVATIONS[1:] if self.centred else ():
            yield Sample(str(activation), tuple(inputs(9, 136)), {"activation": activation})


LAYER_NORM = Norm(centred=True, adds=False)
RMS_NORM = Norm(centred=False, adds=False)
ADD_LAYER_NORM = Norm(centred=True, adds=True)
ADD_RMS_NORM = Norm(centred=False, adds=True)


@dispatch.register(LAYER_NORM)
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """activation((x - mean) / sqrt(variance + eps) * weight + bias), over the last dimension."""
    return dispatch.call(LAYER_NORM, (x, weight, bias), (number("eps", eps), activation), backend, config)


@dispatch.register(RMS_NORM)
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float | None = 1e-6,
    *,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """x / sqrt(mean(x ** 2) + eps) * weight, over the last dimension. An eps of None is fp32's epsilon."""
    return dispatch.call(RMS_NORM, (x, weight), (_rms_eps(eps),), backend, config)


@dispatch.register(ADD_LAYER_NORM)
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    backend: str = "auto",
    config: str | None = None,
) -> tuple[Tensor, Tensor]:
    """(layer_norm(total), total), where total = x + residual.

    With an fp32 residual the total is fp32, unless the residual is 0-dimensional, which counts as a plain
    number, as in torch. The normalised result always has x's dtype.
    """
    tensors, options = (x, residual, weight, bias), (number("eps", eps), activation)
    return dispatch.call(ADD_LAYER_NORM, tensors, options, backend, config)


@dispatch.register(ADD_RMS_NORM)
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = 1e-6,
    *,
    backend: str = "auto",
    config: str | None = None,
) -> tuple[Tensor, Tensor]:
    """(rms_norm(total), total), where total = x + residual. See `add_layer_norm` and `rms_norm`."""
    return dispatch.call(ADD_RMS_NORM, (x, residual, weight), (_rms_eps(eps),), backend, config)
