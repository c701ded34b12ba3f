"""residual + scale * linear(cat([a, b], -1)), as one product for each part, so that no part is copied.

Each product takes its columns of the weight where they lie, and adds to the result of the one before.
"""

import operator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fused_vendor.patterns import linear
from fused_vendor.patterns.editor import Editor, our_op
from fused_vendor.patterns.match import NearMiss
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import is_cast, is_last_dim, is_tensor, same_shape, sole_user, value_of


@dataclass
class ConcatenatedMatch(linear.LinearMatch):
    kind = "linear of a concatenation"

    @property
    def parts(self) -> list[Node]:
        return [*argument(self.product.x)]

    def operands(self) -> list[Any]:
        return [*self.parts, *[each for each in super().operands() if each is not self.product.x]]

    def multiply(self, editor: Editor, x: Node, weight: Node, bias: Any, scale: Any, residual: Any) -> Node:
        start = 0
        for part in self.parts:
            columns = slice(start, start := start + value_of(part).shape[-1])
            own = editor.call(operator.getitem, weight, (slice(None), columns))
            residual, bias = super().multiply(editor, part, own, bias, scale, residual), None
        return residual


def find(node: Node) -> ConcatenatedMatch | None:
    """With a residual, the model itself rounds as often as two products do."""
    joined: Any = node.all_input_nodes[0] if name_of(node) == "linear" or our_op(node) else None
    if not (name_of(joined) == "cat" and is_tensor(joined) and sole_user(joined) is node):
        return None
    parts, whole = argument(joined), value_of(joined)
    if not (
        isinstance(parts, (tuple, list))
        and len(parts) == 2
        and is_last_dim(argument(joined, "dim", 0), joined)
    ):
        return None
    for part in parts:
        *leading, width = value_of(part).shape if is_tensor(part) else (None,)
        if not (
            isinstance(width, int)
            and same_shape(leading, whole.shape[:-1])
            and value_of(part).dtype == whole.dtype
        ):
            return None
    try:
        match = linear.find(node)
    except NearMiss:  # the `linear` pattern reports it
        return None
    if not (match and match.residual) or match.activation or match.views or isinstance(match.scale, float):
        return None
    if is_cast(match.root):  # the model sums in float32, and so rounds less often than two products do
        return None
    if match.product.x is not joined or match.product.adapter or match.product.scheme in ("group", "block"):
        return None
    if match.product.format and match.product.format.packing > 1:  # its rows cannot be cut
        return None
    return ConcatenatedMatch(match.root, match.product, None, match.scale, match.residual)
