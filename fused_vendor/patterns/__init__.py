"""The blocks that can be fused, found in a traced graph by what it computes. See docs/compile.md.

Each pattern is a module whose `find` looks at one node. It returns a Match, returns None, or raises NearMiss.
Whether a match is worth applying is for the caller to say.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from torch.fx import Graph, Node

from fused_vendor.core.torch_private import is_erased
from fused_vendor.patterns import (
    adapters,
    attention,
    concatenated,
    copies,
    effects,
    experts,
    folding,
    gated,
    leftovers,
    linear,
    masks,
    modulation,
    norm,
    norm_before,
    normed_rotary,
    patches,
    qkv,
    quantizing,
    rotary,
    router,
    stems,
)
from fused_vendor.patterns.editor import take_sizes_from_inputs
from fused_vendor.patterns.match import Match, NearMiss

# A pattern goes before any that would take a part of it.
PATTERNS: dict[str, Callable[[Node], Match | None]] = {
    "patch embedding": patches.find,
    "conv1d": stems.find,
    "moe": experts.find,
    "copy before attention": copies.find,
    "attention": attention.find,
    "adapter": adapters.find,
    "qkv": qkv.find,
    "gated_linear": gated.find,
    "linear of a concatenation": concatenated.find,
    "linear": linear.find,
    "normed rotary": normed_rotary.find,
    "rotary": rotary.find,
    "modulation": modulation.find,
    "norm": norm.find,
    # These join ops that the others have made.
    "shared mask": masks.find,
    "router": router.find,
    "norm before a product": norm_before.find,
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
    is_unfamiliar: bool = field(default=False, kw_only=True)  # no op was found that computes it
    node: Node = field(kw_only=True, compare=False)  # the pattern's first call. It may have been erased.
    # The products' calls, or the experts' matrices, that gained a step beyond their bias.
    fused_products: tuple[Node, ...] = field(default=(), kw_only=True, compare=False)


def module_of(node: Node) -> str:
    """The innermost module that made the call. Dynamo's `L['self'].layers[3].mlp` becomes `layers.3.mlp`."""
    paths = ["", *[path for path, _ in node.meta.get("nn_module_stack", {}).values()]]
    path = re.sub(r"^(getattr\()*[LG]\['.*?'\]", "", paths[-1])
    steps = r"(?:\._modules)?\['(.*?)'\]|\[(\d+)\]|, '(.*?)'\)"
    return re.sub(steps, lambda found: f".{found[found.lastindex or 0]}", path).lstrip(".")


def _outcome(node: Node, match: Match, why_not: Callable[[Match], str | None]) -> Outcome:
    """Of the match, or of the first simpler one that is safe, wanted and can be built."""
    module, refusal = module_of(node), None
    while not match.changes_nothing():
        what, products = match.description(), match.fused_products()
        if not (reason := match.why_unsafe() or why_not(match) or match.apply()):
            return Outcome(module, what, True, match.stopped_by, node=node, fused_products=products)
        refusal = refusal or Outcome(module, what, False, reason, node=node)
        if not (simpler := match.simpler()):
            break
        match = replace(simpler, stopped_by=reason)
    return refusal or Outcome(module, match.description(), False, match.stopped_by, node=node)


def _matches(graph: Graph, why_not: Callable[[Match], str | None]) -> Iterator[Outcome]:
    for name, find in PATTERNS.items():
        for node in [*graph.nodes]:
            try:
                match = None if is_erased(node) else find(node)
            except Exception as miss:  # finding changes nothing, so no surprise need fail the compilation
                reason = str(miss) if isinstance(miss, NearMiss) else f"it could not be read: {miss!r}"
                yield Outcome(module_of(node), name, False, reason, node=node, is_unfamiliar=True)
                continue
            if match and (match.stopped_by or not match.changes_nothing()):
                yield _outcome(node, match, why_not)


def _leftovers(graph: Graph, outcomes: list[Outcome]) -> Iterator[Outcome]:
    """Each kind is named once for a module."""
    named = {(each.module, each.what.partition(" ")[0]) for each in outcomes}
    by_module: dict[str, list[Node]] = {}
    for node in graph.nodes:
        by_module.setdefault(module_of(node), []).append(node)
    for module, calls in by_module.items():
        for node, what, reason in leftovers.among(calls):
            if (module, what) not in named:
                named.add((module, what))
                yield Outcome(module, what, False, reason, node=node, is_unfamiliar=True)


def rewrite(graph: Graph, why_not: Callable[[Match], str | None]) -> Iterator[Outcome]:
    """Applies each match that is safe, unless `why_not` gives a reason."""
    if reason := effects.why_untouchable(graph):
        yield Outcome("", "the whole graph", False, reason, node=graph.output_node())
        return
    effects.follow_writes(graph)
    take_sizes_from_inputs(graph)
    yield from (outcomes := [*_matches(graph, why_not)])
    yield from _leftovers(graph, outcomes)
