"""Names the heavy work that no pattern has recognised, so that a report does not pass over it."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import Node

from fused_vendor.patterns import experts
from fused_vendor.patterns.routing import rows_taken
from fused_vendor.patterns.spellings import argument, name_of, spelling_of
from fused_vendor.patterns.values import before_reshapes, is_tensor, order_of, value_of
from fused_vendor.runtime.torch_ops import NAMESPACE

_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
_OTHER_ATTENTION = "it has more steps than a scale, a mask and a softmax, such as sinks or a cap"


def _is_picked_from_a_stack(node: Any) -> bool:
    while order_of(node := before_reshapes(node)):
        node = argument(node)
    return bool(rows_taken(node)) and value_of(node).dim() == 3


def _is_foreign(target: Any) -> bool:
    _, is_operator, namespace = str(getattr(target, "__module__", "")).partition("torch._ops.")
    return bool(is_operator) and namespace not in ("aten", "prims", NAMESPACE)


def among(calls: Sequence[Node]) -> Iterator[tuple[Node, str, str]]:
    """Of one module's own calls: a call, what it is a part of, and why that is left."""
    products = [each for each in calls if spelling_of(each) in _PRODUCTS]
    for node in calls:
        target: Any = node.target
        is_batched = node in products and any(map(_is_picked_from_a_stack, node.all_input_nodes))
        if is_batched or spelling_of(node) == "_grouped_mm":
            yield node, "moe", experts.UNFAMILIAR
        elif name_of(node) == "softmax" and is_tensor(node) and value_of(node).dim() > 2:
            if products and products[0] < node < products[-1]:
                yield node, "attention", _OTHER_ATTENTION
        elif getattr(target, "__name__", "") == "flex_attention":
            yield node, "attention", "it is FlexAttention"
        elif _is_foreign(target):
            yield node, str(target), "it is another library's operator"
