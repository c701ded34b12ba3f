"""A copy of q, k or v that only puts its heads outermost, as Whisper makes. SDPA reads them where they lie.

Its result then lies as q does, so joining the heads needs no copy either.
"""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fused_vendor.core.layouts import VECTOR_BYTES
from fused_vendor.patterns import effects
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import is_tensor, order_of, same_size, value_of


@dataclass
class CopyMatch(Match):
    """`root` is the copy."""

    kind = "copy before attention"

    @property
    def source(self) -> Node:
        return argument(self.root)

    def operands(self) -> list[Any]:
        return [self.source]

    def why_unsafe(self) -> str | None:
        if any(value_of(each).requires_grad for each in self.root.users):
            return "the backward pass reads the copy"
        if not effects.stay_unchanged([self.source, self.root], self.root, max(self.root.users)):
            return effects.CHANGED
        takes_strides = Editor(self.root).can_spread(value_of(self.source))
        return None if takes_strides else "a later call needs the strides that the copy leads to"

    def build(self, editor: Editor) -> Node:
        return self.source


def find(node: Node) -> CopyMatch | None:
    if name_of(node) != "contiguous" or not (is_tensor(node) and node.users):
        return None
    if any(name_of(each) != "sdpa" or argument(each, "attn_mask") is node for each in node.users):
        return None
    source = argument(node)
    if order_of(source) != [0, 2, 1, 3] or effects.may_be_the_callers([source]):  # whose offset may change
        return None
    # SDPA's kernels fault on rows that are not aligned.
    value = value_of(source)
    *steps, last = value.stride()
    are_aligned = all(
        same_size(each * value.itemsize % VECTOR_BYTES, 0) for each in (*steps, value.storage_offset())
    )
    is_copied = not all(map(same_size, value.stride(), value_of(node).stride()))
    return CopyMatch(node) if are_aligned and is_copied and same_size(last, 1) else None
