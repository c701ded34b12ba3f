"""A linear layer's result that has not been computed yet, so that what follows can join its launch.

A block's own `forward` handles it like a tensor. That keeps us out of the way that a block passes its
arguments, which changes from one release of a model library to the next.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.core.quantized import Quantized
from fused_vendor.models.guards import is_autocast, is_plain
from fused_vendor.ops.gated_linear import gated_linear
from fused_vendor.ops.linear import linear


class Deferred:
    """scale * activation(x @ weight.T + bias). Any use that it cannot absorb computes it.

    `last` is an activation's name or "output_scale". Absorbing that step computes it too, since what follows
    may change x, or may be code that takes only real tensors.
    """

    def __init__(
        self,
        x: Tensor,
        weight: Any,  # a tensor or a Quantized
        bias: Tensor | None,
        activation: str | None = None,
        scale: Tensor | None = None,
        last: str | None = None,
    ) -> None:
        self._x, self._weight, self._bias, self._activation, self._scale = x, weight, bias, activation, scale
        self._last = last
        self._tensor: Tensor | None = None

    def _run(self, residual: Tensor | None) -> Tensor:
        x, weight, scale = self._x, self._weight, self._scale
        return linear(
            x, weight, self._bias, activation=self._activation, output_scale=scale, residual=residual
        )

    def settled(self) -> Tensor:
        if self._tensor is None:
            self._tensor = self._run(None)
        return self._tensor

    def _takes_scale(self) -> bool:
        return self._tensor is None and self._scale is None

    def takes_activation(self) -> bool:
        return self._takes_scale() and self._activation is None

    def _with(self, step: str, activation: str | None, scale: Tensor | None) -> Any:
        longer = Deferred(self._x, self._weight, self._bias, activation, scale, self._last)
        return longer.settled() if step == self._last else longer

    def activated(self, activation: str) -> Any:
        return self._with(activation, activation, None)

    def _dtype(self) -> torch.dtype:
        return torch.get_autocast_dtype(self._x.device.type) if is_autocast(self._x) else self._x.dtype

    def _fits(self, other: Any, shape: tuple[int, ...]) -> bool:
        return is_plain(other) and other.shape == shape and other.device == self._x.device

    def __add__(self, other: Any) -> Any:
        fits = self._tensor is None and self._fits(other, (*self._x.shape[:-1], self._weight.shape[0]))
        if fits and other.dtype in (self._dtype(), torch.float32):
            return self._run(other)
        return self.settled() + settle(other)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Deferred) and self._takes_scale() and other._takes_scale():
            gate, up = (other, self) if self._activation is None else (self, other)
            if up._activation is None and gate._x is up._x and _are_alike(gate._weight, up._weight):
                return gated_linear(
                    gate._x, gate._weight, up._weight, gate._bias, up._bias, activation=gate._activation
                )
        elif (
            self._takes_scale()
            and self._fits(other, (self._weight.shape[0],))
            and other.dtype == self._dtype()
        ):
            return self._with("output_scale", self._activation, other)
        return self.settled() * settle(other)

    def __radd__(self, other: Any) -> Any:
        return self.__add__(other)

    def __rmul__(self, other: Any) -> Any:
        return self.__mul__(other)

    def chunk(self, chunks: int, dim: int = 0) -> Any:
        """The halves of a packed gate and up projection."""
        can_split = self.takes_activation() and type(self._weight) is not Quantized
        if not (can_split and chunks == 2 and dim in (-1, self._x.dim() - 1)):
            return self.settled().chunk(chunks, dim)
        weights = self._weight.chunk(2)
        biases = (None, None) if self._bias is None else self._bias.chunk(2)
        return tuple([Deferred(self._x, weight, biases[i]) for i, weight in enumerate(weights)])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.settled(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if len(args) == 2 and not kwargs and (function in ADDS or function in PRODUCTS):
            ours, other = args if isinstance(args[0], Deferred) else (args[1], args[0])
            return ours.__add__(other) if function in ADDS else ours.__mul__(other)
        if len(args) == 1 and isinstance(args[0], Deferred):
            if function is F.dropout and not kwargs.get("training", True):
                return args[0]
            activation = activation_of_call(function, kwargs)
            if activation is not None and args[0].takes_activation():
                return args[0].activated(activation)
        return function(*settle(args), **settle(kwargs))


ADDS = (operator.add, Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add)
PRODUCTS = (operator.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul)


def _are_alike(gate: Any, up: Any) -> bool:
    if type(gate) is Quantized or type(up) is Quantized:
        return type(gate) is type(up) and gate.shape == up.shape and gate.scale.shape == up.scale.shape
    return gate.shape == up.shape


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.settled(), name)(*settle(others))


# Python looks operators up on the class, so __getattr__ does not see them.
_ARITHMETIC = ("sub", "rsub", "truediv", "rtruediv", "pow", "rpow", "matmul", "rmatmul", "neg", "abs")
for _name in (*_ARITHMETIC, "getitem", "setitem", "len", "iter", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Deferred, f"__{_name}__", _on_the_tensor(f"__{_name}__"))


def activation_of_call(function: Any, kwargs: dict[str, Any]) -> str | None:
    if function is F.gelu:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(kwargs.get("approximate", "none"))
    if function is F.silu:
        return "silu"
    return "relu" if function is F.relu or function is torch.relu else None


def settle(value: Any) -> Any:
    """`value`, with tensors in the place of whatever was deferred in it."""
    kind = type(value)
    if kind is Deferred:
        return value.settled()
    if kind is tuple or kind is list:
        return kind([settle(item) for item in value])
    return {key: settle(item) for key, item in value.items()} if kind is dict else value
