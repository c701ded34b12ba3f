"""What the calls in a graph may overwrite.

A fused op runs where the last call of its pattern stood, so it reads its operands later than the model did.
That is right only if nothing in between changes them.
"""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from fused_vendor.patterns.spellings import is_in_place, name_of, spelling_of
from fused_vendor.patterns.values import VALUE, is_tensor, value_of

# Dynamo runs these on the fake tensor itself, which then no longer shows what earlier calls saw.
_CHANGE_THE_SHAPE = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
    *("resize_", "resize_as_", "as_strided_", "set_"),
}
_WRITE_UNANNOUNCED = {"batch_norm", "instance_norm"}
_BOOKKEEPING = {"_log_api_usage_once", "_check", "_assert", "_assert_scalar", "_assert_async"}


def _storage(node: Node) -> Any:
    return value_of(node).untyped_storage()


def _storages(nodes: Iterable[Node]) -> set[Any]:
    return {_storage(node) for node in nodes if is_tensor(node)}


def writes_of(node: Node) -> list[Node]:
    """The nodes whose memory `node` may write to."""
    if not node.op.startswith("call_"):
        return []
    if is_in_place(node) or spelling_of(node) == "setitem":
        return [each for each in node.args[:1] if isinstance(each, Node)] or node.all_input_nodes
    spelling, target = spelling_of(node), node.target
    if spelling is None:  # anyone else's code may write to all that it is given
        only_reads = target is getattr or getattr(target, "namespace", None) == "fused_vendor"
        return [] if only_reads else node.all_input_nodes
    has_flag = any(each is True for each in node.args) and spelling.endswith(("elu", "tanh", "swish", "mish"))
    is_writer = spelling in _WRITE_UNANNOUNCED or (spelling.startswith("_") and not name_of(node)) or has_flag
    renormalises = spelling.startswith("embedding") and any(
        isinstance(each, float) for each in node.args[3:4]
    )
    return node.all_input_nodes if is_writer or renormalises or "out" in node.kwargs else []


def _switches_mode(node: Node) -> bool:
    """Entering autocast, no_grad or another stream is a call that gives no value."""
    if (
        node.op != "call_function"
        or spelling_of(node)
        or getattr(node.target, "__name__", "") in _BOOKKEEPING
    ):
        return False
    return not isinstance(
        node.meta.get(VALUE), (torch.Tensor, tuple, torch.SymInt, torch.SymBool, int, float)
    )


def why_untouchable(graph: Graph) -> str | None:
    """What makes all of a graph's fake tensors unfit to match on."""
    for node in graph.nodes:
        if spelling_of(node) in _CHANGE_THE_SHAPE:
            return f"{spelling_of(node)} changes a tensor's shape in place"
        if getattr(node.target, "__name__", "") == "enter_dual_level":
            return "it takes forward-mode derivatives"
    return None


def follow_writes(graph: Graph) -> None:
    """After `h.add_(r)`, later calls still name `h`. Naming the add in its place makes the steps a chain."""
    for node in graph.nodes:
        target = node.args[0] if node.args else None
        if isinstance(target, Node) and is_in_place(node) and is_tensor(target) and is_tensor(node):
            for user in [each for each in target.users if node < each]:
                user.replace_input_with(target, node)


def is_overwritten(node: Node, operands: Collection[Node]) -> bool:
    return bool(_storages(writes_of(node)) & _storages(operands))


def is_touched_among(covered: Collection[Node], tensors: Collection[Node]) -> bool:
    """Whether another call, between the first and the last that is `covered`, is given their memory."""
    first, last, storages = min(covered), max(covered), _storages(tensors)
    others = [node for node in first.graph.nodes if first < node < last and node not in covered]
    return any(storages & _storages(node.all_input_nodes) for node in others)


def is_ever_overwritten(graph: Graph, values: Collection[Node]) -> bool:
    return any(is_overwritten(node, values) for node in graph.nodes)


def is_graph_input(node: Node) -> bool:
    """Or a view of one."""
    graph = node.graph
    return _storage(node) in _storages(
        [*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")]
    )


def why_cannot_wait(covered: Collection[Node], operands: Collection[Node]) -> str | None:
    """Why the `covered` calls cannot all run at the place of the last one."""
    node, last = min(covered), max(covered)
    while node is not last:
        if node not in covered and _switches_mode(node):
            return "autocast, grad mode or the stream changes part of the way through"
        if is_overwritten(node, operands if node in covered else [*operands, *covered]):
            return "an operand is changed in place part of the way through"
        node = node.next
    return None
