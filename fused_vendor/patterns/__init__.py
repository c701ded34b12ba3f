"""The blocks that can be fused, found in a traced graph by what it computes. See docs/compile.md.

Each pattern is a module whose `find` looks at one node. It returns a Match, returns None, or raises NearMiss.
Whether a match is worth applying is for the caller to say.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from fused_vendor.patterns import (
    attention,
    concatenated,
    effects,
    experts,
    folding,
    gated,
    linear,
    norm,
    patches,
    qkv,
    quantizing,
    rotary,
)
from fused_vendor.patterns.match import Match, NearMiss

# A pattern goes before any that would take a part of it.
PATTERNS: dict[str, Callable[[Node], Match | None]] = {
    "patch embedding": patches.find,
    "moe": experts.find,
    "attention": attention.find,
    "qkv": qkv.find,
    "gated_linear": gated.find,
    "linear of a concatenation": concatenated.find,
    "linear": linear.find,
    "rotary": rotary.find,
    "norm": norm.find,
    # These join ops that the others have made.
    "quantising": quantizing.find,
    "folded norm": folding.find,
}


@dataclass(frozen=True)
class Outcome:
    """What became of one place in the graph."""

    module: str  # the path of the module that made the call, if any
    what: str
    rewritten: bool
    reason: str | None = None  # why it was left, or why a step that follows it was


def _module_of(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1] if paths else ""


def rewrite(graph: Graph, why_not: Callable[[Match], str | None]) -> Iterator[Outcome]:
    """Applies each match that is safe, unless `why_not` gives a reason."""
    if reason := effects.why_untouchable(graph):
        yield Outcome("", "the whole graph", False, reason)
        return
    effects.follow_writes(graph)
    for name, find in PATTERNS.items():
        for node in graph.nodes:
            try:
                match = find(node)
            except NearMiss as miss:
                yield Outcome(_module_of(node), name, False, str(miss))
                continue
            if match is None:
                continue
            while (reason := match.why_unsafe() or why_not(match)) and (simpler := match.simpler()):
                match = replace(simpler, stopped_by=reason)
            yield Outcome(_module_of(node), match.description(), not reason, reason or match.stopped_by)
            if not reason:
                match.apply()
