"""Follows q or k through a block's own `forward`, so that its rotary embedding takes one launch.

The calls that make up `x * cos + partners * sin` are only noted. At the sum, their slices or addresses
show whether the partners really are x's. If they are not, the noted calls run as the model wrote them.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_vendor.models.guards import are_usual, gains_from_fusing, is_plain
from fused_vendor.models.stand_ins import StandIn, Uncomputed, settle
from fused_vendor.ops.rotary import ROTARY
from fused_vendor.runtime.observers import observer_of

# Their results are watched too.
VIEWS = ("view", "reshape", "unflatten", "transpose", "permute", "unbind", "chunk", "getitem")


def watch(x: Any, waits_for_cast: bool) -> Any:
    """`waits_for_cast` says that the block casts the sum, so one in float32 need not be made."""
    if type(x) is not Tensor or not (are_usual(x) or (not observer_of((x,)) and gains_from_fusing(x))):
        return x
    return x if x.requires_grad else _watched(x, waits_for_cast)


def _watched(x: Tensor, waits_for_cast: bool) -> "Watched":
    watched = x.as_subclass(Watched)
    watched.plain, watched.waits_for_cast = x, waits_for_cast
    return watched


def _watching(method: Callable[..., Any]) -> Callable[..., Any]:
    def view(self: "Followed", *args: Any, **kwargs: Any) -> Any:
        result = method(self.plain, *args, **kwargs)
        if type(result) is tuple:
            return tuple([_watched(each, self.waits_for_cast) for each in result])
        return _watched(result, self.waits_for_cast) if type(result) is Tensor else result

    return view


class Followed(StandIn):
    """q, k or a view of either."""

    plain: Tensor
    waits_for_cast: bool
    dtype: Any
    ndim: Any
    _indexed = _watching(Tensor.__getitem__)

    def settled(self) -> Tensor:
        return self.plain

    def __getitem__(self, index: Any) -> Any:
        if type(index) is tuple and len(index) == 2 and index[0] is ... and type(index[1]) is slice:
            width = self.plain.shape[-1]
            features = range(width)[index[1]]
            if 2 * len(features) == width and features.step > 0:
                return Half(self.plain, features, self.waits_for_cast)
        return self._indexed(index)

    def __neg__(self) -> Any:
        return Term("negated", self, operator.neg, (self,))

    def float(self, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return self.plain.float(*args, **kwargs)
        return Term("whole", self, Tensor.float, (self,), is_wide=True)

    def __mul__(self, other: Any) -> Any:
        if not _is_table(other):
            return self.plain * other
        return Term("whole", self, operator.mul, (self, other), table=other)


for method in {*VIEWS} - {"getitem"}:
    setattr(Followed, method, _watching(getattr(Tensor, method)))


class Watched(Followed, Tensor):
    """A real tensor, so that it may reach any code."""

    # These are asked for often, and __torch_function__ is slow.
    shape = property(lambda self: self.plain.shape)  # type: ignore[assignment]
    dtype = property(lambda self: self.plain.dtype)
    ndim = property(lambda self: self.plain.ndim)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (partners := _as_partners(function, args, kwargs)) is not None:
            return partners
        result = Tensor.__torch_function__(function, (), settle(args), settle(kwargs or {}))
        if function is torch.cat and args and all([type(each) is Watched for each in args[0]]):
            return _watched(result, args[0][0].waits_for_cast)
        return result


class Half(Followed, Uncomputed):
    """Half of a tensor's features. A rotation reads the whole, so the view is taken only for other uses."""

    dtype = property(lambda self: self.whole.dtype)
    ndim = property(lambda self: self.whole.ndim)

    def __init__(self, whole: Tensor, features: range, waits_for_cast: bool) -> None:
        self.whole, self.features, self.waits_for_cast = whole, features, waits_for_cast

    @functools.cached_property
    def plain(self) -> Tensor:  # type: ignore[override]
        return self.whole[..., self.features.start : self.features.stop : self.features.step]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*settle(args), **settle(kwargs or {}))


def _is_table(other: Any) -> bool:
    return is_plain(other) and other.dim() > 1 and not other.requires_grad


class Term(Uncomputed):
    """`function(*operands)`, which may turn out to be part of a rotary embedding.

    Its kind says what it makes of x. That is "whole" or "negated", or else x is the first of each pair, and
    the partners are joined as "halves", "stacked" or "interleaved". Last comes the "sum".
    """

    def __init__(
        self,
        kind: str,
        x: Followed,
        function: Callable[..., Tensor],
        operands: tuple[Any, ...],
        second: Followed | None = None,
        is_wide: bool = False,
        table: Tensor | None = None,
    ) -> None:
        self._kind, self._x, self._second, self._is_wide, self._table = kind, x, second, is_wide, table
        self._function, self._operands = function, operands
        self._tensor: Tensor | None = None

    def settled(self) -> Tensor:
        if self._tensor is None:
            self._tensor = self._function(*settle(self._operands))
        return self._tensor

    def _is_open(self, *kinds: str) -> bool:
        """Once it is computed, the model may have changed it in place."""
        return self._kind in kinds and self._tensor is None and self._table is None

    def _is_narrow(self) -> bool:
        return not self._is_wide and self._table is not None and self._table.dtype == self._x.dtype

    def flatten(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_open("stacked") and not kwargs and args in ((-2,), (self._x.ndim - 1,)):
            return Term("interleaved", self._x, Tensor.flatten, (self, -2), self._second, self._is_wide)
        return self.settled().flatten(*args, **kwargs)

    def float(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_open("halves", "interleaved") and not (args or kwargs):
            return Term(self._kind, self._x, Tensor.float, (self,), self._second, is_wide=True)
        return self.settled().float(*args, **kwargs)

    def __mul__(self, other: Any) -> Any:
        if self._is_open("whole", "halves", "interleaved") and _is_table(other):
            return Term(self._kind, self._x, operator.mul, (self, other), self._second, self._is_wide, other)
        return self.settled() * settle(other)

    def __add__(self, other: Any) -> Any:
        if type(other) is Term and _make_a_rotation(self, other):
            if self._is_narrow() and other._is_narrow():
                return _rotated(self, other)
            if self._x.waits_for_cast:
                return Term("sum", self._x, operator.add, (self, other))
        return self.settled() + settle(other)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        given, dtype = [*args, *kwargs.values()], self._x.dtype
        if self._is_open("sum") and len(given) == 1 and given[0] is dtype:
            return _rotated(*self._operands)
        return self.settled().to(*settle(args), **settle(kwargs))

    def type_as(self, other: Any) -> Any:
        other = settle(other)
        return self.to(other.dtype) if other.device == self._x.plain.device else self.settled().type_as(other)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        partners = _as_partners(function, args, kwargs)
        return function(*settle(args), **settle(kwargs or {})) if partners is None else partners


def _as_partners(function: Any, args: Any, kwargs: Any) -> Term | None:
    """For a call that joins -second and first along a last dimension."""
    if not ((function is torch.cat or function is torch.stack) and args):
        return None
    parts, dims = args[0], [*args[1:], *(kwargs or {}).values()]
    if not (len(parts) == 2 and type(parts[0]) is Term and isinstance(parts[1], Followed) and len(dims) == 1):
        return None
    negated, first = parts
    last = first.ndim - (function is torch.cat)
    if not (negated._is_open("negated") and type(dims[0]) is int and dims[0] in (-1, last)):
        return None
    kind = "halves" if function is torch.cat else "stacked"
    return Term(kind, first, function, ((negated, first), -1), negated._x)


def _is_part(followed: Followed, x: Tensor, start: int, step: int) -> bool:
    """Whether it is half of x's features, from `start` on and `step` apart."""
    if type(followed) is Half and followed.whole is x:
        return followed.features.start == start and followed.features.step == step
    part = followed.plain
    (*leading, width), (*outer, inner) = x.shape, x.stride()
    if part.shape != (*leading, width / 2) or part.dtype != x.dtype:
        return False
    strides, expected = part.stride(), (*outer, inner * step)
    return part.data_ptr() == x.data_ptr() + start * inner * x.element_size() and (
        strides == expected
        or all([a == b or size == 1 for a, b, size in zip(strides, expected, part.shape, strict=True)])
    )


@functools.lru_cache(64)  # every layer asks the same
def _broadcasts(shape: torch.Size, target: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all([size in (1, full) for size, full in pairs])


def _can_scale(table: Tensor, x: Tensor) -> bool:
    return table.dtype in (x.dtype, torch.float32) and table.device == x.device and x.dtype != torch.float64


def _make_a_rotation(straight: Term, crossed: Term) -> bool:
    x, second, cos, sin = straight._x.plain, crossed._second, straight._table, crossed._table
    if (
        straight._kind != "whole"
        or second is None
        or cos is None
        or sin is None
        or len(shape := x.shape) != 4
    ):
        return False
    start, step = (1, 2) if crossed._kind == "interleaved" else (shape[3] // 2, 1)
    return (
        straight._tensor is crossed._tensor is None
        and (are_usual(x, cos, sin) or (_can_scale(cos, x) and _can_scale(sin, x)))
        and _broadcasts(cos.shape, shape)
        and _broadcasts(sin.shape, shape)
        and _is_part(crossed._x, x, 0, step)
        and _is_part(second, x, start, step)
    )


def _rotated(straight: Term, crossed: Term) -> Tensor:
    return ROTARY.call(straight._x.plain, straight._table, crossed._table, crossed._kind == "interleaved")
