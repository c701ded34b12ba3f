"""A rotary embedding that the launch of q, k and v could not take, with what stands around it.

That is an RMSNorm before it, of each head or across them all, and the features that it does not turn.
"""

import contextlib
import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.ops.normed_rotary import NORMED_ROTARY
from fused_vendor.patterns import norm, rotary
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import NearMiss
from fused_vendor.patterns.rotary import Rotary, features_of
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import (
    exact_source_of,
    hint_of,
    is_last_dim,
    is_reshape,
    order_of,
    same_shape,
    same_size,
    sole_user,
    value_of,
)

_SWAPPED = [0, 2, 1, 3]
# No norm's formula ends more calls after its root than this.
_REACH = 6


@dataclass(kw_only=True)
class NormedRotary(Rotary):
    """`x` is what the norm is given, or else all the features."""

    shape: tuple[int, int]  # heads and features
    is_swapped: bool  # whether the result and the tables have their heads before their tokens
    is_x_swapped: bool
    is_partial: bool
    norm: tuple[Node, float] | None = None  # its weight and epsilon
    shorter: "NormedRotary | None" = None

    @property
    def is_across(self) -> bool:
        return value_of(self.x).dim() == 3

    def description(self) -> str:
        name = ("rms_norm across heads + " if self.is_across else "rms_norm + ") * bool(self.norm)
        return name + "partial " * self.is_partial + "rotary"

    def operands(self) -> list[Any]:
        return [*super().operands(), *(self.norm or ())]

    def simpler(self) -> "NormedRotary | None":
        return self.shorter

    def _table(self, editor: Editor, table: Node) -> Node:
        missing = 4 - value_of(table).dim()
        table = editor.call(operator.getitem, table, (None,) * missing) if missing else table
        return editor.permute(table, _SWAPPED) if self.is_swapped else table

    def build(self, editor: Editor) -> Node:
        x = editor.call(torch.unflatten, self.x, 2, self.shape) if self.is_across else self.x
        x = editor.permute(x, _SWAPPED) if self.is_x_swapped else x
        tables = [self._table(editor, each) for each in self.for_each_feature(editor, self.cos, self.sin)]
        weight, eps = self.norm or (None, 0.0)
        result = editor.op(
            NORMED_ROTARY, x, editor.vector(weight), *tables, eps, self.is_across, self.interleaved
        )
        return editor.permute(result, _SWAPPED) if self.is_swapped else result


def _with_the_rest(found: Rotary) -> tuple[Node, Node] | None:
    """If it turns a tensor's first features, and the others are then joined on: that call, and the tensor."""
    own, joined = features_of(found.x), sole_user(found.root)
    if not (own and joined and name_of(joined) == "cat" and is_last_dim(argument(joined, "dim", 0), joined)):
        return None
    (whole, turned), parts = own, [*argument(joined)]
    rest = whole, range(len(turned), value_of(whole).shape[-1])
    is_whole = len(parts) == 2 and parts[0] is found.root and features_of(parts[1]) == rest
    is_first = turned == range(len(turned)) and value_of(joined).dtype == value_of(whole).dtype
    return (joined, whole) if is_whole and is_first else None


def _is_swapped(found: Rotary, x: Node) -> bool | None:
    """Whether the heads come before the tokens. None if neither dimension can be the heads'."""
    value, tables = value_of(x), [(1, 1, 1, *value_of(each).shape)[-4:] for each in (found.cos, found.sin)]
    dims = [
        dim
        for dim in (2, 1)
        if isinstance(value.shape[dim], int) and all(same_size(each[dim], 1) for each in tables)
    ]
    return min(dims, key=lambda dim: hint_of(value.stride(dim))) == 1 if dims else None


def _norm_ending_in(end: Node) -> norm.NormMatch | None:
    level = {end}
    for _ in range(_REACH):
        for node in level:
            with contextlib.suppress(NearMiss):
                match = norm.find(node)
                if match and exact_source_of(match.root) is end:
                    return (
                        match if not match.centred and [name for name, _ in match.steps] == ["mul"] else None
                    )
        level = {each for node in level if name_of(node) for each in node.all_input_nodes}
    return None


def _with_norm(match: NormedRotary) -> NormedRotary | None:
    node, is_swapped = match.x, match.is_swapped
    while order_of(node) == _SWAPPED:
        node, is_swapped = exact_source_of(argument(node)), not is_swapped
    shape = value_of(node).shape
    if is_reshape(node) and same_shape(value_of(argument(node)).shape, (*shape[:2], shape[2] * shape[3])):
        if is_swapped:
            return None
        node = exact_source_of(argument(node))
    found = _norm_ending_in(node)
    if not (found and value_of(x := exact_source_of(found.x)).dtype == match.dtype):
        return None
    shorter = match if match.is_partial else None
    return replace(match, x=x, is_x_swapped=is_swapped, norm=(found.steps[0][1], found.eps), shorter=shorter)


def find(node: Node) -> NormedRotary | None:
    if (found := rotary.find(node)) is None:
        return None
    root, x = _with_the_rest(found) or (found.root, found.x)
    if (is_swapped := _is_swapped(found, x)) is None:
        return None
    match = NormedRotary(
        root,
        x,
        found.cos,
        found.sin,
        found.interleaved,
        found.is_by_pair,
        found.assignments,
        shape=(value_of(x).shape[1 if is_swapped else 2], value_of(x).shape[3]),
        is_swapped=is_swapped,
        is_x_swapped=is_swapped,
        is_partial=root is not found.root,
    )
    if match.is_partial and found.assignments:
        return None
    return _with_norm(match) or (match if match.is_partial else None)
