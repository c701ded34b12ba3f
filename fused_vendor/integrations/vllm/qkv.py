"""The packed product of q, k and v, with the norm of each head and the rotary embedding, as one op."""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fused_vendor.backends.native.qkv import HEAD_SIZES
from fused_vendor.integrations.vllm.calls import ATTENTION, CACHE_WRITE, arguments_of, whole_norm_at
from fused_vendor.integrations.vllm.heads import Formula, Lookup, concrete, lookup_at, steps_after
from fused_vendor.ops.qkv import QKV_LINEAR, Arguments
from fused_vendor.patterns import effects
from fused_vendor.patterns.editor import Editor, erase
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.products import Product, product_at
from fused_vendor.patterns.replay import effect_of
from fused_vendor.patterns.spellings import argument
from fused_vendor.patterns.values import before_reshapes, is_cast, same_size, value_of

_UNFAMILIAR = "its heads go through other steps than an RMSNorm and a rotary embedding of all their features"
# The full tables that were made from a lookup, for each dtype and way of pairing features. All layers
# share them.
Widened = dict[tuple[Node, Node, torch.dtype, bool], list[Node]]


def _widen(call: Any, rows: Any, interleaved: bool) -> list[Any]:
    """Gives each cosine and sine to both features of its pair. `call` runs a function, or records it."""
    halves = call(torch.unflatten, rows, -1, (2, -1))
    both = call(torch.flatten, call(torch.stack, [halves, halves], -1 if interleaved else -2), -2)
    return [call(torch.select, both, -2, index) for index in (0, 1)]


@dataclass
class QkvMatch(Match):
    product: Product
    results: list[Node]  # q, k and v, each as [tokens, heads, head size]
    formula: Formula
    widened: Widened = field(repr=False)
    norms: tuple[Node, ...] = ()  # of q and of k
    tables: tuple[Node, ...] = ()  # the cosines and sines, unless they are looked up
    interleaved: bool = False

    kind = "qkv"

    @property
    def size(self) -> int:
        return value_of(self.root).shape[-1]

    @property
    def lookup(self) -> Lookup | None:
        return next(iter(self.formula.lookups), None)

    @property
    def cuts(self) -> list[slice]:
        edges = itertools.accumulate(
            [value_of(each).shape[1] * self.size for each in self.results], initial=0
        )
        return [slice(*pair) for pair in itertools.pairwise(edges)]

    @property
    def options(self) -> tuple[Any, ...]:
        return (
            self.size,
            whole_norm_at(self.norms[0])["epsilon"] if self.norms else 0.0,
            self.interleaved,
            None,
        )

    def description(self) -> str:
        steps = ["rms_norm"] * bool(self.norms) + ["rotary"] * bool(self.tables or self.lookup)
        return " + ".join([self.product.named(self.kind), *steps])

    def ends(self) -> list[Node]:
        return [*self.results]

    def operands(self) -> list[Any]:
        looked_up = [self.lookup.table, self.lookup.positions] if self.lookup else []
        weights = [whole_norm_at(each)["weight"] for each in self.norms]
        return [*self.product.operands(), *self.tables, *looked_up, *weights]

    @cached_property
    def place(self) -> Node:  # type: ignore[override]
        return min(user for each in self.results for user in each.users)

    def why_writes_forbid(self) -> str | None:
        users = {user for each in self.results for user in each.users}
        if not all(arguments_of(each, ATTENTION) or arguments_of(each, CACHE_WRITE) for each in users):
            return "q, k or v has other users than attention"  # which may count on their strides
        return effects.CHANGED if effects.do_others_write(self.covered, self.place) else None

    def may_stay(self, node: Node) -> bool:
        """What is made from the tables alone may serve other layers too."""
        return node not in self._steps

    @cached_property
    def _steps(self) -> set[Node]:
        return steps_after(self.product.node)

    def agrees(self) -> bool:
        """Whether the graph's calls and our op give the same on random values."""
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

        *rows, width = concrete(value_of(self.product.node).shape)
        x, weight = draw(*rows, 8), draw(width, 8)
        given: dict[Any, Tensor] = {self.product.node: x @ weight.T}
        given |= {each: draw(*concrete(value_of(each).shape)) for each in self.tables}
        given |= {each: draw(self.size) for each in self.norms}
        ours = Arguments(x, *[weight[cut] for cut in self.cuts])
        if self.norms:
            ours = ours._replace(q_norm=given[self.norms[0]], k_norm=given[self.norms[1]])
        tables = [given[each] for each in self.tables]
        if self.lookup:
            given[self.lookup] = draw(x.shape[:-1].numel(), self.size)
            tables = _widen(lambda function, *args: function(*args), given[self.lookup], self.interleaved)
        if tables:
            ours = ours._replace(cos=tables[0], sin=tables[1])
        expected = QKV_LINEAR.reference(*ours[: len(QKV_LINEAR.tensor_names)], *self.options)
        pairs = zip(self.formula.run(self.results, given), expected, strict=True)
        return all(torch.allclose(one, other.view_as(one), 1e-4, 1e-4) for one, other in pairs)

    def _key_of(self, lookup: Lookup) -> tuple[Node, Node, torch.dtype, bool]:
        """Each layer casts a float32 table for itself, as gpt-oss's do."""
        table = argument(lookup.table) if is_cast(lookup.table) else lookup.table
        return table, before_reshapes(lookup.positions), value_of(lookup.table).dtype, self.interleaved

    def _looked_up(self, editor: Editor, lookup: Lookup) -> list[Node]:
        key = self._key_of(lookup)
        are_fixed = all(each.op == "placeholder" and _is_only_read(each) for each in key[:2])
        if key not in self.widened or not are_fixed:
            flat = editor.call("flatten", lookup.positions)
            if not same_size(value_of(flat).shape[0], value_of(self.root).shape[0]):  # vLLM ignores any more
                tokens = editor.call(torch.ops.aten.sym_size.int, self.product.x, -2)
                flat = editor.call("narrow", flat, 0, 0, tokens)
            return _widen(editor.call, editor.call("index_select", lookup.table, 0, flat), self.interleaved)
        return self.widened[key]

    def _with_dims_of_x(self, editor: Editor, table: Node) -> Node:
        """ERNIE's keeps an axis of 1 for the heads. `agrees` has shown that it only broadcasts."""
        for _ in range(value_of(table).dim() - value_of(self.product.x).dim()):
            table = editor.call("squeeze", table, 0)
        return table

    def build(self, editor: Editor) -> Node:
        sections = [replace(self.product, cut=cut) for cut in self.cuts]
        weights, biases = zip(*[each.weight_and_bias(editor) for each in sections], strict=True)
        given = Arguments(self.product.x, *weights, *biases)
        if self.norms:
            q_norm, k_norm = [whole_norm_at(each)["weight"] for each in self.norms]
            given = given._replace(q_norm=q_norm, k_norm=k_norm)
        if tables := self._looked_up(editor, self.lookup) if self.lookup else self.tables:
            cos, sin = [self._with_dims_of_x(editor, each) for each in tables]
            given = given._replace(cos=cos, sin=sin)
        if self.product.format:
            given = given.with_parts(self.product.format, [each.scale_and_zeros(editor) for each in sections])
        op = QKV_LINEAR.of(self.product.format)
        return editor.op(op, *op.tensors(given), *self.options)

    def commit(self, editor: Editor, result: Node) -> None:
        if self.lookup:
            given = QKV_LINEAR.of(self.product.format).named(result.args)
            self.widened[self._key_of(self.lookup)] = [given.cos, given.sin]
        for index, end in enumerate(self.results):
            rows = editor.call(operator.getitem, result, index)
            end.replace_all_uses_with(editor.call("view", rows, -1, *value_of(end).shape[1:]))
        erase(self.covered)


def _is_only_read(node: Node) -> bool:
    """Through its views too. vLLM's rotary operator is unknown to the patterns, but only reads these."""
    return all(
        node not in effects.writes_of(user) and (not effect_of(user).aliases or _is_only_read(user))
        for user in node.users
        if not lookup_at(user)
    )


def _readings(match: QkvMatch) -> Iterator[QkvMatch]:
    """Each way to assign the norms and tables to the op's arguments."""
    formula = match.formula
    if len(formula.norms) not in (0, 2) or len(formula.tables) + 2 * len(formula.lookups) not in (0, 2):
        return
    if any(value_of(each.table).shape[1:] != (match.size,) for each in formula.lookups):
        return
    norms = [whole_norm_at(each) for each in formula.norms]
    if any(each["weight"] is None or each["epsilon"] != norms[0]["epsilon"] for each in norms):
        return
    if any(value_of(each["weight"]).shape != (match.size,) for each in norms):  # OLMo's span all the heads
        return
    orders = itertools.permutations(formula.norms), itertools.permutations(sorted(formula.tables))
    for own, tables, interleaved in itertools.product(*orders, (False, True)):
        yield replace(match, norms=own, tables=tables, interleaved=interleaved)


def find(node: Node, widened: Widened) -> QkvMatch | None:
    """`node` is the product."""
    product, steps = product_at(node), steps_after(node)
    calls = [arguments_of(user, ATTENTION) for each in sorted(steps) for user in each.users]
    if not (product and (call := next(filter(None, calls), None))):
        return None
    results = [call["query"], call["key"], call["value"]]
    if not steps.issuperset(results) or len({*results}) != 3:
        raise NearMiss(_UNFAMILIAR)
    match = QkvMatch(max(results), product, results, Formula(node, steps, results), widened)
    if not (match.formula.norms or match.formula.tables or match.formula.lookups):
        return None
    if match.size not in HEAD_SIZES or any(value_of(each).shape[-1] != match.size for each in results):
        raise NearMiss(f"our kernel works on heads of {' or '.join(map(str, HEAD_SIZES))} features")
    if product.format and product.format.quantizes_x and product.scheme not in ("tensor", "row"):
        raise NearMiss("our kernel for it takes a weight's scales only per tensor or per row")
    if same_size(match.cuts[-1].stop, product.width):
        for reading in _readings(match):
            if reading.agrees():
                return reading
    raise NearMiss(_UNFAMILIAR)
