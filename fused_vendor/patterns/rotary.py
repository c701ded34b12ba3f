"""A rotary embedding: x * cos + partners * sin.

A feature's partner is the other one of its pair, negated for the first. Pairs are neighbours, or else lie
half a head apart. Some models have one angle for each pair, and work out its two sides by themselves, or as a
complex product.
"""

import itertools
import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.core.checks import DTYPES
from fused_vendor.ops.rotary import ROTARY
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.products import cut_of
from fused_vendor.patterns.spellings import argument, both_orders, name_of
from fused_vendor.patterns.values import (
    broadcasts,
    exact_source_of,
    indices_of,
    is_cast,
    is_last_dim,
    is_reshape,
    is_tensor,
    is_whole,
    same_shape,
    same_size,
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
    is_by_pair: bool = False  # its tables are half as wide as x. A complex one is both of them.
    # Wan assigns the even and the odd features of an empty tensor. That tensor is then the root.
    assignments: tuple[Node, ...] = ()

    kind = "rotary"

    def operands(self) -> list[Any]:
        return [self.x, self.cos, self.sin]

    def for_each_feature(self, editor: Editor, cos: Node, sin: Node) -> list[Node]:
        """The tables that our ops take, from any form of this one's."""
        if not self.is_by_pair:
            return [cos, sin]
        tables = [cos, sin]
        if value_of(cos).is_complex():
            parts = [editor.call(torch.view_as_real, editor.call("resolve_conj", each)) for each in tables]
            tables = [editor.call(operator.getitem, each, (..., side)) for side, each in enumerate(parts)]
        tables = [
            editor.cast(each, torch.float32) if value_of(each).itemsize > 4 else each for each in tables
        ]
        if self.interleaved:
            return [editor.once(editor.call("repeat_interleave", each, 2, -1)) for each in tables]
        return [editor.once(editor.call(torch.cat, (each, each), -1)) for each in tables]

    def build(self, editor: Editor) -> Node:
        return editor.op(ROTARY, self.x, *self.for_each_feature(editor, self.cos, self.sin), self.interleaved)

    @property
    def place(self) -> Node:
        return max(self.assignments).next if self.assignments else self.root

    @cached_property
    def covered(self) -> set[Node]:
        sides = [argument(each, "value") for each in self.assignments]
        return self._leading_to(sides or [self.root]) | {self.root, *self.assignments}

    def why_writes_forbid(self) -> str | None:
        if not self.assignments:
            return self.why_cannot_move()
        if any(each < self.place for each in self.root.users.keys() - {*self.assignments}):
            return "its result is used before it is whole"
        if any(value_of(argument(each, "value")).requires_grad for each in self.assignments):
            return "it assigns values that need gradients"
        return self.why_cannot_move(understood=self.assignments)

    def commit(self, editor: Editor, result: Node) -> None:
        for each in self.assignments:
            each.graph.erase_node(each)
        super().commit(editor, result)


def features_of(node: Any) -> tuple[Node, range] | None:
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


def _sides(width: int, interleaved: bool) -> tuple[range, range]:
    """The first feature of each pair, and the second."""
    if interleaved:
        return range(0, width, 2), range(1, width, 2)
    return range(width // 2), range(width // 2, width)


def _partners_of(node: Node, x: Node) -> bool | None:
    """Whether the pairs are interleaved. None if `node` does not hold x's partners."""
    interleaved = is_reshape(node)
    joined = argument(node) if interleaved else node
    pair, width = joined_pair(joined, "stack" if interleaved else "cat"), value_of(x).shape[-1]
    if not (pair and is_last_dim(argument(joined, "dim", 0), joined) and isinstance(width, int)):
        return None
    sides = _sides(width, interleaved)
    is_all = width % 2 == 0 and same_shape(value_of(node).shape, value_of(x).shape)
    return interleaved if is_all and [*map(features_of, pair)] == [(x, each) for each in sides] else None


def _terms(node: Any, name: str) -> list[tuple[Any, ...]]:
    """Of a sum or a difference of two products of a range of features with a table: each range and table."""
    found = []
    for term in both_orders(node)[0] if name_of(node) == name else ():
        pairs = (
            both_orders(term) if name_of(term) == "mul" and all(map(is_tensor, both_orders(term)[0])) else ()
        )
        found.append([(features_of(exact_source_of(part)), table) for part, table in pairs])
    return [*itertools.product(*found)] if found else []


def _from_sides(root: Node, first: Any, second: Any, interleaved: bool) -> Rotary | None:
    """They are x1 * cos - x2 * sin, and x2 * cos + x1 * sin."""
    for (one, cos), (two, sin) in _terms(first, "sub"):
        if not one or [one, two] != [
            (one[0], each) for each in _sides(value_of(one[0]).shape[-1], interleaved)
        ]:
            continue
        x = value_of(one[0])
        fit = all(_is_by_pair(each, x) for each in (cos, sin)) and same_shape(value_of(root).shape, x.shape)
        if fit and any({*each} == {(two, cos), (one, sin)} for each in _terms(second, "add")):
            return Rotary(root, one[0], cos, sin, interleaved, is_by_pair=True)
    return None


def _is_by_pair(table: Node, x: torch.Tensor) -> bool:
    *leading, width = value_of(table).shape or (0,)
    return broadcasts(leading, x.shape[:-1]) and same_size(2 * width, x.shape[-1])


def _from_joined_sides(node: Node) -> Rotary | None:
    interleaved = is_reshape(node)
    joined = argument(node) if interleaved else node
    parts = argument(joined) if name_of(joined) == ("stack" if interleaved else "cat") else ()
    if not (
        isinstance(parts, (tuple, list))
        and len(parts) == 2
        and is_last_dim(argument(joined, "dim", 0), joined)
    ):
        return None
    return _from_sides(node, parts[0], parts[1], interleaved)


def _from_complex(node: Node) -> Rotary | None:
    """`node` gives view_as_real(view_as_complex(pairs) * table) the shape of x again."""
    product: Any = (
        argument(argument(node)) if is_reshape(node) and name_of(argument(node)) == "view_as_real" else None
    )
    for turned, table in both_orders(product) if name_of(product) == "mul" else ():
        if name_of(turned) == "view_as_complex" and is_reshape(pairs := exact_source_of(argument(turned))):
            x = value_of(source := exact_source_of(argument(pairs)))
            are_pairs = same_shape(value_of(turned).shape[:-1], x.shape[:-1]) and same_shape(
                value_of(node).shape, x.shape
            )
            if are_pairs and is_tensor(table) and value_of(table).is_complex() and _is_by_pair(table, x):
                return Rotary(node, source, table, table, interleaved=True, is_by_pair=True)
    return None


def _from_assignments(node: Node) -> Rotary | None:
    """`node` is the empty tensor."""
    writes, sides = sorted(node.users)[:2], {}
    for write in writes:
        if name_of(write) != "setitem" or argument(write) is not node or write.users:
            return None
        *leading, last = indices_of(write)
        reaches_last_dim = leading == [Ellipsis] or (len(leading) == 3 and all(map(is_whole, leading)))
        if reaches_last_dim and isinstance(last, slice) and (last.stop, last.step) == (None, 2):
            sides[last.start or 0] = argument(write, "value")
    found = _from_sides(node, sides[0], sides[1], interleaved=True) if {*sides} == {0, 1} else None
    return found and Rotary(node, found.x, found.cos, found.sin, True, True, tuple(writes))


def rotary_at(node: Node) -> Rotary | None:
    """`node` is its last call, but for a cast."""
    return (_from_sum(node) or _from_joined_sides(node) or _from_complex(node)) if is_tensor(node) else None


def _from_sum(node: Node) -> Rotary | None:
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
    is_empty = name_of(node) == "empty_like" and is_tensor(node)
    if (rotary := _from_assignments(node) if is_empty else rotary_at(node)) is None:
        return None
    x, cos, sin = map(value_of, (rotary.x, rotary.cos, rotary.sin))
    if value_of(node).dtype != x.dtype and not is_empty and (user := sole_user(node)) and is_cast(user):
        rotary.root = user
    are_alike = value_of(rotary.root).dtype == x.dtype and cos.device == sin.device == x.device
    return rotary if are_alike and x.dim() == 4 and x.dtype in DTYPES else None
