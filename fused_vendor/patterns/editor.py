"""Puts new calls into a graph in the place of old ones."""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate

from fused_vendor.core.checks import DTYPES
from fused_vendor.core.op import Op
from fused_vendor.core.torch_private import disable_autocast, enable_python_dispatcher, is_erased
from fused_vendor.patterns import effects, replay
from fused_vendor.patterns.repeats import stands_for
from fused_vendor.patterns.spellings import name_of
from fused_vendor.patterns.values import (
    VALUE,
    hint_of,
    is_reshape,
    is_tensor,
    order_of,
    same_shape,
    same_size,
    value_of,
)
from fused_vendor.runtime.torch_ops import NAMESPACE

# Where a call stood in the model's code, for profiles, errors and reports.
_PROVENANCE = ("nn_module_stack", "stack_trace", "custom")
_IS_SHARED = "fused_vendor_is_shared"
# Their result's strides never depend on their inputs'.
_FORGET_STRIDES = ("linear", "addmm", "softmax", "conv1d")
_CAN_BE_REPEATED = (
    "add",
    "sub",
    "mul",
    "matmul",
    "cat",
    "to",
    "layer_norm",
    "getitem",
    "expand",
    "gelu",
    "sdpa",
)


def our_op(node: Any) -> str | None:
    """Its name. The graph has overloads where patterns put them, and packets where the model called us."""
    target = node.target if isinstance(node, Node) else None
    packet: Any = getattr(target, "overloadpacket", target)
    is_ours = getattr(packet, "__module__", "").endswith(f"ops.{NAMESPACE}") and not node.kwargs
    return packet.__name__ if is_ours and node.args[-2:] == ("auto", None) else None


def evaluate(node: Node, values: Callable[[Node], Any]) -> Any:
    with disable_autocast(), enable_python_dispatcher(), replay.quietly():
        return replay.call(node, values)


def _same_strides(first: torch.Tensor, second: torch.Tensor) -> bool:
    return all(
        same_size(size, 1) or statically_known_true(one == other)
        for size, one, other in zip(first.shape, first.stride(), second.stride(), strict=True)
    )


def _forgets_strides(node: Node) -> bool:
    if name_of(node) == "matmul":  # torch may transpose a matrix times a batch
        return value_of(node.all_input_nodes[0]).dim() == value_of(node).dim()
    return name_of(node) in _FORGET_STRIDES


def _is_idle(node: Node) -> bool:
    effect = replay.effect_of(node)
    return not (node.users or effect.is_needed or (effect.writes and effects.is_write_seen(node)))


def erase(covered: Collection[Node]) -> None:
    """Erases those of the calls that nothing else needs, and then the calls that served only them."""
    waiting = set(covered)
    while waiting:
        waiting.remove(node := max(waiting))
        if is_erased(node):
            continue
        for user in [*node.users] if node in covered else ():
            if name_of(user) in ("to", "type_as") and user.args[0] is not node and user.args[1:] == (node,):
                user.target, user.args = "to", (user.args[0], value_of(user).device, value_of(user).dtype)
        if node.users and all(effects.is_in_place(each) and _is_idle(each) for each in node.users):
            waiting |= {node, *node.users}
        elif not node.users and (node in covered or _is_idle(node)):
            waiting |= set(node.all_input_nodes)
            node.graph.erase_node(node)


def _size_read_by(node: Node) -> list[Node]:
    """The calls of `x.size(0)` or `x.size()[0]`, last first."""
    if node.target is operator.getitem and node.all_input_nodes[0].target == "size":
        return [node, node.all_input_nodes[0]]
    return [node] if node.op == "call_method" and node.target == "size" else []


def take_sizes_from_inputs(graph: Graph) -> None:
    """Dynamo passes each dynamic size in. Reading one from a tensor would count as a use of that tensor."""
    given: dict[Any, Node] = {}
    for node in [*graph.nodes]:
        if isinstance(size := node.meta.get(VALUE), torch.SymInt) and node.op == "placeholder":
            given.setdefault(size.node.expr, node)
        elif isinstance(size, torch.SymInt) and size.node.expr in given and (read := _size_read_by(node)):
            node.replace_all_uses_with(given[size.node.expr])
            for each in read:
                if not each.users:
                    graph.erase_node(each)


class Editor:
    """Adds calls just before `root`, the last call of a pattern, and then gives its users their result."""

    def __init__(self, root: Node, place: Node | None = None) -> None:
        """With a `place`, the calls go before that one instead."""
        self.root, self.graph, self.place = root, root.graph, place or root
        self.needs_grad = value_of(root).requires_grad
        self.added: list[Node] = []
        self.shared: list[Node] = []

    def undo(self) -> None:
        while self.added:
            self.graph.erase_node(self.added.pop())

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """`target` is a function, or the name of a tensor's method."""
        kind = "call_method" if isinstance(target, str) else "call_function"
        # A graph cannot hold a symbol, such as a width that was traced as dynamic. `int` guards its value.
        args, kwargs = map_aggregate((args, kwargs), lambda a: int(a) if isinstance(a, torch.SymInt) else a)
        with self.graph.inserting_before(self.place):
            node = self.graph.create_node(kind, target, args, kwargs)
        self.added.append(node)
        node.meta.update({key: self.root.meta[key] for key in _PROVENANCE if key in self.root.meta})
        with value_of(self.root).fake_mode, torch.set_grad_enabled(self.needs_grad):  # type: ignore[attr-defined]
            node.meta[VALUE] = evaluate(node, value_of)
        return node

    def op(self, op: Op[Any], *arguments: Any) -> Node:
        """One of our ops, from its tensors and then its options."""
        if self.needs_grad:  # it keeps them all for the backward pass, so a later write must not reach them
            arguments = tuple(self.call("clone", each) if is_tensor(each) else each for each in arguments)
        return self.call(getattr(getattr(torch.ops, NAMESPACE), op.name).default, *arguments, "auto", None)

    def once(self, node: Node) -> Node:
        """Marks a new value, such as a table, that the rewrite of an earlier layer may have made already."""
        self.shared.append(node)
        return node

    def drop_repeats(self) -> None:
        for node in self.shared:
            alike = (
                each for each in self.graph.nodes if each.meta.get(_IS_SHARED) and each.target == node.target
            )
            if earlier := next(
                (each for each in alike if each < node and stands_for(each, node, each, self.place)), None
            ):
                node.replace_all_uses_with(earlier)
                erase([node])
            else:
                node.meta[_IS_SHARED] = True

    def repeat(self, view: Node, on: Node) -> Node:
        """The same call as `view`, on another tensor."""
        keywords = {name: value for name, value in view.kwargs.items() if name != "input"}
        return self.call(view.target, on, *view.args[1:], **keywords)

    def cast(self, node: Any, dtype: torch.dtype) -> Any:
        return node if node is None or value_of(node).dtype == dtype else self.call("to", node, dtype)

    def autocast(self, node: Any, dtype: torch.dtype) -> Any:
        """A product's operand. Fake tensors multiply unlike dtypes, but real ones need autocast for that."""
        if node is None or (given := value_of(node).dtype) == dtype:
            return node
        if given not in DTYPES or not effects.is_under_autocast(self.root):
            raise TypeError("its operands have different dtypes")
        return self.cast(node, dtype)

    def vector(self, node: Any) -> Any:
        return node if node is None or value_of(node).dim() == 1 else self.call("flatten", node)

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        return node if [*order] == sorted(order) else self.call("permute", node, *order)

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
        reach = sum(
            hint_of(size - 1) * hint_of(step) for size, step in zip(old.shape, old.stride(), strict=True)
        )
        if reach < hint_of(old.numel()) or not hint_of(old.numel()):
            dense = self.call("contiguous", self.permute(result, order))
            return self.permute(dense, [order.index(dim) for dim in range(old.dim())])
        # It was a range of a wider tensor. Each stride is a number times the dynamic sizes inside it.
        sizes, strides = self.sizes(result), list[Any]()
        for dim, stride in enumerate(old.stride()):
            inner = [each for each in order[order.index(dim) + 1 :] if isinstance(sizes[each], Node)]
            strides.append(hint_of(stride) // math.prod(hint_of(old.shape[each]) for each in inner))
            for each in inner:
                strides[-1] = self.call(operator.mul, sizes[each], strides[-1])
        return self.call("copy_", self.call("new_empty_strided", result, sizes, strides), result)

    def can_spread(self, value: torch.Tensor) -> bool:
        """Whether a result with these strides could replace the root with no copy."""
        return _same_strides(value, value_of(self.root)) or self._following_from(value) is not None

    def _spread_strides(self, result: Node) -> bool:
        changed = self._following_from(value_of(result))
        for node, value in (changed or {}).items():
            node.meta[VALUE] = value.requires_grad_(value_of(node).requires_grad or value.requires_grad)
        return changed is not None

    def _following_from(self, result: torch.Tensor) -> dict[Node, torch.Tensor] | None:
        """The calls after the root whose strides would change, with their values. None if any cannot change.

        One that cannot is a `view` that needs the old strides, or the graph's output.
        """
        changed = {self.root: result}
        waiting, reshapes = set(self.root.users), []
        while waiting:
            waiting.remove(node := min(waiting))
            if _forgets_strides(node):
                continue
            is_known = is_reshape(node) or order_of(node) or name_of(node) in _CAN_BE_REPEATED or our_op(node)
            if not (is_known and is_tensor(node)) or effects.writes_of(node):
                return None
            try:
                with value_of(self.root).fake_mode, torch.no_grad():  # type: ignore[attr-defined]
                    value = evaluate(node, lambda each: changed.get(each, each.meta.get(VALUE)))
            except Exception:  # a view that is not allowed, or a call that needs autocast
                return None
            reshapes += [node] * is_reshape(node)
            if value.dtype != value_of(node).dtype or not same_shape(value.shape, value_of(node).shape):
                return None
            if not _same_strides(value, value_of(node)):
                changed[node] = value
                waiting |= set(node.users)
        # With other strides, `contiguous` may give a view where it gave a copy. Only a write could tell,
        # be it here or by a caller who gets both.
        outputs = self.graph.output_node().all_input_nodes
        if effects.is_ever_overwritten(reshapes) or any(
            len(effects.memory_of([each]).intersection(outputs)) > 1 for each in reshapes
        ):
            return None
        return changed
