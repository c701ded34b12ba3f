"""Three linear layers on one x whose results are split into heads, with the steps that heads.py finds.

They may also be three ranges of one layer's columns, if there is a step to join.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.ops.qkv import QKV_LINEAR, QKV_LINEAR_INTO_CACHE, Arguments
from fused_vendor.patterns import effects
from fused_vendor.patterns.editor import Editor, erase
from fused_vendor.patterns.heads import BATCH, FEATURE, HEAD, TOKEN, Heads, Order, heads_of
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.products import Product, columns_from, product_at
from fused_vendor.patterns.spellings import argument, both_orders, is_in_place, name_of
from fused_vendor.patterns.values import is_identity, is_reshape, is_tensor, source_of, value_of


def _first_slot(position: Node) -> Node | None:
    """`start`, if the positions are arange(length) + start. Inductor would spend a launch on that sum."""
    for counted, start in (
        both_orders(position) if name_of(position) == "add" and not is_in_place(position) else ()
    ):
        if (
            name_of(counted) == "arange"
            and len(counted.args) == 1
            and is_tensor(start)
            and len(counted.users) == 1
        ):
            value = value_of(start)
            if value.dim() == 0 and value.dtype == torch.int64 and value.device == value_of(position).device:
                return start
    return None


@dataclass
class QkvMatch(Match):
    q: Heads
    k: Heads
    v: Heads

    kind = "qkv"

    @property
    def sections(self) -> tuple[Heads, Heads, Heads]:
        return self.q, self.k, self.v

    @property
    def steps(self) -> list[str]:
        return (
            ["rms_norm"] * bool(self.k.norm) + ["rotary"] * bool(self.k.rotary) + ["cache"] * self.k.is_cached
        )

    @property
    def caches(self) -> list[Node]:
        return [argument(each.end) for each in self.sections if each.is_cached]

    @property
    def position(self) -> Node | None:
        return argument(self.k.end, "index") if self.k.is_cached else None

    def description(self) -> str:
        return " + ".join(["fp8_" * self.q.product.is_fp8 + self.kind, *self.steps])

    def ends(self) -> list[Node]:
        return [each.end for each in self.sections]

    def operands(self) -> list[Any]:
        found: list[Any] = [*self.caches, self.position]
        for each in self.sections:
            found += each.product.operands()
            found += [each.norm.steps[0][1]] if each.norm else []
            found += [each.rotary.cos, each.rotary.sin] if each.rotary else []
        return found

    def simpler(self) -> "QkvMatch | None":
        if self.k.is_cached:
            return _match([self.q, self.k.before, self.v.before])
        is_worth_less = len(self.steps) > bool(self.q.product.cut)
        return _match([self.q.before, self.k.before, self.v]) if is_worth_less else None

    @cached_property
    def _place(self) -> Node:
        """The op goes before this call, which is the first to need one of its results."""
        users = [user for end in self.ends() for user in end.users if user not in self.covered]
        return min([*users, self.root.next])

    def why_unsafe(self) -> str | None:
        writes, needed = [each.end for each in self.sections if each.is_cached], self._needed()
        if any(map(is_in_place, self.covered - {*writes})):
            return "a step works in place"
        if writes and any(value_of(each).requires_grad for each in self.ends()):
            return "its cache needs gradients"
        if writes and effects.is_touched_among(self.covered, self.caches):
            return "its cache is used part of the way through"
        if max(needed) >= self._place:
            return "one of its results is used before all of its operands are there"
        return self.why_shared() or effects.why_cannot_wait(self.covered, self.inputs - {*self.caches})

    def _needed(self) -> set[Node]:
        """q's tables serve k too."""
        of_k = {self.k.rotary.cos, self.k.rotary.sin} if self.k.rotary else set()
        return self.inputs - of_k | ({self.q.rotary.cos, self.q.rotary.sin} if self.q.rotary else set())

    def _table(self, editor: Editor, table: Node, order: Order) -> Node:
        """As [batch, token, feature]."""
        table = editor.call(operator.getitem, table, (None,) * (4 - value_of(table).dim()))
        ordered = editor.call("permute", table, [order.index(each) for each in (HEAD, BATCH, TOKEN, FEATURE)])
        return editor.call("squeeze", ordered, 0)

    def _arguments(self, editor: Editor, position: Node | None) -> Arguments:
        products = [each.product for each in self.sections]
        weights, biases = zip(*[each.weight_and_bias(editor) for each in products], strict=True)
        given = Arguments(editor.cast(products[0].x, products[0].dtype), *weights, *biases)
        given = given._replace(position=position)
        if self.q.norm and self.k.norm:
            q_norm, k_norm = [editor.vector(each.steps[0][1]) for each in (self.q.norm, self.k.norm)]
            given = given._replace(q_norm=q_norm, k_norm=k_norm)
        if rotary := self.q.rotary:
            cos, sin = [self._table(editor, each, self.q.rotary_order) for each in (rotary.cos, rotary.sin)]
            given = given._replace(cos=cos, sin=sin)
        if products[0].is_fp8:
            q_scale, k_scale, v_scale = [each.scale(editor) for each in products]
            given = given._replace(q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
        return given._replace(k_cache=self.caches[0], v_cache=self.caches[1]) if self.caches else given

    def build(self, editor: Editor, position: Node | None = None) -> Node:
        op = QKV_LINEAR_INTO_CACHE if self.caches else QKV_LINEAR
        eps, interleaved = (
            self.q.norm.eps if self.q.norm else 0.0,
            bool(self.q.rotary and self.q.rotary.interleaved),
        )
        tensors = self._arguments(editor, position)[: len(op.tensor_names)]
        return editor.op(op, *tensors, self.k.size * bool(self.steps), eps, interleaved, None)

    def apply(self) -> None:
        place, position = self._place, self.position
        # The model may advance `start` next, so the op must read it where the model did.
        if position and max(self._needed()) is position and (start := _first_slot(position)):
            is_moved = min(self.covered) < position and not effects.is_ever_overwritten(
                position.graph, [position]
            )
            place, position = (position, start) if is_moved else (place, position)
        results = self.build(Editor(self.q.end, place), position)
        for index, heads in enumerate(self.sections):
            if heads.is_cached:
                heads.end.replace_all_uses_with(argument(heads.end))
                continue
            editor = Editor(heads.end, place)
            rows = results if self.caches else editor.call(operator.getitem, results, index)
            split = editor.call("unflatten", rows, -1, (heads.product.width // heads.size, heads.size))
            editor.replace(editor.call("permute", split, heads.order), ())
        erase(self.covered)


def _same_views(first: Node, second: Node) -> bool:
    """Whether both were made from one tensor by the same calls."""
    first, second = source_of(first), source_of(second)
    if first is second:
        return True
    is_same_call = (first.target, first.args[1:], first.kwargs) == (
        second.target,
        second.args[1:],
        second.kwargs,
    )
    return is_reshape(first) and is_same_call and _same_views(argument(first), argument(second))


def _have_same_steps(q: Heads, k: Heads) -> bool:
    norms = [
        each.norm and (each.size, each.norm.eps, value_of(each.norm.steps[0][1]).dtype) for each in (q, k)
    ]
    if norms[0] != norms[1] or not (q.rotary and k.rotary):
        return norms[0] == norms[1] and q.rotary is k.rotary
    are_alike = (q.rotary.interleaved, q.rotary_order) == (k.rotary.interleaved, k.rotary_order)
    return are_alike and _same_views(q.rotary.cos, k.rotary.cos) and _same_views(q.rotary.sin, k.rotary.sin)


def _match(sections: Sequence[Any]) -> QkvMatch:
    return QkvMatch(max(each.end for each in sections), *sections)


def _without(heads: Heads, has_step: Callable[[Heads], Any]) -> Heads:
    while heads.before and has_step(heads):
        heads = heads.before
    return heads


def _fitted(found: Sequence[Heads]) -> QkvMatch:
    """Drops the steps that the op lacks: q and k must have the same, and k and v alone go to a cache."""
    q, k, v = sorted(found, key=lambda each: (not (each.norm or each.rotary), each.is_cached))
    q, v = _without(q, lambda each: each.is_cached), _without(v, lambda each: each.norm or each.rotary)
    for has_step in (lambda each: each.rotary, lambda each: each.norm):
        if not _have_same_steps(q, k):
            q, k = _without(q, has_step), _without(k, has_step)
    are_cached = k.is_cached and v.is_cached and argument(k.end, "index") is argument(v.end, "index")
    if not (are_cached and k.size == v.size):
        k, v = [_without(each, lambda heads: heads.is_cached) for each in (k, v)]
    return _match([q, k, v])


def _products_on(x: Node) -> Iterator[Product]:
    for user in x.users:
        with contextlib.suppress(NearMiss):
            if is_identity(user):
                yield from _products_on(user)
            elif (product := product_at(user)) and product.x is x and not product.transposed:
                yield product


def _packed(product: Product) -> QkvMatch | None:
    ranges = [each for each in columns_from(product) if each.cut and each.cut.step is None]
    found = [*filter(None, map(heads_of, sorted(ranges, key=lambda each: each.node)))]
    return match if len(found) == 3 and (match := _fitted(found)).steps else None


def find(node: Node) -> QkvMatch | None:
    """`node` is the first of the three products."""
    if name_of(node) != "linear" or not is_tensor(argument(node)):
        return None
    products = sorted(_products_on(source_of(argument(node))), key=lambda each: each.node)
    if [each.node for each in products] == [node]:
        return _packed(products[0])
    found = [*filter(None, map(heads_of, products))]
    if len(found) != 3 or found[0].product.node is not node:
        return None
    is_one_kind = len({(each.product.dtype, each.product.is_fp8) for each in found}) == 1
    return _fitted(found) if is_one_kind else None
