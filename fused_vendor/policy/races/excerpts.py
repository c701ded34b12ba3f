"""Cuts a match's calls out of their graph, as they are and as they would be rewritten."""

import copy
import dataclasses
import hashlib
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fused_vendor.core.formats import Format
from fused_vendor.core.torch_private import is_erased
from fused_vendor.patterns import effects
from fused_vendor.patterns.editor import our_op
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.values import VALUE, is_reshape, lineage, tensors_of
from fused_vendor.policy.races.sizes import Sizes, Values, value_at

BACKEND = "fused_vendor.backend"  # in the meta of one of our ops: the back end that won its race


def pin(graph: Graph) -> None:
    """Names the winners, since `auto` might take a kernel that has not raced. No pattern knows them after."""
    for node in graph.nodes:
        if backend := node.meta.get(BACKEND):
            node.update_arg(len(node.args) - 1 - node.args[::-1].index("auto"), backend)


class CannotRace(Exception):
    """The message says why. Trying again would give the same."""


def _moved(value: Any, copies: dict[Node, Node]) -> Any:
    """A match, or any part of one, on a copy of its graph."""
    if isinstance(value, Node):
        return copies.get(value, value)
    if isinstance(value, dict):
        return {_moved(key, copies): _moved(each, copies) for key, each in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        items = [_moved(each, copies) for each in value]
        return getattr(value, "_make", type(value))(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, Format)):
        vars(twin := copy.copy(value)).update(_moved(vars(value), copies))
        return twin
    return value


def _inputs_in_order(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def _between(given: Collection[Node], ends: Iterable[Node]) -> list[Node]:
    """The calls on tensors that lead from `given` to `ends`."""
    found, waiting = set(), [*ends]
    while waiting:
        if (node := waiting.pop()) not in found and node not in given and tensors_of(node):
            if not node.op.startswith("call_"):
                raise CannotRace("its rewrite reads more than its own operands")
            found.add(node)
            waiting += node.all_input_nodes
    return sorted(found)


def _calls_of(match: Match) -> list[Node]:
    """An assignment such as `table[at] = values` has no value, and so is not among the covered calls."""
    last = max(match.ends())
    inner = match.covered - {*match.ends()}
    users = {user for each in inner for user in each.users if user < last} - match.covered
    writes = [each for each in users if not inner.isdisjoint(effects.writes_of(each))]
    written = _between(
        match.inputs | match.covered, [each for write in writes for each in write.all_input_nodes]
    )
    return sorted({*match.covered, *writes, *written})


def _read_by(calls: Collection[Node]) -> list[Node]:
    inside = {*calls}
    return [*dict.fromkeys(each for node in calls for each in node.all_input_nodes if each not in inside)]


@dataclasses.dataclass(frozen=True)
class Cutting:
    """A graph of its own. `operands` are the nodes whose values it takes, in order."""

    graph: Graph
    operands: list[Node]

    @classmethod
    def of(cls, calls: Sequence[Node], ends: Sequence[Node], operands: list[Node]) -> "Cutting":
        graph = Graph()
        copies = {each: graph.placeholder(f"operand_{at}") for at, each in enumerate(operands)}
        for operand, placeholder in copies.items():
            placeholder.meta[VALUE] = operand.meta[VALUE]
        for node in calls:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[each] for each in ends])
        return cls(graph, operands)


class Excerpt:
    def __init__(self, match: Match) -> None:
        self.match, self.calls, self.ends = match, _calls_of(match), match.ends()
        self.operands = _read_by(self.calls)
        if any(VALUE not in each.meta for each in self.operands):
            raise CannotRace("nothing is known of one of its operands")
        if any(our_op(each) and BACKEND not in each.meta for each in self.calls):
            raise CannotRace("the model calls one of our ops there, whose kernel it may have to build")
        self.sizes = Sizes(self.operands, self.ends)
        if self.sizes.depend_on_data:
            raise CannotRace("its sizes depend on the data")

    def checksum(self, *settings: object) -> str:
        """Layers that are alike share it, in any process. A size that may change counts as any size."""
        numbers = {node: f"%{at}" for at, node in enumerate([*self.operands, *self.calls])}

        def plain(value: Any) -> Any:
            return value.type if isinstance(value, torch.device) else value  # ranks have a GPU each

        lines: list[Any] = [self.match.description(), settings, *map(self.sizes.described, self.operands)]
        for node in self.calls:
            args, kwargs = map_arg((node.args, node.kwargs), numbers.__getitem__)
            name = getattr(node.target, "__name__", node.target)
            named = {key: plain(each) for key, each in kwargs.items()}
            dtypes = [each.dtype for each in tensors_of(node)]  # which autocast may have chosen
            lines.append((name, [*map(plain, args)], named, dtypes, node.meta.get(BACKEND)))
        return hashlib.sha256(repr(lines).encode()).hexdigest()[:16]

    def shape_at(self, values: Values | None = None) -> str:
        """Of its first result. With no values, a size that may change is a question mark."""
        shape = tensors_of(self.ends[0])[0].shape
        sizes = [value_at(each, values or self.sizes.traced) for each in shape]
        is_open = [values is None and self.sizes.varies(each) for each in shape]
        return f"[{', '.join('?' if mark else str(size) for size, mark in zip(sizes, is_open, strict=True))}]"

    @cached_property
    def as_it_is(self) -> Cutting:
        return Cutting.of(self.calls, self.ends, self.operands)

    @cached_property
    def rewritten(self) -> Cutting:
        """The match is applied to a copy of the whole graph, since it may look at the calls around it."""
        graph, copies = Graph(), dict[Node, Node]()
        graph.output(graph.graph_copy(self.match.root.graph, copies))
        copies[self.match.root.graph.output_node()] = graph.output_node()
        uses = []
        for end in self.ends:  # whatever stands in an end's place afterwards is its new value
            if not (user := next((each for each in end.users if each not in self.match.covered), None)):
                raise CannotRace("it has a result that nothing reads")
            uses.append((copies[user], _inputs_in_order(user).index(end)))
        if reason := _moved(self.match, copies).apply():
            raise CannotRace(reason)
        if any(is_erased(user) for user, _ in uses):
            raise CannotRace("its rewrite changes the calls after it")
        ends = [_inputs_in_order(user)[at] for user, at in uses]
        # A rewrite may take an operand as it was before a reshape.
        originals = {copies[form]: form for each in self.operands for form in lineage(each, is_reshape)}
        calls = _between(originals, ends)
        operands = [*dict.fromkeys([*_read_by(calls), *[each for each in ends if each in originals]])]
        graph = Cutting.of(calls, ends, operands).graph
        return Cutting(graph, [originals.get(each, each) for each in operands])
