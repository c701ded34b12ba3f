"""What a rewrite must beat. Under Inductor that is the least that Inductor could make of the same calls.

Compiling them would take longer than the races may, and would miss what Inductor fuses with their neighbours.
So they count as their library calls, and at most one pass over memory. All else is taken to be free.
"""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fused_vendor.core.layouts import VECTOR_BYTES
from fused_vendor.core.torch_private import inductor_setting
from fused_vendor.patterns import replay
from fused_vendor.patterns.spellings import name_of
from fused_vendor.patterns.values import is_cast, is_reshape, order_of, tensors_of
from fused_vendor.runtime.torch_ops import NAMESPACE

_PRODUCTS = ("linear", "addmm", "matmul", "grouped_mm")
# With these, Inductor writes products of its own or joins weights, so its library calls set no bound.
_BEYOND_LIBRARIES = ("max_autotune", "max_autotune_gemm", "coordinate_descent_tuning", "freezing")


class Rival(enum.Enum):
    EAGER = "torch's own calls"
    INDUCTOR = "the best that Inductor could do"
    INDUCTOR_GRAPHED = "the best that Inductor could do in a CUDA graph"
    INDUCTOR_TUNING = "Inductor's own products"

    @classmethod
    def under_inductor(cls, options: Mapping[str, Any]) -> "Rival":
        if any(options.get(name, inductor_setting(name)) for name in _BEYOND_LIBRARIES):
            return cls.INDUCTOR_TUNING
        is_graphed = options.get("triton.cudagraphs", inductor_setting("triton.cudagraphs"))
        return cls.INDUCTOR_GRAPHED if is_graphed else cls.INDUCTOR


def is_library_call(node: Node) -> bool:
    return name_of(node) in (*_PRODUCTS, "sdpa") or getattr(node.target, "namespace", None) == NAMESPACE


def _is_view(node: Node) -> bool:
    return bool(is_reshape(node) or order_of(node))


def _must_be_stored(node: Node) -> bool:
    return all(
        _must_be_stored(each) if _is_view(each) else is_library_call(each) or each.op == "output"
        for each in node.users
    )


def needs_a_pass(calls: Sequence[Node], ends: Sequence[Node]) -> bool:
    """Whether the steps after the last library call need a kernel. cuBLAS can add by itself."""
    last = max(filter(is_library_call, calls), default=None)
    steps = [
        each for each in calls if (last is None or each > last) and not (_is_view(each) or is_cast(each))
    ]
    return any(name_of(each) != "add" for each in steps) and all(map(_must_be_stored, ends))


def why_no_bound(rival: Rival, calls: Sequence[Node], has_pass: bool) -> str | None:
    if rival is Rival.INDUCTOR_TUNING:
        return "Inductor may write products of its own, which would take too long to compile"
    if not (has_pass or any(map(is_library_call, calls))):
        return "Inductor may need no launch for it"
    if any(name_of(each) == "softmax" for each in calls):
        return "Inductor may make SDPA of it"
    results = [tensors_of(each)[0] for each in calls if name_of(each) in ("linear", "addmm")]
    if any(isinstance(n := each.shape[-1], int) and n * each.itemsize % VECTOR_BYTES for each in results):
        return "Inductor may pad its unaligned rows"
    return None


def _as_passed(operand: Any, name: str | None, dtype: torch.dtype) -> Any:
    """Inductor casts an operand, and makes a mask additive, in the kernel that writes it."""
    if not isinstance(operand, Tensor) or name is None:
        return operand
    if name == "sdpa" and operand.dtype == torch.bool:
        *leading, keys = operand.shape
        padded = operand.new_zeros((*leading, -(-keys // 16) * 16), dtype=dtype)
        return padded[..., :keys].masked_fill_(~operand, -math.inf)
    return operand.to(dtype) if operand.is_floating_point() else operand


def _one_pass(products: Sequence[Tensor], result: Tensor) -> Callable[[], Any]:
    """It reads at most two results' worth, as a gate does."""
    size = result.numel()
    parts = [part for each in products if each.numel() % size == 0 for part in each.reshape(-1, size)]
    return partial(torch.mul, *parts[:2]) if len(parts) > 1 else partial(torch.neg, result)


def _bound(node: Node, values: Mapping[Node, Any]) -> Callable[[], Any]:
    name, dtype = name_of(node), getattr(values[node], "dtype", torch.float32)
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: _as_passed(values[each], name, dtype))
    call = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    return partial(call, *args, **kwargs)


def least_work(graph: Graph, operands: Sequence[Any], has_pass: bool) -> Callable[[], Any]:
    """It runs the graph once, to have the operands of its library calls."""
    values = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in graph.nodes:
        if node.op.startswith("call_"):
            values[node] = replay.call(node, values.__getitem__)
    steps = [_bound(each, values) for each in values if is_library_call(each)]
    if has_pass:
        products = [values[each] for each in values if name_of(each) in ("linear", "addmm")]
        steps.append(_one_pass(products, values[graph.output_node().all_input_nodes[0]]))
    return lambda: [step() for step in steps]
