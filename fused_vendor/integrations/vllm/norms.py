"""The residual and the RMSNorm that come straight after one of our products or mixtures.

With tensor parallelism an all-reduce lies between, so they stay vLLM's, which can join them to that.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.integrations.vllm.calls import is_ours, whole_norm_at
from fused_vendor.ops.norm import RMS_NORM
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.values import same_shape, sole_user, value_of

_ADD_AND_NORM = "vllm_ir.fused_add_rms_norm"


def sum_after(node: Node) -> Node | None:
    """vLLM's call that adds a residual to this value and normalises the sum, if nothing else reads it."""
    both: Any = sole_user(node)
    given = whole_norm_at(both, _ADD_AND_NORM)
    if not given or given["x"] is not node or any(each.target is not operator.getitem for each in both.users):
        return None
    x, residual = value_of(node), value_of(given["x_residual"])
    return both if x.dtype == residual.dtype and same_shape(x.shape, residual.shape) else None


def residual_of(both: Node) -> Node:
    return whole_norm_at(both, _ADD_AND_NORM)["x_residual"]


def norm_of_sum(both: Node, total: Node) -> None:
    """Puts a plain norm of `total` in the place of the call that would have made that sum."""
    given = whole_norm_at(both, _ADD_AND_NORM)
    arguments = total, given["weight"], given["epsilon"], None
    normed = Editor(total, both).call(torch.ops.vllm_ir.rms_norm.default, *arguments)
    for part in [*both.users]:
        index: Any = part.args[1]
        part.replace_all_uses_with((normed, total)[index])
        both.graph.erase_node(part)
    both.graph.erase_node(both)


def take_sum_apart(product: Node) -> None:
    """vLLM adds the residual inside its norm. As a call of its own, the sum can join the product."""
    if both := sum_after(product):
        norm_of_sum(both, Editor(product, both).call(operator.add, product, residual_of(both)))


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
    if not (given and is_ours(given["x"])):
        return None
    if given["weight"] is not None and not _is_stored(given["weight"]):
        raise NearMiss("its weight is computed, which Inductor does in the same kernel")
    return NormMatch(node, given["x"], given["weight"], given["epsilon"])
