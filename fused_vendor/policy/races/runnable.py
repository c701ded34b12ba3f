"""Makes functions of the graphs that were cut out for a race."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate

from fused_vendor.core.op import Op
from fused_vendor.patterns.editor import our_op
from fused_vendor.policy.races.excerpts import BACKEND, pin
from fused_vendor.runtime import plan_cache, torch_ops
from fused_vendor.runtime.planning import make_plan

_NARROW = (torch.float16, torch.bfloat16)


def _copy_of(graph: Graph) -> Graph:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def new_ops(graph: Graph) -> list[Op[Any]]:
    """Ours, but for those that have won an earlier race."""
    names = [our_op(each) for each in graph.nodes if BACKEND not in each.meta]
    return [torch_ops.DEFINED[name] for name in names if name]


def _direct(op: Op[Any], once_compiled: Callable[[], None] | None) -> Callable[..., Any]:
    """Past torch's dispatcher, as an optimized block calls it."""

    def call(*arguments: Any) -> Any:
        tensors, options, backend, config = torch_ops.own_arguments(op, arguments)
        if once_compiled:
            make_plan(op, tensors, options, backend, config, None)
            once_compiled()
        return plan_cache.run(op, tensors, options, backend, config)

    call.__name__ = call.__qualname__ = op.name
    return call


def on_backend(
    graph: Graph, backend: str, *, is_direct: bool = False, once_compiled: Callable[[], None] | None = None
) -> GraphModule:
    """If the calls are direct, `once_compiled` is called between compiling a kernel and launching it."""
    graph = _copy_of(graph)
    for node in graph.nodes:
        if name := our_op(node):
            node.meta.setdefault(BACKEND, backend)
            node.target = _direct(torch_ops.DEFINED[name], once_compiled) if is_direct else node.target
    pin(graph)
    return GraphModule({}, graph)


def in_float32(graph: Graph) -> GraphModule:
    """With no rounding to 16 bits, and no kernel of ours. float64 would take seconds on a consumer card."""

    def widened(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value

    graph = _copy_of(graph)
    for node in [each for each in graph.nodes if each.op.startswith("call_")]:
        node.meta.pop(BACKEND, None)
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), widened)
        node.target = "float" if node.target in ("half", "bfloat16") else node.target
    return on_backend(graph, "torch")
