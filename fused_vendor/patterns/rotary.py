"""A rotary embedding: x * cos + partners * sin.

A feature's partner is the other one of its pair, negated for the first. Pairs are neighbours, or else lie
half a head apart.
"""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fused_vendor.core.checks import DTYPES
from fused_vendor.ops.rotary import ROTARY
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.products import cut_of
from fused_vendor.patterns.spellings import argument, both_orders, name_of
from fused_vendor.patterns.values import (
    exact_source_of,
    is_cast,
    is_last_dim,
    is_reshape,
    is_tensor,
    same_shape,
    sole_user,
    source_of,
    value_of,
)


@dataclass
class Rotary(Match):
    x: Node
    cos: Node
    sin: Node
    interleaved: bool

    kind = "rotary"

    def operands(self) -> list[Any]:
        return [self.x, self.cos, self.sin]

    def build(self, editor: Editor) -> Node:
        return editor.op(ROTARY, self.x, self.cos, self.sin, self.interleaved)


def _features(node: Any) -> tuple[Node, range] | None:
    """The tensor of whose last dimension `node` is a fixed range, and that range."""
    node = source_of(node)
    if cut := cut_of(node):
        whole, which = cut
    elif name_of(node) == "getitem" and name_of(pairs := argument(node)) == "unbind":
        paired, side = argument(pairs), argument(node, "other")
        if not (is_reshape(paired) and is_last_dim(argument(pairs, "dim"), paired) and side in (0, 1)):
            return None
        whole, which = argument(paired), slice(side, None, 2)
        *leading, width = value_of(whole).shape
        if not same_shape(value_of(paired).shape, [*leading, width // 2, 2]):
            return None
    else:
        return None
    width = value_of(whole).shape[-1]
    return (exact_source_of(whole), range(width)[which]) if isinstance(width, int) else None


def joined_pair(node: Any, how: str) -> tuple[Node, Node] | None:
    """(first, second), if `node` joins -second and first by `cat` or by `stack`."""
    parts = argument(node) if name_of(node) == how else ()
    if not (isinstance(parts, (tuple, list)) and len(parts) == 2 and name_of(parts[0]) == "neg"):
        return None
    return parts[1], argument(parts[0])


def _partners_of(node: Node, x: Node) -> bool | None:
    """Whether the pairs are interleaved. None if `node` does not hold x's partners."""
    interleaved = is_reshape(node)
    joined = argument(node) if interleaved else node
    pair, width = joined_pair(joined, "stack" if interleaved else "cat"), value_of(x).shape[-1]
    if not (pair and is_last_dim(argument(joined, "dim", 0), joined) and isinstance(width, int)):
        return None
    sides = (
        (range(0, width, 2), range(1, width, 2))
        if interleaved
        else (range(width // 2), range(width // 2, width))
    )
    is_whole = width % 2 == 0 and same_shape(value_of(node).shape, value_of(x).shape)
    return interleaved if is_whole and [*map(_features, pair)] == [(x, each) for each in sides] else None


def rotary_at(node: Node) -> Rotary | None:
    """`node` is the sum."""
    for straight, crossed in both_orders(node) if name_of(node) == "add" else ():
        if not name_of(straight) == name_of(crossed) == "mul":
            return None
        if not all(map(is_tensor, (node, *both_orders(straight)[0], *both_orders(crossed)[0]))):
            return None
        for x, cos in both_orders(straight):
            for partners, sin in both_orders(crossed) if value_of(x).dim() else ():
                interleaved = _partners_of(exact_source_of(partners), exact_source_of(x))
                if interleaved is not None and same_shape(value_of(node).shape, value_of(x).shape):
                    return Rotary(node, exact_source_of(x), cos, sin, interleaved)
    return None


def find(node: Node) -> Rotary | None:
    """One that stands by itself. It may work in float32, if it ends in x's dtype."""
    if (rotary := rotary_at(node)) is None:
        return None
    x, cos, sin = map(value_of, (rotary.x, rotary.cos, rotary.sin))
    if value_of(node).dtype != x.dtype and (user := sole_user(node)) and is_cast(user):
        rotary.root = user
    are_alike = value_of(rotary.root).dtype == x.dtype and cos.device == sin.device == x.device
    return rotary if are_alike and x.dim() == 4 and x.dtype in DTYPES else None
