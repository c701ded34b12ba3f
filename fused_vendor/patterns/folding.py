"""Our norm of the result of our linear layer with a residual. The norm can join that layer's epilogue."""

import operator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fused_vendor.ops.normed_linear import NORMED_LINEAR, NORMED_LINEAR_AND_SUM
from fused_vendor.patterns import effects
from fused_vendor.patterns.editor import Editor, erase, our_op
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.spellings import argument
from fused_vendor.patterns.values import VALUE, is_reshape, same_size, value_of


@dataclass
class FoldingMatch(Match):
    """`root` is the norm."""

    linear: Node
    norm: str
    vectors: tuple[Any, Any]  # its weight and bias
    eps: Any  # a number, or a node if the model calls our norm with one that changes

    def description(self) -> str:
        return f"linear + {self.norm}"

    def operands(self) -> list[Any]:
        return [*self.linear.args, *self.vectors, self.eps]

    @property
    def keeps_sum(self) -> bool:
        return any(len(each.users) > 1 for each in self.covered - {self.root})

    def why_unsafe(self) -> str | None:
        """The op takes the linear layer's place, so the norm runs earlier than it did."""
        vectors = [each for each in self.vectors if each]
        if value_of(self.root).requires_grad:
            return "its backward pass would compute the product again"
        if any(isinstance(each, Node) and each > self.linear for each in (*vectors, self.eps)):
            return "its weight or epsilon is computed after the linear layer"
        dtype = value_of(self.linear.all_input_nodes[0]).dtype
        if any(value_of(each).dtype != dtype for each in (self.root, *vectors)):
            return "the norm has another dtype than the linear layer"
        return effects.why_cannot_wait(self.covered, vectors)

    def build(self, editor: Editor) -> Node:
        op = NORMED_LINEAR_AND_SUM if self.keeps_sum else NORMED_LINEAR
        return editor.op(op, *self.linear.args[:5], *self.vectors, self.norm == "layer_norm", self.eps)

    def apply(self) -> None:
        keeps_sum, covered, editor = self.keeps_sum, self.covered, Editor(self.root, self.linear)
        normed = results = self.build(editor)
        if keeps_sum:
            normed, total = [editor.call(operator.getitem, results, index) for index in range(2)]
            total.meta[VALUE] = value_of(self.linear)
            self.linear.replace_all_uses_with(total)
        at_norm = Editor(self.root)
        for view in sorted(covered - {self.root, self.linear}):
            normed = at_norm.repeat(view, normed)
        at_norm.replace(normed, ())
        erase(covered)


def find(node: Any) -> FoldingMatch | None:
    if (name := our_op(node)) == "layer_norm":
        x, weight, bias, eps, activation = node.args[:5]
    elif name == "rms_norm":
        (x, weight, eps), bias, activation = node.args[:3], None, None
    else:
        return None
    while is_reshape(x):
        x = argument(x)
    if activation or our_op(x) != "linear" or x.args[4] is None or x.args[5]:
        return None
    has_same_rows = same_size(value_of(x).shape[-1], value_of(node).shape[-1])
    return FoldingMatch(node, x, name, (weight, bias), eps) if has_same_rows else None
