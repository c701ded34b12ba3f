"""The residual and the RMSNorm that come straight after one of our products.

With tensor parallelism an all-reduce lies between, so they stay vLLM's, which can join them to that.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.integrations.vllm.calls import whole_norm_at
from fused_vendor.ops.norm import RMS_NORM
from fused_vendor.patterns.editor import Editor, our_op
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.values import same_shape, sole_user, value_of


def take_sum_apart(product: Node) -> None:
    """vLLM adds the residual inside its norm. As a call of its own, the sum can join the product."""
    both: Any = sole_user(product)
    given = whole_norm_at(both, "vllm_ir.fused_add_rms_norm")
    if (
        not given
        or given["x"] is not product
        or any(each.target is not operator.getitem for each in both.users)
    ):
        return
    x, residual = value_of(product), value_of(given["x_residual"])
    if x.dtype != residual.dtype or not same_shape(x.shape, residual.shape):
        return
    editor = Editor(product, both)
    total = editor.call(operator.add, product, given["x_residual"])
    normed = editor.call(torch.ops.vllm_ir.rms_norm.default, total, given["weight"], given["epsilon"], None)
    for part in [*both.users]:
        part.replace_all_uses_with((normed, total)[part.args[1]])
        product.graph.erase_node(part)
    product.graph.erase_node(both)


@dataclass
class NormMatch(Match):
    x: Node
    weight: Node | None
    eps: float

    kind = "rms_norm"

    def operands(self) -> list[Any]:
        return [self.x, self.weight]

    def why_writes_forbid(self) -> None:
        """It is one call for another, in the same place."""

    def build(self, editor: Editor) -> Node:
        return editor.op(RMS_NORM, self.x, self.weight, self.eps)


def _is_stored(node: Node) -> bool:
    is_data = getattr(node.target, "__name__", "") == "_get_data_attr"
    return node.op == "placeholder" or (is_data and _is_stored(node.all_input_nodes[0]))


def find(node: Node) -> NormMatch | None:
    """Ours starts while the product before it ends. Anywhere else, Inductor can fuse more into its own."""
    given = whole_norm_at(node)
    if not (given and our_op(given["x"])):
        return None
    if given["weight"] is not None and not _is_stored(given["weight"]):
        raise NearMiss("its weight is computed, which Inductor does in the same kernel")
    return NormMatch(node, given["x"], given["weight"], given["epsilon"])
