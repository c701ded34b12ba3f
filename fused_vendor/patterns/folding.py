"""Our norm of the result of our linear layer with a residual. The norm can join that layer's epilogue."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fused_vendor.ops.normed_linear import NORMED_LINEAR
from fused_vendor.patterns.editor import Editor, our_op
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.values import before_reshapes, is_identity, same_size, value_of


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
    def place(self) -> Node:
        return self.linear

    def why_unsafe(self) -> str | None:
        """The op takes the linear layer's place, so the norm runs earlier than it did."""
        vectors = [each for each in self.vectors if each]
        if any(len(each.users) > 1 for each in self.covered - {self.root}):
            return "the norm's input is needed too, and storing both costs as much as the norm"
        if value_of(self.root).requires_grad:
            return "its backward pass would compute the product again"
        if any(isinstance(each, Node) and each > self.linear for each in (*vectors, self.eps)):
            return "its weight or epsilon is computed after the linear layer"
        dtype = value_of(self.linear.all_input_nodes[0]).dtype
        if any(value_of(each).dtype != dtype for each in (self.root, *vectors)):
            return "the norm has another dtype than the linear layer"
        return self.why_cannot_move()

    def build(self, editor: Editor) -> Node:
        options = self.norm == "layer_norm", self.eps
        return editor.op(NORMED_LINEAR, *self.linear.args[:5], *self.vectors, *options)

    def commit(self, editor: Editor, result: Node) -> None:
        at_norm = Editor(self.root)
        for view in sorted(self.covered - {self.root, self.linear}):
            result = result if is_identity(view) else at_norm.repeat(view, result)
        at_norm.replace(result, self.covered)


def find(node: Any) -> FoldingMatch | None:
    if (name := our_op(node)) == "layer_norm":
        x, weight, bias, eps, activation = node.args[:5]
    elif name == "rms_norm":
        (x, weight, eps), bias, activation = node.args[:3], None, None
    else:
        return None
    if activation or our_op(x := before_reshapes(x)) != "linear" or x.args[4] is None or x.args[5]:
        return None
    has_same_rows = same_size(value_of(x).shape[-1], value_of(node).shape[-1])
    return FoldingMatch(node, x, name, (weight, bias), eps) if has_same_rows else None
