"""activation(gate(x)) * up(x), from two weights or from the two halves of one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fused_vendor.ops.gated_linear import GATED_LINEAR
from fused_vendor.patterns.activations import activations_of
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.products import (
    Product,
    call_in_format,
    columns_from,
    columns_of,
    name_for,
    on_one_x,
    product_at,
)
from fused_vendor.patterns.spellings import name_of, other_operand
from fused_vendor.patterns.values import same_shape, value_of


@dataclass
class GatedMatch(Match):
    gate: Product
    up: Product
    activation: str

    kind = "gated_linear"

    def operands(self) -> list[Any]:
        return [*self.gate.operands(), *self.up.operands()]

    def description(self) -> str:
        return f"{name_for(self.kind, (self.gate, self.up))} + {self.activation}"

    def fused_products(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys((self.gate.call, self.up.call)))

    def build(self, editor: Editor) -> Node:
        (gate, gate_bias), (up, up_bias) = self.gate.weight_and_bias(editor), self.up.weight_and_bias(editor)
        arguments = (
            editor.autocast(self.gate.x, self.gate.dtype),
            gate,
            up,
            gate_bias,
            up_bias,
            self.activation,
        )
        return call_in_format(editor, GATED_LINEAR, (self.gate, self.up), *arguments)


def _candidates(gate: Product) -> Iterator[GatedMatch]:
    for activated, activation in activations_of(gate.node).items():
        for user in filter(lambda each: name_of(each) == "mul", activated.users):
            other = other_operand(user, activated)
            up = columns_of(other)
            pair = on_one_x([gate, up]) if up and up.node is not gate.node else None
            if pair and same_shape(*[value_of(each.node).shape for each in pair]):
                yield GatedMatch(user, pair[0], pair[1], activation)


def find(node: Node) -> GatedMatch | None:
    """`node` is the gate's product. The `linear` pattern reports the products that no kernel can take."""
    try:
        product = product_at(node)
        gates = columns_from(product) if product else []
        return next((each for gate in gates for each in _candidates(gate)), None)
    except NearMiss:
        return None
