"""Joins the steps around our products in the graph that vLLM compiles.

This works on Dynamo's whole graph, before vLLM cuts it at each attention. A pass inside Inductor would see
one piece at a time: it could not share the rotary tables between layers, and would have to copy v to give it
the strides that the next piece was promised.

One graph serves every number of tokens, and vLLM drops its guards. So nothing here depends on a size: each op
chooses its kernel when it is called.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.fx import Graph, GraphModule, Node
from vllm.compilation.backends import VllmBackend

from fused_vendor.backends.native.after_norm import TALLEST_TILES
from fused_vendor.core.torch_private import is_erased
from fused_vendor.integrations.verdicts import Left
from fused_vendor.integrations.vllm import cache_write, logger, mixtures, norms, preference, qkv, tidying
from fused_vendor.ops.after_norm import AFTER_NORM
from fused_vendor.patterns import effects, gated, linear, norm_before
from fused_vendor.patterns.editor import our_op
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.products import product_at

# How many things of each kind were left, by the reason. Those that were not are under "".
Outcomes = dict[str, collections.Counter[str]]
_CACHE_WRITE = "the write into the cache"


def listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.items())


def why_unknown(error: AttributeError) -> str:
    return f"this vLLM's layer is not as we know it ({error})"


def _products(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if our_op(node) and product_at(node)]


def _is_packed(node: Node) -> bool:
    """Such a layer was taken for its native kernel, which the joined op must have too."""
    product = our_op(node) and product_at(node)
    return bool(product and product.format and product.format.bits == 4)


def _why_still_apart(match: Match) -> str:
    """The graph gets one op for a norm and its product even where that always makes two launches."""
    if not isinstance(match, norm_before.NormBeforeMatch):
        return ""
    format = AFTER_NORM[str(our_op(match.product))].product.format
    if not format or format.bits in TALLEST_TILES:
        return ""
    return f"before {format.bits}-bit weights a norm keeps its own launch"


def rewrite(graph: Graph, config: Any) -> Outcomes:
    outcomes: Outcomes = collections.defaultdict(collections.Counter)
    if not _products(graph):
        return outcomes
    if reason := effects.why_untouchable(graph):
        outcomes[reason]["the whole graph"] += 1
        return outcomes
    tidying.detach_sizes(graph)
    for step in (tidying.undo_flattening, norms.take_sum_apart):
        for product in _products(graph):
            step(product)

    def join(name: str, find: Callable[[Node], Match | None], nodes: Iterable[Node]) -> None:
        for node in nodes:
            try:
                match = None if is_erased(node) else find(node)
            except Exception as miss:  # finding changes nothing, so no surprise need stop the engine
                outcomes[str(miss) if isinstance(miss, (Left, NearMiss)) else f"of {miss!r}"][name] += 1
                continue
            if match and not match.changes_nothing():
                reason = match.why_unsafe() or (_is_packed(node) and preference.why_not_native(match))
                apart = _why_still_apart(match)
                outcomes[reason or match.apply() or apart][match.description()] += 1

    join("qkv", functools.partial(qkv.find, widened={}), _products(graph))
    tidying.detach_sizes(graph)  # the lookup of the rotary tables has read one
    join("gated_linear", gated.find, _products(graph))
    join("linear", linear.find, _products(graph))
    join("mixture", functools.partial(mixtures.find, config=config), [*graph.nodes])
    join("rms_norm", norms.find, [*graph.nodes])
    join("rms_norm", norm_before.find, [*graph.nodes])
    for node in [*filter(our_op, graph.nodes)]:
        try:
            if cache_write.join(node, config):
                outcomes[""][_CACHE_WRITE] += 1
        except Left as left:
            outcomes[str(left)][_CACHE_WRITE] += 1
        except AttributeError as error:  # the layer is read before the graph is changed
            outcomes[why_unknown(error)][_CACHE_WRITE] += 1
    return outcomes


def install() -> None:
    """A graph without our products, as any engine's without the flag, passes through as it is."""
    compile_graph = VllmBackend.__call__
    if getattr(compile_graph, "joins_our_ops", False):
        return

    @functools.wraps(compile_graph)
    def rewrite_and_compile(backend: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        outcomes = rewrite(module.graph, backend.vllm_config)
        if outcomes:
            module.recompile()
        if joined := outcomes.pop("", None):
            logger.info("fused_vendor joins: %s.", listed(joined))
        for reason, kinds in outcomes.items():
            logger.info("fused_vendor does not join: %s, because %s.", listed(kinds), reason)
        return compile_graph(backend, module, *args, **kwargs)

    rewrite_and_compile.joins_our_ops = True  # type: ignore[attr-defined]
    VllmBackend.__call__ = rewrite_and_compile
