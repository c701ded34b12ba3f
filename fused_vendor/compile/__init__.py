"""The back end behind `torch.compile(model, backend="fused_vendor")`. See docs/compile.md.

It rewrites Dynamo's graph, where activations and norms are still whole, and hands the result to Inductor. So
Inductor's caches see our ops as part of the graph, and need to know nothing of this package or its races.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule

from fused_vendor import patterns
from fused_vendor.compile import masks, outer_products, report
from fused_vendor.core.torch_private import inductor_backend
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.norm import NormMatch
from fused_vendor.patterns.rotary import Rotary
from fused_vendor.policy import races, rewrites

FORCE = "fused_vendor.force"
# A graph break may leave one of these in a graph of its own, in float32. That deserves no warning.
_SMALL_STEPS = (NormMatch, Rotary)


def _with_regions(module: GraphModule) -> Iterator[GraphModule]:
    """`torch.compiler.nested_compile_region` keeps each repeated block in a graph of its own."""
    yield module
    calls = [node for node in module.graph.nodes if getattr(node.target, "__name__", "") == "invoke_subgraph"]
    for name in dict.fromkeys(node.all_input_nodes[0].target for node in calls):
        yield from _with_regions(getattr(module, str(name)))


def _own_option(options: dict[str, Any]) -> bool:
    force = options.pop(FORCE, False)
    if unknown := [key for key in options if key.startswith("fused_vendor")]:
        raise ValueError(f"unknown option {unknown[0]!r}: the only one of fused_vendor's is {FORCE!r}")
    if not isinstance(force, bool):
        raise TypeError(f"option {FORCE!r} must be True or False, got {force!r}")
    return force


class _Backend:
    __name__ = "fused_vendor"

    def __init__(self) -> None:
        self._by_use_of_cuda_graphs: dict[bool, Any] = {}
        self._told: set[str] = set()

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        options = dict(options or {})
        is_forced, obstacles = _own_option(options), Counter[str]()
        inductor = inductor_backend(mode, options)
        referee = races.Referee(races.Rival.under_inductor(inductor.config))

        def why_not(match: Match) -> str | None:
            if is_forced:
                return None
            if not (reason := rewrites.why_not_here(match)) and (by_rule := rewrites.why_not(match)):
                return by_rule
            if reason := reason or referee.why_not(match):
                obstacles[reason] += not isinstance(match, _SMALL_STEPS)
            return reason

        self._by_use_of_cuda_graphs[bool(inductor.config.get("triton.cudagraphs"))] = inductor
        outcomes: list[patterns.Outcome] = []
        for each in _with_regions(module):
            outcomes += (own := [*patterns.rewrite(each.graph, why_not)])
            if any(outcome.rewritten for outcome in own):
                outer_products.multiply_elementwise(each.graph)
            referee.mark_winners()
            masks.keep_in_memory(each.graph)
            races.pin(each.graph)
            each.recompile()
        compiled = inductor(module, inputs)
        report.log(outcomes)  # not before: Inductor may ask Dynamo to trace the call again
        if +obstacles and not any(each.rewritten for each in outcomes):
            self._warn_once(obstacles.most_common(1)[0][0])
        return compiled

    def _warn_once(self, reason: str) -> None:
        kind = races.ON_THIS_GPU if reason.startswith(races.ON_THIS_GPU) else reason
        if kind not in self._told:
            self._told.add(kind)
            warnings.warn(
                f"fused_vendor rewrote nothing in a graph, and left it to Inductor: {reason}", stacklevel=2
            )

    def reset(self) -> None:
        """`torch.compiler.reset` calls this. Inductor then frees its CUDA graphs."""
        self._told.clear()
        races.ALLOWANCE.renew()
        while self._by_use_of_cuda_graphs:
            self._by_use_of_cuda_graphs.popitem()[1].reset()


backend = _Backend()
