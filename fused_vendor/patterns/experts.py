"""The expert layer of a mixture of experts, as grouped products on sorted rows or one product for each row.

It is read backwards, from the sum over each token's choices. `routing` has the terms.
"""

import operator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.core.checks import DTYPES
from fused_vendor.ops.moe import MOE
from fused_vendor.patterns import effects, routing
from fused_vendor.patterns.activations import activations_of
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.routing import Sorting, rows_taken
from fused_vendor.patterns.spellings import argument, both_orders, name_of
from fused_vendor.patterns.values import (
    before_reshapes,
    is_cast,
    is_last_dim,
    is_tensor,
    number_of,
    order_of,
    same_shape,
    sole_user,
    source_of,
    tensors_of,
    value_of,
)

UNFAMILIAR = "its experts are not plain gated MLPs, or are routed in an unfamiliar way"


@dataclass
class ExpertsMatch(Match):
    x: Node
    gate_up: Node
    down: Node
    ids: Node
    weights: Node
    activation: str
    choices: int
    are_transposed: tuple[bool, ...]  # whether each of the matrices is [E, K, N]
    helpers: list[Node]  # the writes that fill a table

    kind = "moe"

    def operands(self) -> list[Any]:
        return [self.x, self.gate_up, self.down, self.ids, self.weights]

    @cached_property
    def covered(self) -> set[Node]:
        return self._leading_to([self.root, *self.helpers])

    def may_stay(self, node: Node) -> bool:
        """What the graph works out from the ids alone is small."""
        is_table = all(each.dim() == 1 or not each.is_floating_point() for each in tensors_of(node))
        is_changed = any(effects.is_overwritten(each, [node]) for each in self.covered)
        return (is_table and not is_changed) or super().may_stay(node)

    def why_writes_forbid(self) -> str | None:
        return self.why_cannot_move(understood=self.helpers)

    def fused_products(self) -> tuple[Node, ...]:
        return self.gate_up, self.down

    def description(self) -> str:
        return f"{self.kind} + {self.activation}"

    def build(self, editor: Editor) -> Node:
        matrices = [
            editor.call("transpose", each, 1, 2) if is_transposed else each
            for each, is_transposed in zip((self.gate_up, self.down), self.are_transposed, strict=True)
        ]
        shape = value_of(self.x).shape[0], self.choices
        ids, weights = [
            each
            if same_shape(value_of(each).shape, shape)
            else editor.call("reshape", each, -1, self.choices)
            for each in (self.ids, self.weights)
        ]
        if not routing.is_in_range(self.ids, value_of(self.down).shape[0]):
            # An index may count from the end, and one that is too large is an error.
            numbers = editor.call(torch.arange, editor.sizes(self.down)[0], device=value_of(ids).device)
            ids = editor.call(operator.getitem, numbers, ids)
        return editor.op(MOE, self.x, *matrices, ids, weights, None, self.activation)


def _as_stored(matrices: Node, is_transposed: bool) -> tuple[Node, bool]:
    """Looks through the transpose that a grouped product needs."""
    is_swap = order_of(matrices) == [0, 2, 1]
    return (argument(matrices), not is_transposed) if is_swap else (matrices, is_transposed)


def _require(condition: Any) -> None:
    if not condition:
        raise NearMiss(UNFAMILIAR)


@dataclass
class _Reader:
    """Each method goes one step back, and notes what that step used."""

    pairs: Any
    sorting: Sorting | None = None
    weights: Node | None = None
    matrices: list[Node] = field(default_factory=list)
    ids: set[Node] = field(default_factory=set)
    masks: list[Any] = field(default_factory=list)
    helpers: list[Node] = field(default_factory=list)

    def before_masks(self, node: Any) -> Any:
        while name_of(node := before_reshapes(node)) == "masked_fill":
            _require(number_of(argument(node, "value")) == 0 and value_of(node).dim() == 2)
            self.masks.append(argument(node, "mask"))
            node = argument(node)
        return node

    def _before_weights(self, node: Node, width: Any) -> Node | None:
        shape = value_of(node).shape
        for rows, weights in both_orders(node) if all(map(is_tensor, node.args)) else ():
            if same_shape(value_of(rows).shape, (*shape[:-1], width)) and same_shape(
                value_of(weights).shape, (*shape[:-1], 1)
            ):
                self.weights = before_reshapes(weights)
                if self.sorting:
                    if not (taken := rows_taken(self.weights)) or taken[1] is not self.sorting.order:
                        return None
                    self.weights = taken[0]
                return rows
        return None

    def before_combining(self, node: Any, width: Any) -> Any:
        """The router's weights may be applied before the rows are put back in order, or after."""
        while is_tensor(node := before_reshapes(node)):
            if name_of(node) == "mul" and not self.weights and (rows := self._before_weights(node, width)):
                node = rows
            elif not self.sorting and (unsorted := routing.unsorted_from(node)):
                node, self.sorting, self.helpers = unsorted
            else:
                break
        return self.before_masks(node) if self.sorting else node

    def product_at(self, node: Any) -> tuple[Node, Node] | None:
        """Its rows and its matrices."""
        if not is_tensor(node):
            return None
        if name_of(node) == "grouped_mm" and self.sorting:
            return argument(node), argument(node, "mat2")
        is_bmm = name_of(node) == "matmul" and not self.sorting and value_of(node).dim() == 3
        taken = rows_taken(argument(node)) if is_bmm else None
        return (argument(node, "other"), taken[0]) if taken else None

    def before_product(self, node: Any) -> Any:
        if not (product := self.product_at(node)):
            raise NearMiss(UNFAMILIAR)
        rows, matrices = product
        _require(is_tensor(rows) and is_tensor(matrices) and value_of(matrices).dim() == 3)
        _require(value_of(rows).dtype == value_of(matrices).dtype == value_of(node).dtype in DTYPES)
        experts, *sizes = value_of(matrices).shape
        if self.sorting:
            offsets = argument(node, "offs")
            _require(argument(node, "bias") is None and self.sorting.ends_groups_at(offsets, experts))
            _require(same_shape(value_of(rows).shape, (self.pairs, sizes[0])))
            self.ids.add(self.sorting.ids)
        else:
            _require(same_shape(value_of(rows).shape, (self.pairs, sizes[1], 1)))
            self.ids.add(argument(argument(node), "other"))
        self.matrices.append(matrices)
        return self.before_masks(rows)

    def before_gating(self, node: Any) -> tuple[Any, str]:
        for activated, up in both_orders(node) if name_of(node) == "mul" else ():
            if not ((halves := routing.part_of(up, "chunk", 1)) and is_tensor(up)):
                continue
            whole = argument(halves)
            _require(argument(halves, "chunks") == 2 and is_last_dim(argument(halves, "dim"), whole))
            _require(same_shape(value_of(whole).shape, (self.pairs, 2 * value_of(up).shape[-1])))
            for gate in [each for each in halves.users if each.args[1:] == (0,)]:
                if activation := activations_of(gate).get(source_of(activated)):
                    return self.before_masks(whole), activation
        raise NearMiss(UNFAMILIAR)

    def tokens_of(self, rows: Any, choices: int) -> Any:
        if not self.sorting:
            is_repeat = name_of(rows) == "repeat_interleave" and argument(rows, "dim") == 0
            return argument(rows) if is_repeat and argument(rows, "repeats") == choices else None
        if not ((taken := rows_taken(rows)) and self.sorting.gives_tokens(taken[1], choices)):
            return None
        return taken[0]


def find(node: Node) -> ExpertsMatch | None:
    """`node` is the sum over each token's choices."""
    if not (name_of(node) == "sum" and argument(node, "dim") == 1 and is_tensor(rows := argument(node))):
        return None
    if value_of(rows).dim() != 3 or not isinstance(choices := value_of(rows).shape[1], int):
        return None
    tokens, _, width = value_of(rows).shape
    reader = _Reader(tokens * choices)
    if not reader.product_at(last := reader.before_combining(rows, width)) or not (weights := reader.weights):
        return None
    first, activation = reader.before_gating(reader.before_product(last))
    x = reader.tokens_of(reader.before_product(first), choices)
    (down, gate_up), sorting = reader.matrices, reader.sorting
    _require(is_tensor(x) and same_shape(value_of(x).shape, (tokens, width)) and len(reader.ids) == 1)
    _require(value_of(weights).dtype in DTYPES and same_shape([value_of(weights).numel()], [reader.pairs]))
    experts = value_of(down).shape[0]
    _require(same_shape(value_of(gate_up).shape[:1], [experts]))
    _require(all(sorting and sorting.has_no_expert_at(each, experts) for each in reader.masks))
    ids = before_reshapes(reader.ids.pop())
    if sorting and not routing.is_in_range(ids, experts):  # a negative one would shift all the groups
        raise NearMiss("its sorted ids are not known to name experts")
    root = user if (user := sole_user(node)) and is_cast(user) else node
    if value_of(root).dtype != value_of(x).dtype:
        raise NearMiss("its result is wider than its input")
    matrices, are_transposed = zip(
        *[_as_stored(each, bool(sorting)) for each in (gate_up, down)], strict=True
    )
    operands = x, matrices[0], matrices[1], ids, before_reshapes(weights)
    return ExpertsMatch(root, *operands, activation, choices, are_transposed, reader.helpers)
