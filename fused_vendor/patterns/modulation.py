"""A norm with a diffusion block's scale and shift, where those differ from one batch to the next."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.ops.modulated_norm import MODULATED_NORM
from fused_vendor.patterns import norm
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.spellings import name_of, other_operand
from fused_vendor.patterns.values import (
    exact_source_of,
    is_cast,
    is_identity,
    is_tensor,
    is_vector,
    same_shape,
    same_size,
    sole_user,
    value_of,
)


@dataclass
class ModulationMatch(Match):
    x: Node
    centred: bool
    eps: float
    steps: tuple[norm.Step, ...]

    def description(self) -> str:
        return f"{'layer_norm' if self.centred else 'rms_norm'} + scale and shift"

    def operands(self) -> list[Any]:
        return [self.x, *[operand for _, operand in self.steps]]

    def build(self, editor: Editor) -> Node:
        steps = [
            (name, each if value_of(each).dim() == 3 else editor.call("reshape", each, 1, 1, -1))
            for name, each in self.steps
        ]
        return editor.op(MODULATED_NORM, self.x, *norm.weight_and_bias(editor, steps), self.centred, self.eps)


def _operand_for(node: Any, x: Node) -> Node | None:
    """A vector, or one for each batch."""
    if not is_tensor(node):
        return None
    value, rows = value_of(node := exact_source_of(node)), value_of(x)
    batch, _, width = rows.shape
    fits = same_shape(value.shape, (batch, 1, width)) or (value.dim() <= 3 and is_vector(value.shape, width))
    return (
        node if fits and value.dtype in (rows.dtype, torch.float32) and value.device == rows.device else None
    )


def _with_next_step(match: ModulationMatch) -> ModulationMatch | None:
    user = sole_user(match.root)
    if not (user and is_tensor(user) and value_of(user).dtype in (value_of(match.x).dtype, torch.float32)):
        return None
    if is_cast(user) or is_identity(user):
        return replace(match, root=user)
    name = name_of(user) or ""
    operand = _operand_for(other_operand(user, match.root), match.x) if name in ("mul", "add") else None
    is_step = operand and operand is not exact_source_of(match.root)
    return replace(match, root=user, steps=(*match.steps, (name, operand))) if operand and is_step else None


def find(node: Node) -> ModulationMatch | None:
    """With as many steps as are safe. The `norm` pattern reports the norms that no kernel can take."""
    try:
        plain = norm.call_or_formula(node)  # Wan's stays in float32 until after its shift
    except NearMiss:
        return None
    if not (plain and value_of(plain.x).dim() == 3):
        return None
    _, length, width = value_of(plain.x).shape
    if same_size(length, 1):  # in a decode step, a residual would pass for a shift
        return None
    match, found = ModulationMatch(plain.root, plain.x, plain.centred, plain.eps, plain.steps), None
    while longer := _with_next_step(match):
        match = longer
        is_by_batch = not all(is_vector(value_of(each).shape, width) for _, each in match.steps)
        if is_by_batch and match.dtype == value_of(match.x).dtype and not match.why_unsafe():
            found = match
    return found
