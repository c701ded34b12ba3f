"""One step of an RNN or an LSTM."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.backends.triton.cells import TritonCell
from fused_vendor.core import checks
from fused_vendor.core.layouts import Output
from fused_vendor.core.op import MakeTensor, Sample
from fused_vendor.core.traits import FusedInTorch
from fused_vendor.ops.arguments import bias_vector
from fused_vendor.ops.tensor_op import TensorOp
from fused_vendor.runtime import dispatch

TENSOR_NAMES = ("input", "hx", "w_ih", "w_hh", "b_ih", "b_hh")


def _gate_sums(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any) -> Tensor:
    return F.linear(x, w_ih, b_ih) + F.linear(h, w_hh, b_hh)


class Cell(TensorOp):
    gates: int

    def check_operands(self, x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any) -> None:
        checks.check_tensor("input", x, checks.DTYPES)
        checks.check_dims("input", x, "B, features", "features")
        for name, tensor in (("hx", h), ("w_ih", w_ih), ("w_hh", w_hh)):
            checks.check_operand(name, tensor, x)
        checks.check_dims("w_hh", w_hh, "gates × hidden, hidden")
        hidden = w_hh.shape[1]
        checks.check_shape("w_hh", w_hh, (self.gates * hidden, hidden))
        checks.check_shape("w_ih", w_ih, (self.gates * hidden, x.shape[-1]))
        checks.check_shape("hx", h, (*x.shape[:-1], hidden))
        checks.check_vector("b_ih", b_ih, x, self.gates * hidden)
        checks.check_vector("b_hh", b_hh, x, self.gates * hidden)

    def results(self, x: Tensor, h: Tensor, *_: Any) -> list[Output]:
        return [Output(h.shape, x.dtype)] * self.outputs

    def parameters(self, make: MakeTensor, features: int, hidden: int) -> tuple[Tensor, ...]:
        rows = self.gates * hidden
        return make(rows, features, scale=0.1), make(rows, hidden, scale=0.1), make(rows), make(rows)


class RnnCell(Cell):
    name, gates = "rnn_cell", 1
    tensor_names = autocast_names = TENSOR_NAMES
    option_schema = ("str nonlinearity",)
    implementations = (TritonCell(name, gates),)

    def check(self, *arguments: Any) -> None:
        self.check_operands(*arguments[:-1])
        checks.check_choice("nonlinearity", arguments[-1], ("tanh", "relu"))

    def reference(self, *arguments: Any) -> Tensor:
        sums = _gate_sums(*arguments[:-1])
        return (sums.tanh() if arguments[-1] == "tanh" else sums.relu()).contiguous()

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        yield Sample("tanh", (make(20, 72), make(20, 40), *self.parameters(make, 72, 40)))
        with_one_bias = make(70, 33), make(70, 45), *self.parameters(make, 33, 45)[:3]
        yield Sample("relu", with_one_bias, {"nonlinearity": "relu"})
        yield Sample("unbatched", (make(24), make(40), *self.parameters(make, 24, 40)[:2]))


class LstmCell(Cell, FusedInTorch):
    name, gates, outputs = "lstm_cell", 4, 2
    tensor_names = autocast_names = (*TENSOR_NAMES, "cx")
    implementations = (TritonCell(name, gates),)

    def check(self, *tensors: Any) -> None:
        self.check_operands(*tensors[:-1])
        checks.check_operand("cx", tensors[-1], tensors[0])
        checks.check_shape("cx", tensors[-1], tensors[1].shape)

    def reference(self, *tensors: Any) -> tuple[Tensor, Tensor]:
        admit, forget, candidate, show = _gate_sums(*tensors[:-1]).tensor_split(4, -1)
        cell = forget.sigmoid() * tensors[-1] + admit.sigmoid() * candidate.tanh()
        return (show.sigmoid() * cell.tanh()).contiguous(), cell.contiguous()

    def in_torch(self, *tensors: Any) -> tuple[Tensor, ...]:
        x, h, w_ih, w_hh, b_ih, b_hh, c = tensors
        if x.dim() == 1 or h.numel() == 0 or (b_ih is None) != (b_hh is None):
            return self.reference(*tensors)
        return tuple(each.contiguous() for each in torch.lstm_cell(x, (h, c), w_ih, w_hh, b_ih, b_hh))

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        yield Sample("plain", (make(20, 72), (make(20, 40), make(20, 40)), *self.parameters(make, 72, 40)))
        x, state = make(70, 33), (make(70, 21), make(21, 70).T)
        yield Sample("odd", (x, state, *self.parameters(make, 33, 21)[:3]))
        yield Sample("unbatched", (make(24), (make(40), make(40)), *self.parameters(make, 24, 40)[:2]))


RNN_CELL, LSTM_CELL = RnnCell(), LstmCell()


@dispatch.register(RNN_CELL)
def rnn_cell(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """The next hidden state, as nn.RNNCell computes it."""
    tensors = input, hx, w_ih, w_hh, bias_vector(b_ih, input, w_hh), bias_vector(b_hh, input, w_hh)
    return dispatch.call(RNN_CELL, tensors, (nonlinearity,), backend, config)


@dispatch.register(LSTM_CELL)
def lstm_cell(
    input: Tensor,
    hx: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
    *,
    backend: str = "auto",
    config: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The next (h, c) from `hx`, which is the last, as nn.LSTMCell computes them."""
    if not isinstance(hx, (tuple, list)) or len(hx) != 2:
        raise TypeError(f"hx must be a pair of tensors (h, c), got {type(hx).__name__}")
    tensors = input, hx[0], w_ih, w_hh, bias_vector(b_ih, input, w_hh), bias_vector(b_hh, input, w_hh), hx[1]
    return dispatch.call(LSTM_CELL, tensors, (), backend, config)
