"""What becomes of one projection of attention: it is split into heads, normalised, turned and cached.

Each step is optional but the first. Between them the model may reorder the first three dimensions.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from fused_vendor.patterns.effects import is_in_place
from fused_vendor.patterns.match import NearMiss
from fused_vendor.patterns.norm import NormMatch
from fused_vendor.patterns.norm import find as find_norm
from fused_vendor.patterns.products import Product
from fused_vendor.patterns.rotary import Rotary, rotary_at
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import (
    exact_source_of,
    hint_of,
    is_cast,
    is_identity,
    is_reshape,
    is_tensor,
    order_of,
    same_shape,
    same_size,
    sole_user,
    source_of,
    value_of,
)

BATCH, TOKEN, HEAD, FEATURE = range(4)
Order = tuple[int, ...]  # which of those each of a value's dimensions is
# No step's formula is longer than this many calls.
_REACH = 8


@dataclass(frozen=True)
class Heads:
    product: Product
    end: Node  # the last call so far
    order: Order = (BATCH, TOKEN, HEAD, FEATURE)
    norm: NormMatch | None = None
    rotary: Rotary | None = None
    rotary_order: Order = ()
    is_cached: bool = False  # then `end` is the write
    before: "Heads | None" = None  # with one step less

    @property
    def size(self) -> int:
        return hint_of(value_of(self.end).shape[-1])  # in a cache it may be a symbol, which the write ties


def _after_views(heads: Heads) -> Heads:
    while (user := sole_user(heads.end)) and argument(user) is heads.end:
        order = [*range(4)] if is_identity(user) else order_of(user)
        if not order or order[-1] != FEATURE:
            break
        heads = replace(heads, end=user, order=tuple(heads.order[dim] for dim in order))
    return heads


def _calls_after(node: Node) -> Iterator[Node]:
    level = [node]
    for _ in range(_REACH):
        level = sorted({user for each in level for user in each.users if name_of(user)})
        yield from level


def _normalised(heads: Heads) -> Heads | None:
    for node in _calls_after(heads.end):
        with contextlib.suppress(NearMiss):
            match = find_norm(node)
            if match and exact_source_of(match.x) is source_of(heads.end):
                fits = not match.centred and [name for name, _ in match.steps] == ["mul"]
                keeps_dtype = value_of(match.root).dtype == heads.product.dtype
                return replace(heads, end=match.root, norm=match) if fits and keeps_dtype else None
    return None


def _is_table(node: Node, heads: Heads, rotary: Rotary) -> bool:
    """Whether all heads share it."""
    table, width = value_of(node), heads.size // 2 if rotary.is_by_pair else heads.size
    shape = [1] * (4 - table.dim()) + [*table.shape]
    fits = same_size(shape[heads.order.index(HEAD)], 1) and same_size(shape[-1], width)
    return fits and table.dtype in (heads.product.dtype, torch.float32, torch.complex64)


def _joins_nothing_to(node: Node, part: Node) -> bool:
    """Code for a rotary embedding of only some features joins the rest, even if there are none."""
    is_joined = name_of(node) == "cat" and is_tensor(node)
    return is_joined and same_shape(value_of(node).shape, value_of(part).shape)


def _turned(heads: Heads) -> Heads | None:
    found = filter(None, map(rotary_at, _calls_after(heads.end)))
    rotary = next((each for each in found if each.x is source_of(heads.end)), None)
    if not (rotary and _is_table(rotary.cos, heads, rotary) and _is_table(rotary.sin, heads, rotary)):
        return None
    end = user if (user := sole_user(rotary.root)) and is_cast(user) else rotary.root
    end = user if (user := sole_user(end)) and _joins_nothing_to(user, end) else end
    is_usual = (
        value_of(end).dtype == heads.product.dtype
        and value_of(rotary.cos).dtype == value_of(rotary.sin).dtype
    )
    return replace(heads, end=end, rotary=rotary, rotary_order=heads.order) if is_usual else None


def _cached(heads: Heads) -> Heads | None:
    write = sole_user(heads.end)
    if not (write and name_of(write) == "index_copy" and is_in_place(write) and is_tensor(argument(write))):
        return None
    is_by_slot = heads.order == (BATCH, HEAD, TOKEN, FEATURE) and argument(write, "dim") in (2, -2)
    is_source = argument(write, "source") is heads.end and value_of(argument(write, "index")).dim() == 1
    return replace(heads, end=write, is_cached=True) if is_by_slot and is_source else None


def heads_of(product: Product) -> Heads | None:
    """With all the steps that follow. None unless [batch, token, N] is split into heads."""
    split, shape = sole_user(product.node), value_of(product.node).shape
    if not (split and is_reshape(split) and len(shape) == 3 and value_of(split).dim() == 4):
        return None
    if not (same_shape(value_of(split).shape[:2], shape[:2]) and isinstance(value_of(split).shape[3], int)):
        return None
    return _with_steps(Heads(product, split))


def unbound_heads_of(product: Product) -> list[Heads]:
    """For a packed layer that is viewed as [batch, token, 3, head, feature] and then taken apart."""
    split = sole_user(product.node)
    parts = split and is_reshape(split) and sole_user(split)
    if not (split and parts and name_of(parts) == "unbind" and argument(parts, "dim") in (2, -3)):
        return []
    shape, rows = value_of(split).shape, value_of(product.node).shape[:-1]
    if not (len(shape) == 5 and same_shape(shape[:3], [*rows, 3]) and isinstance(shape[4], int)):
        return []
    width, places = (
        product.width // 3,
        {each.args[1]: each for each in parts.users if name_of(each) == "getitem"},
    )
    if len(parts.users) != 3 or {*places} != {0, 1, 2}:
        return []
    sections = [replace(product, cut=slice(at * width, (at + 1) * width)) for at in range(3)]
    return [
        _with_steps(Heads(each, places[at])) for at, each in enumerate(sections) if each.keeps_scales_whole()
    ]


def _with_steps(heads: Heads) -> Heads:
    heads = _after_views(heads)
    for step in (_normalised, _turned, _cached):
        if longer := step(heads):
            heads = replace(longer if longer.is_cached else _after_views(longer), before=heads)
    return heads
