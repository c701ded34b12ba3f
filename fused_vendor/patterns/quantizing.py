"""One of our ops whose result goes only to our FP8 GEMMs. It can write FP8 itself, once for all of them.

A norm can for any scheme. A GEMM's tile holds only part of a row, so it needs block scales.
"""

import operator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fused_vendor.core.formats.fp8 import FORMAT
from fused_vendor.core.schemes import SPAN, along_k
from fused_vendor.ops.fp8_result import INTO_FP8, QUANTIZE_ROWS
from fused_vendor.ops.gated_linear import GATED_LINEAR
from fused_vendor.ops.linear import LINEAR
from fused_vendor.ops.qkv import QKV_LINEAR, QKV_LINEAR_INTO_CACHE
from fused_vendor.patterns.editor import Editor, erase, our_op
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.values import value_of

# Where each has x's scale. A weight's follows it.
_X_SCALE_AT = {
    op.name: op.tensor_names.index("x_scale")
    for op in (LINEAR.of(FORMAT), GATED_LINEAR.of(FORMAT), QKV_LINEAR, QKV_LINEAR_INTO_CACHE)
}
_DTYPE_AT = -3  # before the back end and the configuration


def scheme_for_users(x: Node) -> str | None:
    """The scheme by which each of x's users would quantise it, if that is all that they do with it."""
    schemes: set[str | None] = set()
    for user in x.users:
        at, arguments = _X_SCALE_AT.get(our_op(user) or ""), user.args
        if at is None or arguments[at] is not None or arguments[at + 1] is None or x in arguments[1:]:
            return None
        schemes.add(along_k(value_of(arguments[at + 1])))  # type: ignore[arg-type]
    return schemes.pop() if len(schemes) == 1 else None


@dataclass
class QuantizingMatch(Match):
    op: str
    scheme: str

    def description(self) -> str:
        return f"{self.op} + quantising"

    def operands(self) -> list[Any]:
        return [*self.root.args]

    def why_unsafe(self) -> str | None:
        return "FP8 data carries no gradient" if value_of(self.root).requires_grad else None

    def build(self, editor: Editor) -> Node:
        if self.op in INTO_FP8:
            return editor.op(INTO_FP8[self.op], *self.root.args[:-2])
        x, weight, *rest = self.root.args
        bias, eps = rest[:2] if self.op == "layer_norm" else (None, rest[0])
        return editor.op(QUANTIZE_ROWS, x, weight, bias, self.scheme, self.op, eps)

    def commit(self, editor: Editor, result: Node) -> None:
        data, scale = [editor.call(operator.getitem, result, index) for index in range(2)]
        for user in [*self.root.users]:
            user.update_arg(0, data)
            user.update_arg(_X_SCALE_AT[our_op(user) or ""], scale)
            user.update_arg(len(user.args) + _DTYPE_AT, value_of(self.root).dtype)
        erase([self.root])


def _can_write_groups(node: Any, name: str) -> bool:
    weight, scale = [value_of(node.args[at]) for at in (1, _X_SCALE_AT[name] + 1)]
    # A plain product must have no scale and no residual.
    is_bare = name == GATED_LINEAR.of(FORMAT).name or node.args[3:5] == (None, None)
    return is_bare and FORMAT.scheme_of(weight, scale) == "block" and weight.shape[0] % SPAN == 0


def find(node: Node) -> QuantizingMatch | None:
    if not ((name := our_op(node)) and (scheme := scheme_for_users(node))):
        return None
    is_norm = name == "rms_norm" or (name == "layer_norm" and node.args[4] is None)
    is_product = name in INTO_FP8 and scheme == "group" and _can_write_groups(node, name)
    return QuantizingMatch(node, name, scheme) if is_norm or is_product else None
