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

from fused_vendor.core.activations import activate
from fused_vendor.core.quantized import Quantized
from fused_vendor.core.torch_private import is_autocasting, is_stream_capturing, version_of
from fused_vendor.models.guards import are_usual, is_autocast, is_plain
from fused_vendor.models.stand_ins import Uncomputed, settle
from fused_vendor.ops.gated_linear import gated_linear
from fused_vendor.ops.linear import linear
from fused_vendor.runtime.observers import observer_of

_MOST_CONSTANTS = 256
_constants: dict[tuple[Any, ...], Tensor] = {}


def _constant(number: float, width: int, dtype: torch.dtype, x: Tensor) -> Tensor | None:
    """A number as a vector, or None if it would be rounded. It is kept for good, since graphs point to it."""
    if observer_of((x,)) == "tracer":
        return None
    key = (number, width, dtype, x.device)
    if key not in _constants:
        is_exact = torch.tensor(number, dtype=dtype, device="cpu").item() == number
        if not is_exact or len(_constants) >= _MOST_CONSTANTS or (x.is_cuda and is_stream_capturing()):
            return None
        with torch.inference_mode(False):  # the copy waits, so that every stream may read it
            _constants.setdefault(key, torch.full((width,), number, dtype=dtype, device="cpu").to(x.device))
    return _constants[key]


def _state(x: Tensor) -> tuple[bool, torch.dtype | None, int | None]:
    """The grad mode, the dtype that autocast would give x, and x's version if that is tracked."""
    return (
        torch.is_grad_enabled(),
        torch.get_autocast_dtype(x.device.type) if is_autocasting() and is_autocast(x) else None,
        None if torch.compiler.is_compiling() or x.is_inference() else version_of(x),
    )


class Product:
    """x @ weight.T + bias, and the state in which the model asked for it."""

    def __init__(self, x: Tensor, weight: Any, bias: Tensor | None) -> None:
        self.x, self.weight, self.bias, self.state = x, weight, bias, _state(x)

    def run(self, op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        x = self.x
        if (now := _state(x)) == self.state:
            return op(x, self.weight, *args, **kwargs)
        has_grad, dtype, version = self.state
        if version != now[2]:
            raise RuntimeError(
                "a linear layer's input was changed in place before its result was used, on a branch that "
                "fused_vendor.optimize did not see. Call optimize again, or name this block in its `exclude`."
            )
        with (
            torch.set_grad_enabled(has_grad),
            torch.autocast(x.device.type, dtype, enabled=dtype is not None),
        ):
            return op(x, self.weight, *args, **kwargs)


class Deferred(Uncomputed):
    """scale * activation(x @ weight.T + bias). Any use that it cannot absorb computes it.

    `last` is an activation's name or "output_scale". Absorbing that step computes it too, since what follows
    may change x, or may be code that takes only real tensors.
    """

    def __init__(self, product: Product, last: str | None = None) -> None:
        self._product, self._last = product, last
        self._activation: str | None = None
        self._scale: Tensor | None = None
        self._order: tuple[int, ...] | None = None  # how the model has permuted its dimensions
        self._tensor: Tensor | None = None
        # If it is a view of another Deferred: that one, and what takes the view of its tensor.
        self._base: tuple[Deferred, Callable[[Tensor], Tensor]] | None = None
        self._is_shared = False  # whether it is a view or has one, which a step in place would have to reach

    @property
    def dtype(self) -> torch.dtype:
        if self._tensor is not None:
            return self._tensor.dtype
        return self._product.state[1] or self._product.x.dtype

    @property
    def device(self) -> torch.device:
        return self._product.x.device

    @property
    def shape(self) -> torch.Size:
        shape = (*self._product.x.shape[:-1], self._product.weight.shape[0])
        return torch.Size(shape if self._order is None else [shape[dim] for dim in self._order])

    @property
    def ndim(self) -> int:
        return self._product.x.dim()

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def _run(self, residual: Tensor | None) -> Tensor:
        product, scale = self._product, self._scale
        result = product.run(
            linear, product.bias, activation=self._activation, output_scale=scale, residual=residual
        )
        return result if self._order is None else result.permute(self._order)

    def settled(self) -> Tensor:
        if self._tensor is None:
            self._tensor = self._run(None) if self._base is None else self._base[1](self._base[0].settled())
        return self._tensor

    def _is_waiting(self) -> bool:
        return self._tensor is None and (self._base is None or self._base[0]._is_waiting())

    def _takes_scale(self) -> bool:
        return self._scale is None and self._is_waiting()

    def takes_activation(self) -> bool:
        return self._activation is None and self._takes_scale()

    def _copy(self) -> "Deferred":
        twin = Deferred(self._product, last=self._last)
        twin._activation, twin._scale, twin._order = self._activation, self._scale, self._order
        return twin

    def _with(self, step: str, activation: str | None, scale: Tensor | None, in_place: bool) -> Any:
        longer = self if in_place else self._copy()
        longer._activation, longer._scale = activation, scale
        return longer.settled() if step == self._last else longer

    def activated(self, activation: str, in_place: bool = False) -> Any:
        if in_place and self._is_shared:
            return self.settled().copy_(activate(self.settled().clone(), activation))
        return self._with(activation, activation, None, in_place)

    def _operand(self, other: Any, dtypes: tuple[torch.dtype, ...]) -> Tensor | None:
        """`other` with its dimensions in the product's order, if the op can take it."""
        if not (is_plain(other) and other.dtype in dtypes and other.device == self._product.x.device):
            return None
        shape, rank = self.shape, other.dim()
        if other.shape != shape:
            pairs = zip(other.shape, shape[len(shape) - rank :], strict=False)
            if not (0 < rank <= len(shape) and all([size in (1, full) for size, full in pairs])):
                return None
        if self._order is None:
            return other
        order = [self._order.index(dim) for dim in range(len(shape))]
        other = other[(None,) * (len(shape) - rank)].permute(order)
        return other if other.is_contiguous() else None  # or torch might lay the result out as `other` is

    def _is_like_result(self, other: Any) -> bool:
        """Whether it is the usual residual, which needs none of `_operand`'s work."""
        product = self._product
        if other is None or self._order or product.state[1] or not are_usual(product.x, other):
            return False
        return (*other.shape,) == (*(*product.x.shape,)[:-1], product.weight.shape[0])

    def _sum(self, other: Any, may_widen: bool) -> Tensor | None:
        residual = settle(other)
        if not self._is_like_result(residual):
            residual = self._operand(residual, (self.dtype, torch.float32) if may_widen else (self.dtype,))
        return self._run(residual) if residual is not None and self._is_waiting() else None

    def __add__(self, other: Any) -> Any:
        total = self._sum(other, may_widen=True)
        return self.settled() + settle(other) if total is None else total

    def __radd__(self, other: Any) -> Any:
        total = self._sum(other, may_widen=True)
        return settle(other) + self.settled() if total is None else total

    def __iadd__(self, other: Any) -> Any:
        if self._is_shared or (total := self._sum(other, may_widen=False)) is None:
            return self.settled().add_(settle(other))
        self._tensor = total
        return total

    def _scaled(self, other: Any, in_place: bool) -> Any:
        if not self._takes_scale():
            return None
        if type(other) is float or type(other) is int:
            scale = _constant(other, self._product.weight.shape[0], self.dtype, self._product.x)
        else:
            scale = self._operand(other, (self.dtype,))
        return None if scale is None else self._with("output_scale", self._activation, scale, in_place)

    def _gated(self, other: "Deferred") -> Tensor | None:
        first, second = (other, self) if self._activation is None else (self, other)
        gate, up = first._product, second._product
        are_plain = first._takes_scale() and second.takes_activation() and first._order == second._order
        share_x = gate.x is up.x and gate.state == up.state
        if not (are_plain and share_x and _are_alike(gate.weight, up.weight)):
            return None
        result = gate.run(gated_linear, up.weight, gate.bias, up.bias, activation=first._activation)
        return result if self._order is None else result.permute(self._order)

    def _times(self, other: Any) -> Any:
        result = self._gated(other) if isinstance(other, Deferred) else None
        return self._scaled(settle(other), False) if result is None else result

    def __mul__(self, other: Any) -> Any:
        result = self._times(other)
        return self.settled() * settle(other) if result is None else result

    def __rmul__(self, other: Any) -> Any:
        result = self._times(other)
        return settle(other) * self.settled() if result is None else result

    def __imul__(self, other: Any) -> Any:
        result = None if self._is_shared else self._scaled(settle(other), True)
        return self.settled().mul_(settle(other)) if result is None else result

    def _has_view(self, view: "Deferred", take: Callable[[Tensor], Tensor]) -> "Deferred":
        view._base, view._is_shared, self._is_shared = (self, take), True, True
        return view

    def permute(self, *order: Any) -> Any:
        dims = order[0] if len(order) == 1 and not isinstance(order[0], int) else order
        if not self._is_waiting() or sorted([dim % self.ndim for dim in dims]) != [*range(self.ndim)]:
            return self.settled().permute(*order)
        view, before = self._copy(), self._order or range(self.ndim)
        view._order = tuple([before[dim] for dim in dims])
        return self._has_view(view, lambda tensor: tensor.permute(dims))

    def chunk(self, chunks: int, dim: int = 0) -> Any:
        """The halves of a packed gate and up projection."""
        whole = self._product
        can_split = self.takes_activation() and self._order is None and type(whole.weight) is not Quantized
        if not (can_split and chunks == 2 and dim in (-1, self.ndim - 1) and whole.state == _state(whole.x)):
            return self.settled().chunk(chunks, dim)
        weights = whole.weight.chunk(2)
        biases = (None, None) if whole.bias is None else whole.bias.chunk(2)
        first, second = [Deferred(Product(whole.x, weights[i], biases[i])) for i in range(2)]
        return (
            self._has_view(first, lambda tensor: tensor.chunk(2, -1)[0]),
            self._has_view(second, lambda tensor: tensor.chunk(2, -1)[1]),
        )

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if len(args) == 2 and not kwargs and (function in ADDS or function in PRODUCTS):
            first, second = args
            if isinstance(first, Deferred):
                return first.__add__(second) if function in ADDS else first.__mul__(second)
            return second.__radd__(first) if function in ADDS else second.__rmul__(first)
        if args and isinstance(args[0], Deferred):
            if function is torch.chunk:
                return args[0].chunk(*args[1:], **kwargs)
            if function is F.dropout and not kwargs.get("training", True):
                return args[0]
            activation = activation_of_call(function, kwargs)
            if activation is not None and args[0].takes_activation():
                return args[0].activated(activation, kwargs.get("inplace", False))
        return function(*settle(args), **settle(kwargs))


ADDS = (operator.add, Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add)
PRODUCTS = (operator.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul)


def _are_alike(gate: Any, up: Any) -> bool:
    if type(gate) is Quantized or type(up) is Quantized:
        return type(gate) is type(up) and gate.shape == up.shape and gate.scale.shape == up.scale.shape
    return gate.shape == up.shape


def _as_method(name: str, special: str) -> Callable[..., Any]:
    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            return getattr(self, special)(args[0])
        return getattr(self.settled(), name)(*settle(args), **settle(kwargs))

    return method


for _name in ("add", "mul"):
    setattr(Deferred, _name, _as_method(_name, f"__{_name}__"))
    setattr(Deferred, f"{_name}_", _as_method(f"{_name}_", f"__i{_name}__"))


def activation_of_call(function: Any, kwargs: dict[str, Any]) -> str | None:
    if function is F.gelu:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(kwargs.get("approximate", "none"))
    if function is F.silu:
        return "silu"
    return "relu" if function is F.relu or function is torch.relu else None
