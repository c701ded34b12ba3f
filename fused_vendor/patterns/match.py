"""What a pattern gives: a part of a graph that one op can compute, or the reason why it nearly could."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch.fx import Node

from fused_vendor.patterns import effects
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.spellings import name_of
from fused_vendor.patterns.values import (
    is_cast,
    is_reshape,
    is_tensor,
    lineage,
    order_of,
    reads_elements,
    same_size,
    tensors_of,
    value_of,
)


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

    def commit(self, editor: Editor, result: Node) -> None:
        """Gives the ends' users what `build` has made. Up to here, the graph's own calls are as they were."""
        editor.replace(result, self.covered)

    def apply(self) -> str | None:
        """Or says why it cannot be built, and leaves the graph as it was."""
        editor = Editor(self.ends()[0], self.place)
        try:
            result = self.build(editor)
        except Exception as error:  # whatever the op's check, or torch, has against these operands
            editor.undo()
            return f"our op does not take it: {str(error).partition(chr(10))[0]}"
        editor.drop_repeats()
        self.commit(editor, result)
        return None

    @property
    def place(self) -> Node:
        """The op goes just before this call."""
        return self.root

    @property
    def dtype(self) -> torch.dtype:
        """What the op rounds to."""
        return value_of(self.root).dtype

    def fused_products(self) -> tuple[Node, ...]:
        """The products' calls, or the experts' matrices, that gain a step beyond their bias."""
        return ()

    def changes_nothing(self) -> bool:
        return False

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
        return self._leading_to(self.ends())

    def _leading_to(self, waiting: list[Node]) -> set[Node]:
        found = set()
        while waiting:
            node = waiting.pop()
            if (
                node not in found
                and node not in self.inputs
                and node.op.startswith("call_")
                and tensors_of(node)
            ):
                found.add(node)
                waiting += [each for each in node.all_input_nodes if reads_elements(node, each)]
        return found

    def may_stay(self, node: Node) -> bool:
        """Whether a covered call is so cheap that it can be made for its other users too."""
        is_form = not self.inputs.isdisjoint(lineage(node, _is_form))
        return is_form and not any(map(effects.writes_of, self.covered))

    def why_shared(self) -> str | None:
        for node in self.covered - {*self.ends()}:
            is_shared = any(user not in self.covered and reads_elements(user, node) for user in node.users)
            if is_shared and not self.may_stay(node):
                return "a value inside it has other users"
        return None

    def why_cannot_move(self, kept: Sequence[Node] = (), understood: Sequence[Node] = ()) -> str | None:
        # One operand may lie on the way from another, and then hides the calls between the two.
        for operand in self.inputs:
            line = _made_from(operand)
            for at, source in enumerate(line):
                if at and source in self.inputs and effects.is_changed_before(line[: at + 1], self.place):
                    return effects.CHANGED
        return effects.why_cannot_move(self.covered, self.place, kept, understood)

    def why_writes_forbid(self) -> str | None:
        return self.why_cannot_move()

    def why_unsafe(self) -> str | None:
        given = [value_of(each) for each in (*self.inputs, self.root) if is_tensor(each)]
        if any(same_size(size, 0) for each in given for size in each.shape):
            return "it is empty"
        inside = {
            each.dtype for node in self.covered for each in tensors_of(node) if each.is_floating_point()
        }
        if inside - {self.dtype, torch.float32, torch.float64}:
            return "a value inside it is rounded to a narrower dtype"
        return self.why_shared() or self.why_writes_forbid()


def _made_from(node: Node) -> list[Node]:
    """The node, and each before it that a pattern could have looked through to."""
    tensors = [each for each in node.all_input_nodes if tensors_of(each) and reads_elements(node, each)]
    is_step = _is_form(node) or name_of(node) in ("mul", "div", "repeat_interleave", "getitem")
    return [node, *_made_from(tensors[0])] if is_step and len(tensors) == 1 else [node]


def _is_form(node: Node) -> bool:
    return bool(is_reshape(node) or is_cast(node) or order_of(node) or name_of(node) == "expand")
