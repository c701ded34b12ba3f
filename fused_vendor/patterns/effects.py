"""Which values share memory, who writes to it, and so which calls may move.

A fused op does the work of several calls at one place, so it reads its operands earlier or later than the
model did. That is right only if nothing in between changes them.
"""

import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fused_vendor.core.torch_private import is_part_of_a_transform
from fused_vendor.patterns.replay import effect_of
from fused_vendor.patterns.spellings import argument, name_of, spelling_of
from fused_vendor.patterns.values import is_tensor, reads_elements, tensors_of, value_of

# Dynamo does not check which of a graph's inputs overlap, so any two may in a later call. Only 64-bit
# integers, such as a cache's length, are taken to lie apart from values of other types.
_OUTSIDE = _INDICES, _VALUES = "the caller's indices", "the caller's values"
CHANGED = "an operand is changed in place part of the way through"


def is_in_place(node: Node) -> bool:
    """Whether it overwrites its first argument and returns it."""
    return effect_of(node).is_in_place


def writes_of(node: Node) -> list[Node]:
    """The nodes whose memory `node` may write to."""
    return [node.all_input_nodes[at] for at in effect_of(node).writes]


def _has_separate_parts(node: Node) -> bool:
    """As the values and the indices that `sort` gives are."""
    if node.op == "placeholder" or effect_of(node).aliases or effect_of(node).is_opaque:
        return False
    parts = tensors_of(node)
    taken = {each.args[1] for each in node.users if each.target is operator.getitem and is_tensor(each)}
    storages = {each.untyped_storage() for each in parts if each.layout == torch.strided}
    return len(taken) == len(node.users) and len(storages) == len(parts)


def _viewed_by(node: Node) -> list[Node]:
    viewed = [node.all_input_nodes[at] for at in effect_of(node).aliases]
    is_part = viewed and node.target is operator.getitem and not is_tensor(viewed[0])
    return [] if is_part and not effect_of(node).is_opaque and _has_separate_parts(viewed[0]) else viewed


def memory_of(nodes: Iterable[Node]) -> set[Any]:
    """All the nodes that may share memory with these, and the caller's memory if they may lie in that."""
    found: set[Any] = set()
    waiting = [each for each in nodes if tensors_of(each)]
    while waiting:
        if (node := waiting.pop()) in found:
            continue
        found.add(node)
        waiting += [*_viewed_by(node), *[each for each in node.users if node in _viewed_by(each)]]
        if effect_of(node).is_opaque:
            found.update(_OUTSIDE)
        elif not node.op.startswith("call_"):
            found.update(_INDICES if each.dtype == torch.int64 else _VALUES for each in tensors_of(node))
    return found


def may_be_the_callers(nodes: Iterable[Node]) -> bool:
    return not memory_of(nodes).isdisjoint(_OUTSIDE)


def is_overwritten(node: Node, operands: Collection[Node]) -> bool:
    return bool(written := writes_of(node)) and not memory_of(written).isdisjoint(memory_of(operands))


def is_ever_overwritten(values: Collection[Node]) -> bool:
    memory = memory_of(values)
    return not memory.isdisjoint(_OUTSIDE) or any(
        each in writes_of(user) for each in memory for user in each.users
    )


def is_write_seen(write: Node) -> bool:
    """Whether anything could tell that it happened, other than through its own result."""
    memory = memory_of(writes_of(write))
    return not memory.isdisjoint(_OUTSIDE) or any(
        each < write < user for each in memory for user in each.users
    )


def writes_to_inputs(graph: Graph) -> bool:
    """Whether running it may change a tensor that was there before. True also if that is not known."""
    return any(effect_of(node).is_opaque or may_be_the_callers(writes_of(node)) for node in graph.nodes)


def draws(graph: Graph) -> bool:
    """Whether it takes random numbers. torch says so of SDPA also where that has no dropout."""
    return any(
        effect_of(node).is_random and not (name_of(node) == "sdpa" and argument(node, "dropout_p", 0) == 0)
        for node in graph.nodes
    )


def switches_a_mode(node: Node) -> bool:
    return effect_of(node).is_barrier and not effect_of(node).is_opaque


def why_untouchable(graph: Graph) -> str | None:
    """What makes all of a graph's fake tensors unfit to match on."""
    if any(map(is_part_of_a_transform, graph.nodes)):  # its tensors are wrappers, with no storage to compare
        return "it runs a transform of torch.func, such as vmap"
    for node in graph.nodes:
        if effect_of(node).changes_layout:  # the fake tensor no longer shows what earlier calls saw
            return f"{spelling_of(node) or node.name} changes a tensor's shape in place, or its storage"
        if getattr(node.target, "__name__", "") == "enter_dual_level":
            return "it takes forward-mode derivatives"
    return None


def follow_writes(graph: Graph) -> None:
    """After `h.add_(r)`, later calls still name `h`. Naming the add in its place makes the steps a chain."""
    for node in graph.nodes:
        if is_in_place(node) and is_tensor(target := node.all_input_nodes[0]) and is_tensor(node):
            for user in [each for each in target.users if node < each]:
                user.replace_input_with(target, node)


def is_under_autocast(node: Node) -> bool:
    kind = value_of(node).device.type
    states = [torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)]
    for each in _between(next(iter(node.graph.nodes)), node):
        if (name := getattr(each.target, "__name__", "")) == "_enter_autocast":
            states.append(bool((*each.args, True, True)[2]) if each.args[0] == kind else states[-1])
        elif name == "_exit_autocast" and len(states) > 1:
            states.pop()
    return states[-1]


def _between(node: Node, last: Node) -> Iterator[Node]:
    """From `node` on, and without `last`."""
    while node is not last:
        yield node
        node = node.next


def is_changed_before(line: Sequence[Node], place: Node) -> bool:
    """`line` is a value and those that it was made from. Whether any is written once that has begun."""
    passed = _between(line[-2], place) if line[-2] < place else ()
    return any(
        is_overwritten(each, line) or (effect_of(each).is_opaque and may_be_the_callers(line))
        for each in passed
    )


def stay_unchanged(values: Collection[Node], first: Node, last: Node) -> bool:
    """Whether nothing from the one call to the other can write to them, or switches a mode or the stream."""
    memory = memory_of(values)
    return not any(
        effect_of(each).is_barrier or (writes_of(each) and not memory.isdisjoint(memory_of(writes_of(each))))
        for each in _between(first, last)
    )


def do_others_write(covered: Collection[Node], last: Node) -> bool:
    """Whether any other call, from the first covered one up to `last`, writes or switches a mode."""
    others = (each for each in _between(min(covered), last) if each not in covered)
    return any(writes_of(each) or effect_of(each).is_barrier for each in others)


def why_cannot_move(
    covered: Collection[Node], place: Node, kept: Collection[Node] = (), understood: Collection[Node] = ()
) -> str | None:
    """Why one op just before `place` cannot stand for the `covered` calls.

    It makes the writes in `kept` too, after it has read everything. The pattern has allowed for the writes
    in `understood`. Any other write among the calls is lost.
    """
    span = [*_between(min([*covered, place]), max(max(covered).next, place))]
    for node in span:
        if effect_of(node).is_opaque:
            return f"it is not known what {spelling_of(node) or node.name} does, part of the way through"
        if effect_of(node).is_barrier:
            return "autocast, grad mode or the stream changes part of the way through"
    reads = [(node, each) for node in covered for each in node.all_input_nodes if reads_elements(node, each)]
    for write in [each for each in span if writes_of(each) and each not in understood]:
        memory = memory_of(writes_of(write))
        for node, value in reads:
            if node is write or (node in kept and write in kept):
                continue
            if value in covered:  # the pattern took it for what it was when it was made
                is_crossed = value < write < node
            elif write in covered:
                is_crossed = write < node
            else:
                is_crossed = node < write < place or place <= write < node
            if is_crossed and not memory.isdisjoint(memory_of([value])):
                return CHANGED
        if write in kept:
            passed = [each for each in span if each not in covered and (each < write) != (each < place)]
            if any(not memory.isdisjoint(memory_of(each.all_input_nodes)) for each in passed):
                return "what it writes to is used part of the way through"
        elif write in covered and not memory.isdisjoint(
            memory_of([each for _, each in reads if each not in covered])
        ):
            return "it overwrites its input"
    return None
