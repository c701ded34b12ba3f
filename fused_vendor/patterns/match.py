"""What a pattern gives: a part of a graph that one op can compute, or the reason why it nearly could."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from torch.fx import Node

from fused_vendor.patterns import effects
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.spellings import argument, is_in_place, name_of
from fused_vendor.patterns.values import VALUE, is_cast, is_reshape, order_of, reads_elements


class NearMiss(Exception):
    """A call starts like a pattern, but is not provably the same function. The message says why."""


@dataclass
class Match(ABC):
    root: Node  # the last call, whose value the op gives
    stopped_by: str | None = field(default=None, kw_only=True)  # why a step that follows could not join

    kind: ClassVar[str]

    @abstractmethod
    def operands(self) -> Sequence[Any]:
        """The nodes that the op reads. Anything else in the list is ignored."""

    @abstractmethod
    def build(self, editor: Editor) -> Node: ...

    def apply(self) -> None:
        editor = Editor(self.root)
        editor.replace(self.build(editor), self.covered)

    def simpler(self) -> "Match | None":
        """One that fuses less, to try if this one is refused."""
        return None

    def ends(self) -> list[Node]:
        """The calls whose values the op gives."""
        return [self.root]

    def description(self) -> str:
        return self.kind

    @cached_property
    def inputs(self) -> set[Node]:
        return {each for each in self.operands() if isinstance(each, Node)}

    @cached_property
    def covered(self) -> set[Node]:
        """The calls that lead from the operands to the ends."""
        found, waiting = set(), self.ends()
        while waiting:
            node = waiting.pop()
            if node not in found and node not in self.inputs and _holds_tensors(node):
                found.add(node)
                waiting += [each for each in node.all_input_nodes if reads_elements(node, each)]
        return found

    def why_shared(self) -> str | None:
        has_write = any(map(is_in_place, self.covered))
        for node in self.covered - {*self.ends()}:
            is_shared = any(user not in self.covered and reads_elements(user, node) for user in node.users)
            if is_shared and (has_write or not self._is_form_of_an_operand(node)):
                return "a value inside it has other users"
        return None

    def why_unsafe(self) -> str | None:
        return (
            self.why_shared()
            or self.why_root_cannot_write()
            or effects.why_cannot_wait(self.covered, self.inputs)
        )

    def why_root_cannot_write(self) -> str | None:
        return "it overwrites its input" if effects.is_overwritten(self.root, self.inputs) else None

    def _is_form_of_an_operand(self, node: Node) -> bool:
        """Such a call is cheap, so it can stay for its other users."""
        while node not in self.inputs:
            if not (is_reshape(node) or is_cast(node) or order_of(node) or name_of(node) == "expand"):
                return False
            node = argument(node)
        return True


def _holds_tensors(node: Node) -> bool:
    value = node.meta.get(VALUE)
    values = value if isinstance(value, (tuple, list)) else [value]
    return node.op.startswith("call_") and any(hasattr(each, "untyped_storage") for each in values)
