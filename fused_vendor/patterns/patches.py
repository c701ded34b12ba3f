"""A convolution whose windows lie side by side, as in a vision transformer. That is a linear layer."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch.fx import Node

from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import is_tensor, same_shape, same_size, value_of


@dataclass
class PatchMatch(Match):
    x: Node
    weight: Node
    bias: Node | None

    kind = "patch embedding"

    def operands(self) -> list[Any]:
        return [self.x, self.weight, self.bias]

    def build(self, editor: Editor) -> Node:
        """It leaves a plain linear layer, for the `linear` pattern to find."""
        x, weight, bias = (editor.autocast(each, value_of(self.root).dtype) for each in self.operands())
        for dim, size in enumerate(_pair(argument(self.root, "stride", 1)), 2):
            x = editor.call("unfold", x, dim, size, size)
        patches = editor.call("flatten", editor.call("permute", x, 0, 2, 3, 1, 4, 5), 3)
        tokens = editor.call(F.linear, patches, editor.call("flatten", weight, 1), bias)
        return editor.call("permute", tokens, 0, 3, 1, 2)


def _pair(setting: Any) -> tuple[Any, ...]:
    values = tuple(setting) if isinstance(setting, (tuple, list)) else (setting,)
    return values * 2 if len(values) == 1 else values


def find(node: Node) -> PatchMatch | None:
    if name_of(node) != "conv2d" or not all(map(is_tensor, [node, *node.all_input_nodes])):
        return None
    x, weight, bias = (argument(node, key) for key in ("input", "weight", "bias"))
    has_no_padding = _pair(argument(node, "padding", 0)) in ((0, 0), ("valid", "valid"))
    is_plain = has_no_padding and all(
        _pair(argument(node, key, 1)) == (1, 1) for key in ("dilation", "groups")
    )
    is_tiling = same_shape(_pair(argument(node, "stride", 1)), value_of(weight).shape[2:])
    if not (is_plain and is_tiling and value_of(x).dim() == 4):
        return None
    # One channel fits both layouts, and a trace may then put channels last where torch puts them first.
    if same_size(value_of(x).shape[1], 1) and same_size(value_of(node).stride(1), 1):
        raise NearMiss("its result's layout is not certain")
    return PatchMatch(node, x, weight, bias)
