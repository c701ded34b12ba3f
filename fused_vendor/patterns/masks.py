"""Calls of our attention under one boolean mask. They can share one summary of it, and one copy.

Most models hand each layer the same tensor, and some build an equal one in each. The summary is a value of
the graph like any other, so it is made anew in every call.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.backends.triton.mask_summary import USUAL_FORM
from fused_vendor.core.device import facts_of
from fused_vendor.core.problems.masks import SummaryForm
from fused_vendor.ops.attention import ATTENTION
from fused_vendor.ops.shared_mask import MASK_SUMMARY, SUMMARIZED_ATTENTION
from fused_vendor.patterns.editor import Editor, our_op
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.repeats import stands_for
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import as_traced, is_tensor, same_size, value_of
from fused_vendor.policy.backends import preferred


@dataclass
class SharedMaskMatch(Match):
    """`root` is the attention."""

    mask: Node
    form: SummaryForm | None  # None if the kernel for the traced sizes reads no summary
    summary: Node | None  # None for the first call, which makes it

    kind = "shared mask"

    def operands(self) -> list[Any]:
        return [*self.root.args, self.mask, self.summary]

    def why_unsafe(self) -> str | None:
        return "its backward pass keeps a copy of the mask" if value_of(self.root).requires_grad else None

    def build(self, editor: Editor) -> Node:
        (q, k, v, _, _, scale, *_), form = self.root.args, (self.form or USUAL_FORM).name
        summary = self.summary or editor.op(MASK_SUMMARY, self.mask, form)
        return editor.op(SUMMARIZED_ATTENTION, q, k, v, self.mask, None, summary, scale, form)


def _mask_of(node: Any) -> Node | None:
    """Before any `expand` of its first three dimensions."""
    if our_op(node) != ATTENTION.name or node.args[4] is not False or not is_tensor(mask := node.args[3]):
        return None
    if value_of(mask).dtype != torch.bool or any(value_of(each).dim() != 4 for each in node.args[:4]):
        return None
    keys = value_of(node.args[1]).shape[2]

    def fits(each: Node) -> bool:
        return value_of(each).dim() == 4 and same_size(value_of(each).shape[3], keys)

    while name_of(mask) == "expand" and fits(argument(mask)):
        mask = argument(mask)
    return mask if fits(mask) else None


def _form_for(node: Any, mask: Node) -> SummaryForm | None:
    """What the kernel that `auto` takes at the traced sizes would read."""
    tensors = map(as_traced, (*node.args[:3], mask))
    problem = ATTENTION.describe(
        facts_of(value_of(node).device), (*tensors, None), (False, None, None, None, None)
    )
    for backend in preferred(SUMMARIZED_ATTENTION, problem):
        kernels: Any = SUMMARIZED_ATTENTION.implementation(backend)
        if kernels and not kernels.decline(problem):
            return kernels.summary_form(problem, kernels.default_config(problem))
    return None


def find(node: Node) -> SharedMaskMatch | None:
    if (mask := _mask_of(node)) is None:
        return None
    form, nodes = _form_for(node, mask), node.graph.nodes
    for earlier in [each for each in nodes if our_op(each) == MASK_SUMMARY.name and each < node]:
        if earlier.args[1] == (form or USUAL_FORM).name and stands_for(earlier.args[0], mask, earlier, node):
            return SharedMaskMatch(node, earlier.args[0], form, earlier)
    later = ((each, _mask_of(each)) for each in nodes if node < each)
    is_shared = any(own and stands_for(mask, own, node, each) for each, own in later)
    return SharedMaskMatch(node, mask, form, None) if is_shared else None
