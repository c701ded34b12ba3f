"""Puts new calls into a graph in the place of old ones."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fused_vendor.core.op import Op
from fused_vendor.core.torch_private import disable_autocast, enable_python_dispatcher
from fused_vendor.patterns import effects
from fused_vendor.patterns.spellings import is_in_place, name_of
from fused_vendor.patterns.values import VALUE, hint_of, is_reshape, is_tensor, order_of, same_size, value_of
from fused_vendor.runtime.torch_ops import NAMESPACE

# Where a call stood in the model's code, for profiles, errors and reports.
_PROVENANCE = ("nn_module_stack", "stack_trace", "custom")
# Their result's strides never depend on their inputs'.
_FORGET_STRIDES = ("linear", "addmm", "matmul", "softmax")
_CAN_BE_REPEATED = ("add", "sub", "mul", "cat", "to", "layer_norm", "getitem", "expand", "gelu", "sdpa")


def our_op(node: Node) -> str | None:
    """Its name. The graph has overloads where patterns put them, and packets where the model called us."""
    packet: Any = getattr(node.target, "overloadpacket", node.target)
    is_ours = getattr(packet, "__module__", "").endswith(f"ops.{NAMESPACE}") and not node.kwargs
    return packet.__name__ if is_ours and node.args[-2] == "auto" else None


def evaluate(node: Node, values: Callable[[Node], Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values)
    target: Any = node.target
    with disable_autocast(), enable_python_dispatcher():
        return (
            getattr(args[0], target)(*args[1:], **kwargs)
            if isinstance(target, str)
            else target(*args, **kwargs)
        )


def _same_strides(first: torch.Tensor, second: torch.Tensor) -> bool:
    return all(
        same_size(size, 1) or statically_known_true(one == other)
        for size, one, other in zip(first.shape, first.stride(), second.stride(), strict=True)
    )


def _needs_autocast(node: Node) -> bool:
    """Whether it was given dtypes that it may refuse by itself."""
    if name_of(node) not in ("sdpa", "layer_norm"):
        return False
    inputs = [value_of(each) for each in node.all_input_nodes if is_tensor(each)]
    return any(each.is_floating_point() and each.dtype != value_of(node).dtype for each in inputs)


def erase(covered: Collection[Node]) -> None:
    """Erases those of the calls that nothing else needs."""
    for node in sorted(covered, reverse=True):
        for cast in [
            each for each in node.users if name_of(each) in ("to", "type_as") and each.args[0] is not node
        ]:
            cast.target, cast.args = "to", (cast.args[0], value_of(cast).device, value_of(cast).dtype)
        if not node.users:
            node.graph.erase_node(node)


class Editor:
    """Adds calls just before `root`, the last call of a pattern, and then gives its users their result."""

    def __init__(self, root: Node, place: Node | None = None) -> None:
        """With a `place`, the calls go before that one instead."""
        self.root, self.graph, self.place = root, root.graph, place or root
        self.needs_grad = value_of(root).requires_grad

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """`target` is a function, or the name of a tensor's method."""
        kind = "call_method" if isinstance(target, str) else "call_function"
        with self.graph.inserting_before(self.place):
            node = self.graph.create_node(kind, target, args, kwargs)
        node.meta.update({key: self.root.meta[key] for key in _PROVENANCE if key in self.root.meta})
        with value_of(self.root).fake_mode, torch.set_grad_enabled(self.needs_grad):  # type: ignore[attr-defined]
            node.meta[VALUE] = evaluate(node, value_of)
        return node

    def op(self, op: Op[Any], *arguments: Any) -> Node:
        """One of our ops, from its tensors and then its options."""
        return self.call(getattr(getattr(torch.ops, NAMESPACE), op.name).default, *arguments, "auto", None)

    def repeat(self, view: Node, on: Node) -> Node:
        """The same call as `view`, on another tensor."""
        keywords = {name: value for name, value in view.kwargs.items() if name != "input"}
        return self.call(view.target, on, *view.args[1:], **keywords)

    def cast(self, node: Any, dtype: torch.dtype) -> Any:
        return node if node is None or value_of(node).dtype == dtype else self.call("to", node, dtype)

    def vector(self, node: Any) -> Any:
        return node if node is None or value_of(node).dim() == 1 else self.call("flatten", node)

    def sizes(self, node: Node) -> list[Any]:
        shape = value_of(node).shape
        return [
            size if isinstance(size, int) else self.call("size", node, dim) for dim, size in enumerate(shape)
        ]

    def replace(self, result: Node, covered: Collection[Node]) -> None:
        if not _same_strides(value_of(result), value_of(self.root)) and not self._spread_strides(result):
            result = self._with_old_strides(result)
        result.meta[VALUE] = value_of(self.root)  # later views share their memory with this one
        self.root.replace_all_uses_with(result)
        erase(covered)

    def _with_old_strides(self, result: Node) -> Node:
        old = value_of(self.root)
        order = sorted(range(old.dim()), key=lambda dim: -hint_of(old.stride(dim)))
        dense = self.call("contiguous", self.call("permute", result, order))
        return self.call("permute", dense, [order.index(dim) for dim in range(old.dim())])

    def _spread_strides(self, result: Node) -> bool:
        """Gives the calls after the root the strides that follow from `result`, if all of them can take that.

        One that cannot is a `view` that needs the old strides, or the graph's output.
        """
        changed = {self.root: value_of(result)}
        waiting, reached = set(self.root.users), [self.root]
        while waiting:
            waiting.remove(node := min(waiting))
            if name_of(node) in _FORGET_STRIDES:
                continue
            is_known = is_reshape(node) or order_of(node) or name_of(node) in _CAN_BE_REPEATED
            if not (is_known and is_tensor(node)) or is_in_place(node):
                return False
            if _needs_autocast(node):
                return False
            if name_of(node) == "view" and not self._can_view(node, changed):
                return False
            with value_of(self.root).fake_mode, torch.no_grad():  # type: ignore[attr-defined]
                value = evaluate(node, lambda each: changed.get(each, each.meta.get(VALUE)))
            reached.append(node)
            if value.dtype != value_of(node).dtype:
                return False
            if not _same_strides(value, value_of(node)):
                changed[node] = value
                waiting |= set(node.users)
        # With other strides, `contiguous` may give a view where it gave a copy. Only a write could tell.
        if effects.is_ever_overwritten(self.graph, reached):
            return False
        for node, value in changed.items():
            node.meta[VALUE] = value.requires_grad_(value_of(node).requires_grad or value.requires_grad)
        return True

    @staticmethod
    def _can_view(view: Node, changed: dict[Node, torch.Tensor]) -> bool:
        """`reshape` gives a view exactly where `view` works, and does not log a failure."""
        source = changed.get(view.all_input_nodes[0])
        return (
            source is None
            or source.reshape(value_of(view).shape).untyped_storage() is source.untyped_storage()
        )
