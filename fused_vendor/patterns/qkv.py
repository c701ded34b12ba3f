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
from fused_vendor.patterns.editor import Editor, erase, our_op
from fused_vendor.patterns.heads import BATCH, FEATURE, TOKEN, Heads, heads_of, unbound_heads_of
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.products import (
    Product,
    call_with_adapters,
    columns_from,
    name_for,
    on_one_x,
    product_at,
)
from fused_vendor.patterns.spellings import argument, both_orders, name_of
from fused_vendor.patterns.values import (
    common_source,
    is_identity,
    is_reshape,
    is_tensor,
    lineage,
    same_shape,
    source_of,
    value_of,
)


def _first_slot(position: Node) -> Node | None:
    """`start`, if the positions are arange(length) + start. Inductor would spend a launch on that sum."""
    for counted, start in (
        both_orders(position) if name_of(position) == "add" and not effects.is_in_place(position) else ()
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
    def products(self) -> list[Product]:
        return [each.product for each in self.sections]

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
        return " + ".join([name_for(self.kind, self.products), *self.steps])

    def ends(self) -> list[Node]:
        return [each.end for each in self.sections]

    @cached_property
    def tables(self) -> list[Any]:
        """The cosines and sines from which both q's and k's are made."""
        return _common_tables(self.q, self.k)

    def operands(self) -> list[Any]:
        found: list[Any] = [*self.caches, self.position, *self.tables]
        for each in self.sections:
            found += each.product.operands()
            found += [each.norm.steps[0][1]] if each.norm else []
        return found

    def fused_products(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(each.product.call for each in self.sections)) if self.steps else ()

    def simpler(self) -> "QkvMatch | None":
        if self.k.is_cached:
            return _match([self.q, self.k.before, self.v.before])
        is_worth_less = len(self.steps) > bool(self.q.product.cut)
        return _match([self.q.before, self.k.before, self.v]) if is_worth_less else None

    @cached_property
    def _start(self) -> Node | None:
        """The first slot, if the op can take that for the positions."""
        position = self.position
        if position is None or max(self.inputs) is not position or not min(self.covered) < position:
            return None
        return None if effects.is_ever_overwritten([position]) else _first_slot(position)

    @cached_property
    def place(self) -> Node:  # type: ignore[override]
        """The first call to need one of its results. The model may advance `_start` once it has read it."""
        users = [user for end in self.ends() for user in end.users if user not in self.covered]
        first = min([*users, self.root.next])
        return min(first, self.position) if self.position and self._start else first

    def why_writes_forbid(self) -> str | None:
        writes = [each.end for each in self.sections if each.is_cached]
        if any(map(effects.writes_of, self.covered - {*writes})):
            return "a step works in place"
        if writes and any(value_of(each).requires_grad for each in self.ends()):
            return "its cache needs gradients"
        if len({value_of(each).requires_grad for each in self.ends()}) > 1:
            return "only some of its results need gradients"
        if writes != sorted(writes):
            return "v is cached before k, and their caches may overlap"
        is_late = any(
            each >= self.place for each in self.inputs if not (self._start and each is self.position)
        )
        if is_late or (self._start and self.place is not self.position):
            return "one of its results is used before all of its operands are there"
        return self.why_cannot_move(kept=writes)

    def may_stay(self, node: Node) -> bool:
        return not self.inputs.isdisjoint(lineage(node, is_reshape)) or super().may_stay(node)

    def _table(self, editor: Editor, source: Node, table: Node) -> Node:
        """As [batch, token, feature]. `table` is the form of `source` that q is multiplied by."""
        order, shape = self.q.rotary_order, [1] * (4 - value_of(table).dim()) + [*value_of(table).shape]
        wanted = [shape[order.index(each)] for each in (BATCH, TOKEN, FEATURE)]
        is_in_order = order.index(BATCH) < order.index(TOKEN)
        forms = lineage(source, is_reshape) if is_in_order and not value_of(self.root).requires_grad else []
        for at, form in enumerate(forms):
            fits = same_shape(value_of(form).shape, wanted)
            if fits and not (at and effects.is_changed_before(forms[: at + 1], self.place)):
                return form
        sizes = {
            dim: size if isinstance(size, int) else editor.call("size", self.q.product.x, dim)
            for dim, size in zip((BATCH, TOKEN), wanted, strict=False)
        }
        result = editor.call("reshape", source, *[sizes[each] for each in order if each in sizes], shape[-1])
        return result if is_in_order else editor.call("transpose", result, 0, 1)

    def _arguments(self, editor: Editor) -> Arguments:
        products = self.products
        weights, biases = zip(*[each.weight_and_bias(editor) for each in products], strict=True)
        given = Arguments(editor.autocast(products[0].x, products[0].dtype), *weights, *biases)
        given = given._replace(position=self._start or self.position)
        if self.q.norm and self.k.norm:
            q_norm, k_norm = [editor.vector(each.steps[0][1]) for each in (self.q.norm, self.k.norm)]
            given = given._replace(q_norm=q_norm, k_norm=k_norm)
        if rotary := self.q.rotary:
            cos, sin = [
                self._table(editor, *each) for each in zip(self.tables, (rotary.cos, rotary.sin), strict=True)
            ]
            cos, sin = rotary.for_each_feature(editor, cos, sin)
            given = given._replace(cos=cos, sin=sin)
        if format := products[0].format:
            given = given.with_parts(format, [each.scale_and_zeros(editor) for each in products])
        return given._replace(k_cache=self.caches[0], v_cache=self.caches[1]) if self.caches else given

    def build(self, editor: Editor) -> Node:
        op = (QKV_LINEAR_INTO_CACHE if self.caches else QKV_LINEAR).of(self.q.product.format)
        eps, interleaved = (
            self.q.norm.eps if self.q.norm else 0.0,
            bool(self.q.rotary and self.q.rotary.interleaved),
        )
        tensors = op.tensors(self._arguments(editor))
        options = self.k.size * bool(self.steps), eps, interleaved, None
        return call_with_adapters(editor, op, self.products, *tensors, *options)

    def commit(self, editor: Editor, result: Node) -> None:
        for index, heads in enumerate(self.sections):
            if heads.is_cached:
                heads.end.replace_all_uses_with(argument(heads.end))
                continue
            editor = Editor(heads.end, self.place)
            rows = result if self.caches else editor.call(operator.getitem, result, index)
            split = editor.call(torch.unflatten, rows, -1, (heads.product.width // heads.size, heads.size))
            editor.replace(editor.permute(split, heads.order), ())
        erase(self.covered)


def _common_tables(q: Heads, k: Heads) -> list[Node | None]:
    pairs = [(q.rotary.cos, k.rotary.cos), (q.rotary.sin, k.rotary.sin)] if q.rotary and k.rotary else []
    return [
        common_source(pair, is_reshape) if same_shape(*[value_of(each).shape for each in pair]) else None
        for pair in pairs
    ]


def _have_same_steps(q: Heads, k: Heads) -> bool:
    norms = [
        each.norm and (each.size, each.norm.eps, value_of(each.norm.steps[0][1]).dtype) for each in (q, k)
    ]
    if norms[0] != norms[1] or not (q.rotary and k.rotary):
        return norms[0] == norms[1] and q.rotary is k.rotary
    are_alike = (
        len({(each.interleaved, each.is_by_pair) for each in (q.rotary, k.rotary)}) == 1
        and q.rotary_order == k.rotary_order
    )
    return are_alike and all(_common_tables(q, k))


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
                yield from [product] * bool(QKV_LINEAR.of(product.format).implementations)


def _packed(product: Product) -> QkvMatch | None:
    ranges = [each for each in columns_from(product) if each.cut and each.cut.step is None]
    found = [*filter(None, map(heads_of, sorted(ranges, key=lambda each: each.node)))]
    found = found or unbound_heads_of(product)
    columns = [column for each in found for column in each.product.columns]
    is_apart = len(columns) == len({*columns})  # or else two results would share their memory
    return match if len(found) == 3 and is_apart and (match := _fitted(found)).steps else None


def find(node: Node) -> QkvMatch | None:
    """`node` is the first of the three products."""
    x = argument(node) if name_of(node) == "linear" else our_op(node) and node.args[0]
    if not is_tensor(x):
        return None
    products = sorted(_products_on(source_of(x)), key=lambda each: each.node)
    # No kernel takes finer scales where x is quantised too.
    if any(
        each.scheme in ("group", "block") and each.format and each.format.quantizes_x for each in products
    ):
        return None
    own = next((each for each in products if each.node is node), None)
    if own and (own.adapter or len(products) == 1) and (packed := _packed(own)):  # an adapter reads x too
        return packed
    products = [each for each in products if heads_of(each)]
    if len(products) != 3 or products[0].node is not node or not (joined := on_one_x(products)):
        return None
    return _fitted([*filter(None, map(heads_of, joined))])
