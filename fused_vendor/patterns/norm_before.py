"""Our RMSNorm whose result goes only to one of our products. With few rows it can join that launch."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.backends.native.after_norm import MOST_ROWS
from fused_vendor.ops.after_norm import AFTER_NORM
from fused_vendor.patterns import effects
from fused_vendor.patterns.editor import Editor, erase, our_op
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.spellings import argument, both_orders, name_of
from fused_vendor.patterns.values import (
    VALUE,
    exact_source_of,
    indices_of,
    is_identity,
    is_reshape,
    is_tensor,
    is_whole,
    lineage,
    number_of,
    same_shape,
    same_size,
    sole_user,
    value_of,
)


@dataclass
class NormBeforeMatch(Match):
    """`root` is the product, or the last of its results if it has several."""

    norm: Node
    views: tuple[Node, ...]  # from the norm to the product
    product: Node
    weight: Node | None
    offset: float

    def description(self) -> str:
        return f"rms_norm + {str(our_op(self.product)).lstrip('_')}"

    def ends(self) -> list[Node]:
        return _results_of(self.product)

    def operands(self) -> list[Any]:
        return [self.norm.args[0], self.weight, self.norm.args[2], *self.product.args[1:]]

    @property
    def place(self) -> Node:
        return self.product

    @property
    def dtype(self) -> torch.dtype:
        return value_of(self.norm).dtype

    def why_writes_forbid(self) -> str | None:
        if any(value_of(each).requires_grad for each in self.ends()):
            return "its backward pass would compute the norm again"
        return self.why_cannot_move(kept=[self.product])

    def build(self, editor: Editor) -> Node:
        x: Any = self.norm.args[0]
        for view in self.views:
            x = x if is_identity(view) else editor.repeat(view, x)
        op = AFTER_NORM[str(our_op(self.product))]
        eps: Any = self.norm.args[2]
        arguments = op.joined((x, *self.product.args[1:-2]), self.weight, eps, self.offset)
        return editor.op(op, *arguments)

    def commit(self, editor: Editor, result: Node) -> None:
        result.meta[VALUE] = self.product.meta[VALUE]  # later views share their memory with this one
        self.product.replace_all_uses_with(result)
        erase(self.covered - {*result.users})


def _results_of(product: Node) -> list[Node]:
    return [product] if is_tensor(product) else sorted(product.users)


def keeps_rows(node: Any) -> bool:
    """Whether each of its rows is a whole row of its input, as in `hidden[:, -1]`."""
    is_indexed = name_of(node) == "getitem" and is_tensor(node) and is_tensor(argument(node))
    if not (is_indexed or is_reshape(node)):
        return False
    if not same_shape(value_of(node).shape[-1:], value_of(argument(node)).shape[-1:]):
        return False
    if is_reshape(node):
        return True
    indices = indices_of(node)
    are_plain = all(isinstance(each, (int, slice)) or each is Ellipsis for each in indices)
    spares_last = Ellipsis not in indices and len(indices) < value_of(argument(node)).dim()
    return are_plain and (spares_last or is_whole(indices[-1]))


def may_be_few(rows: Node, most: int) -> bool:
    sizes = value_of(rows).shape[:-1]
    return math.prod(size for size in sizes if isinstance(size, int)) <= most


def way_to_product(normed: Node) -> list[Node] | None:
    """The calls after it, the product last, if that may have rows few enough for one launch."""
    way = [normed]
    while (user := sole_user(way[-1])) and keeps_rows(user) and argument(user) is way[-1]:
        way.append(user)
    if (
        user is None
        or our_op(user) not in AFTER_NORM
        or user.args[0] is not way[-1]
        or way[-1] in user.args[1:]
    ):
        return None
    has_plain_results = is_tensor(user) or all(each.target is operator.getitem for each in user.users)
    is_worth_it = may_be_few(way[-1], MOST_ROWS.get(value_of(normed).dtype, -1))
    return [*way[1:], user] if has_plain_results and _results_of(user) and is_worth_it else None


def without_offset(weight: Any) -> tuple[Any, float]:
    """(w, 1.0) for Gemma's `1 + w`, if nothing else needs that sum. Otherwise the weight, and 0."""
    if name_of(weight) == "add" and not effects.is_in_place(weight):
        for vector, number in both_orders(weight):
            if not (number_of(number) and is_tensor(vector) and value_of(vector).is_floating_point()):
                continue
            source = exact_source_of(vector)
            made = [weight, *lineage(vector, lambda each, source=source: each is not source)[:-1]]  # type: ignore[misc]
            if all(len(each.users) == 1 for each in made):
                return source, float(number)
    return weight, 0.0


def norm_operands(norm: Any) -> tuple[Any, float]:
    """The weight and the offset for one of our RMSNorms."""
    weight, offset = without_offset(norm.args[1])
    fits = offset and value_of(weight).dtype in (value_of(norm).dtype, torch.float32)
    return (weight, offset) if fits else (norm.args[1], 0.0)


def find(node: Any) -> NormBeforeMatch | None:
    """`node` is the norm."""
    if our_op(node) != "rms_norm" or not (way := way_to_product(node)):
        return None
    *views, product = way
    # A view that the norm's dense result allows may not be possible on x.
    if not (value_of(node.args[0]).is_contiguous() or all(map(is_identity, views))):
        return None
    if same_size(value_of(node).shape[-1], 0):
        return None
    return NormBeforeMatch(_results_of(product)[-1], node, (*views,), product, *norm_operands(node))
