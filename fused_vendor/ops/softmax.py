"""Masked softmax and log-softmax over the last dimension."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fused_vendor.backends.native.rows import NativeSoftmax
from fused_vendor.backends.triton import gradients
from fused_vendor.backends.triton.rows import TritonSoftmax
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.op import MakeTensor, Options, Sample, Tensors
from fused_vendor.core.problems.rows import RowProblem
from fused_vendor.core.traits import Backward
from fused_vendor.ops.arguments import number
from fused_vendor.ops.common import widened
from fused_vendor.ops.rowwise import RowOp, row_problem
from fused_vendor.runtime import dispatch


class MaskedSoftmax(RowOp):
    name = "masked_softmax"
    tensor_names = ("x", "mask")
    option_schema = ("float scale",)
    kept_output = 0
    row_tensors = (0, 1)
    implementations = (TritonSoftmax(), NativeSoftmax())

    def check(self, x: Tensor, mask: Tensor | None, scale: float) -> None:
        checks.check_tensor("x", x, checks.DTYPES)
        checks.check_broadcast("mask", mask, x, x.shape, torch.bool, torch.float32)
        checks.check_number("scale", scale)

    def reference(self, x: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        logits = widened(x) * scale
        if mask is not None:
            logits = torch.where(mask, logits, -math.inf) if mask.dtype == torch.bool else logits + mask
        dropped = logits == -math.inf
        # A row of -inf would give NaN, in the gradient too.
        logits = logits.masked_fill(dropped.all(-1, keepdim=True), 0)
        return logits.softmax(-1).masked_fill(dropped, 0).to(x.dtype).contiguous()

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> RowProblem:
        return row_problem(device, *tensors, scale=float(options[0]))

    def gradients(self, call: Backward) -> Sequence[Tensor | None] | None:
        if call.kept.dim() == 0 or not gradients.can_run(call.kept, call.backend):
            return None
        if not call.needed[1]:
            return gradients.softmax(call.grads[0], call.kept, call.options[0], False), None
        of_logits = gradients.softmax(call.grads[0], call.kept, 1.0, False)
        return of_logits * call.options[0], of_logits

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        yield Sample("plain", (make(37, 200, scale=3),))
        yield Sample("boolean", (make(37, 200, scale=3), make(37, 200) > 0), {"scale": 0.7})
        yield Sample("padding", (make(2, 3, 5, 72), make(2, 1, 1, 72) > 0))
        yield Sample("per_batch", (make(2, 3, 5, 72), make(2, 1, 5, 72) > 0), {"scale": -2.0})
        yield Sample("whole_rows", (make(9, 72), make(9, 1) > 0))
        yield Sample("additive", (make(3, 5, 136), make(5, 136, scale=2)), {"scale": 0.5})
        yield Sample("additive_fp32", (make(3, 5, 136), make(3, 1, 136).float()))
        yield Sample("wide", (make(3, 40001, scale=3), make(3, 40001) > -1))


class LogSoftmax(RowOp):
    name = "log_softmax"
    tensor_names = ("x",)
    kept_output = 0
    implementations = (TritonSoftmax(), NativeSoftmax())

    def check(self, x: Tensor) -> None:
        checks.check_tensor("x", x, checks.DTYPES)

    def reference(self, x: Tensor) -> Tensor:
        return x.log_softmax(-1)

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> RowProblem:
        return row_problem(device, tensors[0], None, log=True)

    def gradients(self, call: Backward) -> Sequence[Tensor | None] | None:
        if call.kept.dim() == 0 or not gradients.can_run(call.kept, call.backend):
            return None
        return [gradients.softmax(call.grads[0], call.kept, 1.0, True)]

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        yield Sample("plain", (make(3, 13, 200, scale=3),))
        yield Sample("wide", (make(3, 40001, scale=3),))


MASKED_SOFTMAX = MaskedSoftmax()
LOG_SOFTMAX = LogSoftmax()


@dispatch.register(MASKED_SOFTMAX)
def masked_softmax(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float = 1.0,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """softmax(x * scale) over the last dimension, with a mask that broadcasts to x.

    A boolean mask keeps where it is True; a float mask is added to the scaled x. Masked positions get exactly
    0, and so does all of a row that has nothing left.
    """
    return dispatch.call(MASKED_SOFTMAX, (x, mask), (number("scale", scale),), backend, config)


@dispatch.register(LOG_SOFTMAX)
def log_softmax(x: Tensor, *, backend: str = "auto", config: str | None = None) -> Tensor:
    """log(softmax(x)) over the last dimension."""
    return dispatch.call(LOG_SOFTMAX, (x,), (), backend, config)
