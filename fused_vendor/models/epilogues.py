"""Finds, in the traces of a block, the linear layers whose epilogue a Deferred can absorb.

The patterns say what follows each layer. This adds what only eager code needs: that Deferred knows each call,
and that nothing could change the layer's input while it waits.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from fused_vendor.models.deferred import activation_of_call
from fused_vendor.models.symbols import HAS_GRAD, INSPECTED, PATH
from fused_vendor.models.tracing import ACTIVATES, ARGUMENT, LAYER, Trace
from fused_vendor.patterns import effects, gated, linear
from fused_vendor.patterns.effects import is_in_place
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.spellings import argument, name_of, spelling_of
from fused_vendor.patterns.values import is_tensor, sole_user

NOTHING_FOLLOWS = "nothing that could join its launch follows it"
_SEES_THROUGH = "its block's code uses `is`, `id` or `type`, which would notice the fusion"
# Their result shares no memory with their inputs.
_MAKE_A_TENSOR = (
    "linear",
    "matmul",
    "sdpa",
    "conv2d",
    "add",
    "sub",
    "mul",
    "div",
    "cat",
    "gelu",
    "silu",
    "relu",
)


@dataclass(frozen=True)
class Epilogue:
    steps: tuple[str, ...]
    modules: frozenset[str]  # the paths of those that make its calls


@dataclass
class Findings:
    """Each layer is known by its path from the block."""

    epilogues: dict[str, Epilogue] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # why a layer has none
    returned: set[str] = field(default_factory=set)  # those whose epilogue may go on in the block's caller
    patch_embeddings: set[str] = field(default_factory=set)
    introspecting: set[str] = field(default_factory=set)


def _is_absorbed(node: Node) -> bool:
    name = name_of(node)
    if node.meta.get(ACTIVATES) or name in ("linear", "dropout"):
        return True
    if name == "chunk":
        return argument(node, "chunks") == 2
    if name == "getitem":
        return name_of(argument(node)) == "chunk"
    if name == "permute":
        return node.op == "call_method" and not node.kwargs
    if name in ("add", "mul"):
        return not node.kwargs and spelling_of(node) in (name, f"{name}_", f"i{name}")
    return activation_of_call(node.target, dict(node.kwargs)) is not None


def _memory_of(node: Node) -> set[Node | None]:
    """The calls that may have made its memory. None stands for the caller, who may pass a tensor twice."""
    found: set[Node | None] = set()
    waiting = [node]
    while waiting:
        if (node := waiting.pop()) in found:
            continue
        found.add(node)
        is_new = (name_of(node) in _MAKE_A_TENSOR and not is_in_place(node)) or node.target is torch.clone
        waiting += [] if is_new else node.all_input_nodes
        found |= {None} if node.target == ARGUMENT else set()
    return found


def _why_cannot_wait(match: Match) -> str | None:
    covered = match.covered
    if not all(map(_is_absorbed, covered)):
        return "what follows it is spelled in a way that only torch.compile can fuse"
    has_views = any(name_of(each) in ("permute", "chunk") for each in covered)
    for node in filter(is_in_place, covered):
        if (
            has_views
            or argument(node) not in covered
            or (isinstance(match, gated.GatedMatch) and node is match.root)
        ):
            return "what follows it works in place"
    if any(each.meta.get(INSPECTED) for each in covered - {match.root}):
        return "the block asks for the type of its result"
    if len({each.meta[HAS_GRAD] for each in covered}) > 1:
        return "grad mode changes part of the way through"
    node, needed = min(covered), set().union(*map(_memory_of, match.inputs))
    while (node := node.next) < match.root:
        if node not in covered and any(needed & _memory_of(each) for each in effects.writes_of(node)):
            return "its input may be changed before its result is used"
    return None


def _goes_to_the_caller(node: Node) -> bool:
    while (user := sole_user(node)) and name_of(user) in ("dropout", "permute"):
        node = user
    return user is not None and user.op == "output"


def _why_not_longer(match: linear.LinearMatch) -> str | None:
    """A Deferred takes any add as its last step."""
    if match.steps and match.product.bias is not argument(match.product.node, "bias"):
        return "its bias is added by the block"
    return _why_cannot_wait(match)


def _gated_matches(products: Sequence[Node]) -> Iterator[tuple[Node, Match, list[str]]]:
    for match in filter(None, map(gated.find, products)):
        if not (match.why_unsafe() or _why_cannot_wait(match)):
            yield match.up.call, match, ["gating"]
            yield match.gate.call, match, [match.activation, "gating"]


def _linear_matches(products: Sequence[Node]) -> Iterator[tuple[Node, Match, list[str]]]:
    matches = [*filter(None, [linear.find(node, _why_not_longer) for node in products])]
    for match in matches:
        # Of two products that are added, the second is computed first, and becomes the residual.
        is_residual = any(each.root is match.root and each is not match for each in matches)
        if is_residual and argument(match.root) not in match.covered:
            yield match.product.node, linear.LinearMatch(match.product.node, match.product), []
            continue
        steps = ["output_scale" if each == "scale" else each for each in match.steps]
        yield match.product.node, match, steps or ["residual"] * (match.root is not match.product.node)


def _outcomes(trace: Trace) -> Iterator[tuple[str, Epilogue | str, bool]]:
    """For each call of a linear layer: its path, its epilogue or why it has none, and if it is returned."""
    products = [node for node in trace.graph.nodes if LAYER in node.meta]
    found: dict[Node, tuple[Match, list[str]]] = {}
    if not (reason := _SEES_THROUGH if trace.sees_through else effects.why_untouchable(trace.graph)):
        effects.follow_writes(trace.graph)
        for find in (_gated_matches, _linear_matches):
            with contextlib.suppress(NearMiss):
                left = [node for node in products if is_tensor(node) and node not in found]
                found |= {node: (match, steps) for node, match, steps in find(left)}
    for node in products:
        if node not in found:
            yield node.meta[LAYER], reason or NOTHING_FOLLOWS, False
            continue
        match, steps = found[node]
        modules = frozenset(each.meta[PATH] for each in match.covered)
        outcome = Epilogue((*steps,), modules) if steps else match.stopped_by or NOTHING_FOLLOWS
        yield node.meta[LAYER], outcome, steps in ([], ["output_scale"]) and _goes_to_the_caller(match.root)


def _becomes_tokens(conv: Node) -> bool:
    """Whether the block only moves the channels last, which is where a linear layer puts them."""
    node = sole_user(conv)
    if node and name_of(node) == "flatten" and node.args[1:] == (2,):
        return (
            (node := sole_user(node)) is not None
            and node.args[1:] in ((1, 2), (0, 2, 1))
            and name_of(node) in ("transpose", "permute")
        )
    return node is not None and name_of(node) == "permute" and node.args[1:] == (0, 2, 3, 1)


def read(traces: Sequence[Trace], convolutions: Sequence[str]) -> Findings:
    """A layer is deferred only if it has the same epilogue wherever it is called, on every branch."""
    findings = Findings(introspecting={path for each in traces for path in each.introspecting})
    outcomes: dict[str, list[Epilogue | str]] = {}
    for path, outcome, is_returned in (each for trace in traces for each in _outcomes(trace)):
        outcomes.setdefault(path, []).append(outcome)
        findings.returned |= {path} if is_returned else set()
    for path, seen in outcomes.items():
        epilogues = [each for each in seen if isinstance(each, Epilogue)]
        if len(epilogues) == len(seen) and len({each.steps for each in epilogues}) == 1:
            findings.epilogues[path] = Epilogue(
                epilogues[0].steps, frozenset().union(*[each.modules for each in epilogues])
            )
        else:
            findings.reasons[path] = (
                "what follows it differs from call to call" if epilogues else str(seen[0])
            )
    calls = [node for trace in traces for node in trace.graph.nodes if node.op == "call_module"]
    for path in convolutions:
        uses = [_becomes_tokens(node) for node in calls if node.target == path]
        findings.patch_embeddings |= {path} if uses and all(uses) else set()
    return findings
