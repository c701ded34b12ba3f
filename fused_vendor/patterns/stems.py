"""A convolution along one dimension with its activation, as in the stem of Whisper and other audio models."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.core.checks import DTYPES
from fused_vendor.core.layouts import channels_last_order, in_order
from fused_vendor.ops.convolution import STEM
from fused_vendor.patterns.activations import activations_of
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import is_tensor, value_of


@dataclass
class StemMatch(Match):
    """`root` is the activation."""

    conv: Node
    window: tuple[list[int], ...]  # the stride, the padding and the dilation
    activation: str

    def description(self) -> str:
        return f"conv1d + {self.activation}"

    def operands(self) -> list[Any]:
        return [argument(self.conv, key) for key in ("input", "weight", "bias")]

    @property
    def options(self) -> tuple[Any, ...]:
        return *self.window, 1, self.activation

    def build(self, editor: Editor) -> Node:
        x, weight, bias = (editor.autocast(each, self.dtype) for each in self.operands())
        # The kernel needs channels innermost, and so do the layers after a stem. Its result lies as x does.
        with value_of(self.root).fake_mode, torch.no_grad():  # type: ignore[attr-defined]
            turned = in_order(value_of(self.root), channels_last_order(3))
        if editor.can_spread(turned):
            x = editor.call("transpose", editor.call("contiguous", editor.call("transpose", x, 1, 2)), 1, 2)
        else:
            x = editor.call("contiguous", x)
        return editor.op(STEM, x, weight, bias, None, None, *self.options)


def _listed(setting: Any) -> list[Any]:
    return [*setting] if isinstance(setting, (tuple, list)) else [setting]


def find(node: Node) -> StemMatch | None:
    if name_of(node) != "conv1d" or not all(map(is_tensor, [node, *node.all_input_nodes])):
        return None
    window = [_listed(argument(node, *each)) for each in (("stride", 1), ("padding", 0), ("dilation", 1))]
    is_usual = all(len(each) == 1 and isinstance(each[0], int) for each in window)
    if not (is_usual and argument(node, "groups", 1) == 1 and value_of(node).dim() == 3):
        return None
    found = activations_of(node) if value_of(node).dtype in DTYPES else {}
    return StemMatch(max(found), node, tuple(window), found[max(found)]) if found else None
