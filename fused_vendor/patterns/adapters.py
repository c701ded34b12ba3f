"""A linear layer plus products of low rank, each times a number: an unmerged LoRA, or several.

They become one bare product with a few more steps of K. The other patterns then take that as they take any
linear layer. Adapters and their scales are read in each call, so new values need no new graph.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from fused_vendor.core.layouts import VECTOR_BYTES
from fused_vendor.ops.adapted import ADAPTED
from fused_vendor.ops.linear import LINEAR
from fused_vendor.patterns import effects
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.products import Product, product_at
from fused_vendor.patterns.spellings import both_orders, name_of, other_operand
from fused_vendor.patterns.values import (
    exact_source_of,
    hint_of,
    is_cast,
    is_identity,
    is_setting,
    is_tensor,
    same_shape,
    sole_user,
    source_of,
    value_of,
)

HIGHEST_RANK = 256


@dataclass(frozen=True)
class Term:
    """scale * up(narrow). A LoRA's narrow value is down(x)."""

    up: Product
    scale: Any  # a number, a node with one, or None
    down: Product | None  # only if it is in float32 and x is not. The model then widens all of x for it.

    @property
    def rank(self) -> int:
        return value_of(self.up.x).shape[-1]

    def operands(self) -> list[Any]:
        narrow = [exact_source_of(self.down.x), self.down.weight] if self.down else [self.up.x]
        return [*narrow, self.up.weight, self.scale]


def _rounding_and_rest(editor: Editor, wide: Node, dtype: torch.dtype) -> tuple[Node, Node]:
    """Two 16-bit tensors whose sum is nearly as exact as float32."""
    # The leading bits are picked by a mask, since Inductor leaves out a rounding that is widened again.
    mask = -1 << (16 if dtype == torch.bfloat16 else 13)
    bits = editor.call(operator.and_, editor.call("view", wide, torch.int32), mask)
    leading = editor.call("view", bits, torch.float32)
    return editor.cast(leading, dtype), editor.cast(editor.call(operator.sub, wide, leading), dtype)


def _largest_by_rank(editor: Editor, factor: Node) -> Node:
    """The ranks lie last. Padding may hold NaN, which must not reach the other rows."""
    sizes = editor.call("abs", editor.call("nan_to_num", factor, 0.0, 0.0, 0.0))
    largest = editor.call("amax", editor.call("reshape", sizes, -1, value_of(factor).shape[-1]), 0)
    return editor.call("clamp_min", largest, 1e-12)


def _balanced(editor: Editor, narrow: Node, weight: Node) -> tuple[Node, Node]:
    """The same product, with each rank equally large in both. They then fit float16 if the product does."""
    sizes = [_largest_by_rank(editor, each) for each in (narrow, weight)]
    ratio = editor.call("sqrt", editor.call(operator.truediv, *sizes))
    return editor.call(operator.truediv, narrow, ratio), editor.call(operator.mul, weight, ratio)


@dataclass
class AdapterMatch(Match):
    base: Product
    terms: tuple[Term, ...]

    kind = "adapter"

    def operands(self) -> list[Any]:
        return [*self.base.operands(), *[each for term in self.terms for each in term.operands()]]

    def description(self) -> str:
        return "linear + adapter"

    @property
    def has_wide_terms(self) -> bool:
        return any(each.up.dtype != self.dtype for each in self.terms)

    def why_unsafe(self) -> str | None:
        if self.has_wide_terms and value_of(self.root).requires_grad:
            return "its adapter is in float32 and needs gradients"
        if any(each not in self.covered for node in self.covered for each in effects.writes_of(node)):
            return "it adds onto a value that is not its own"
        return super().why_unsafe()

    def _narrow(self, editor: Editor, term: Term) -> Node:
        if not term.down:
            return editor.autocast(term.up.x, term.up.dtype)
        weight, _ = term.down.weight_and_bias(editor)
        sizes = _largest_by_rank(editor, editor.call("t", weight)) if self.dtype == torch.float16 else None
        if sizes:  # A must fit float16's range too
            weight = editor.call(operator.truediv, weight, editor.call("unsqueeze", sizes, 1))
        both = editor.call(torch.cat, _rounding_and_rest(editor, weight, self.dtype))
        zeros = editor.call("new_zeros", weight, 2 * term.rank)  # a residual in float32 keeps the sums so
        sums = editor.op(LINEAR, exact_source_of(term.down.x), both, None, None, zeros, None)
        narrow = editor.call("sum", editor.call(torch.unflatten, sums, -1, (2, term.rank)), -2)
        return editor.call(operator.mul, narrow, sizes) if sizes else narrow

    def _factors(self, editor: Editor, term: Term) -> list[tuple[Node, Node]]:
        """Pairs in the layer's dtype, whose products add up to the term."""
        narrow, (weight, _) = self._narrow(editor, term), term.up.weight_and_bias(editor)
        if isinstance(term.scale, Node) or term.scale not in (None, 1):
            if term.up.dtype == torch.float16:  # a scaled activation could leave its range
                weight = editor.call(operator.mul, weight, term.scale)
            else:
                narrow = editor.call(operator.mul, narrow, term.scale)
        if term.up.dtype == self.dtype:
            return [(narrow, weight)]
        if self.dtype == torch.float16:
            narrow, weight = _balanced(editor, narrow, weight)
        (narrow, narrow_rest), (weight, weight_rest) = [
            _rounding_and_rest(editor, each, self.dtype) for each in (narrow, weight)
        ]
        return [(narrow, weight), (narrow_rest, weight), (narrow, weight_rest)]

    def build(self, editor: Editor) -> Node:
        pairs = [pair for term in self.terms for pair in self._factors(editor, term)]
        narrow, adapter = [_side_by_side(editor, each) for each in zip(*pairs, strict=True)]
        x, (weight, bias) = editor.autocast(self.base.x, self.dtype), self.base.weight_and_bias(editor)
        return editor.op(ADAPTED[LINEAR.name], x, weight, bias, None, None, narrow, adapter, None)


def _side_by_side(editor: Editor, parts: Sequence[Node]) -> Node:
    """With zeros after them, to make the rows aligned."""
    joined = parts[0] if len(parts) == 1 else editor.call(torch.cat, parts, -1)
    missing = -value_of(joined).shape[-1] % (VECTOR_BYTES // value_of(joined).itemsize)
    return editor.call(F.pad, joined, (0, missing)) if missing else joined


def _plain_product(node: Any) -> Product | None:
    product = product_at(node) if is_tensor(node) else None
    return None if product is None or product.format or product.adapter else product


def _is_number(value: Any) -> bool:
    """peft keeps a scale in a tensor, if adapters are to be swapped under torch.compile."""
    return is_setting(value) or (
        is_tensor(value) and not value_of(value).dim() and not value_of(value).is_complex()
    )


def _term(node: Any, base: Product) -> Term | None:
    node, scale = source_of(node), None
    for rest, number in both_orders(node) if name_of(node) == "mul" else ():
        if _is_number(number):
            node, scale = source_of(rest), number
            break
    up = _plain_product(node)
    if not (up and up.bias is None and same_shape(value_of(node).shape, value_of(base.node).shape)):
        return None
    rank, depth = value_of(up.x).shape[-1], hint_of(value_of(base.x).shape[-1])
    if not (isinstance(rank, int) and rank < depth and rank <= HIGHEST_RANK):
        return None
    if up.dtype == base.dtype:
        return Term(up, scale, None)
    down = _plain_product(source_of(up.x))
    is_of_x = down and down.bias is None and value_of(exact_source_of(down.x)).dtype == base.dtype
    is_wide = down and up.dtype == down.dtype == torch.float32
    return Term(up, scale, down if is_of_x and is_wide else None) if up.dtype == torch.float32 else None


def _longest(base: Product) -> AdapterMatch | None:
    node, terms, match = base.node, list[Term](), None
    while user := sole_user(node):
        if name_of(user) == "add" and (term := _term(other_operand(user, node), base)):
            terms.append(term)
        elif not (is_identity(user) or (is_cast(user) and value_of(user).dtype == base.dtype)):
            break
        node = user
        if terms and value_of(node).dtype == base.dtype:
            match = AdapterMatch(node, base, tuple(terms))
    return match


def find(node: Node) -> AdapterMatch | None:
    """`node` is the layer's own product. The `linear` pattern reports those that no kernel can take."""
    try:
        base = _plain_product(node)
        return _longest(base) if base and not base.transposed else None
    except NearMiss:
        return None
