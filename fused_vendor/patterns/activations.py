"""Recognises an activation, whether it is one call or a formula such as GPT-2's eight calls for GELU.

The formula is tried on test values. That is proof enough, because it may use only smooth functions: two of
those that differ anywhere also differ near any point. A clamp or a leak could hide between the test values,
so no such call is allowed.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from fused_vendor.core.activations import ACTIVATIONS, activate
from fused_vendor.patterns.spellings import argument, is_in_place, name_of
from fused_vendor.patterns.values import fixed, is_cast, is_identity, is_setting, is_tensor, traced, value_of

_BINARY: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
}
_UNARY: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name)
        for name in ("neg", "square", "reciprocal", "exp", "erf", "tanh", "sigmoid")
    },
    "silu": F.silu,
}
# Models write their constants with 8 digits or more.
_TOLERANCE = 1e-7
_LONGEST_FORMULA = 24


def _operands(node: Node) -> list[Any] | None:
    """None unless it may be part of a formula."""
    name = name_of(node)
    if not is_tensor(node):
        return None
    if name in _BINARY:
        return [argument(node), argument(node, "other")]
    return (
        [argument(node)] if name in (*_UNARY, "gelu", "relu") or is_cast(node) or is_identity(node) else None
    )


def _functions_of(x: Node) -> list[Node]:
    """In order, the calls that depend only on `x` and constants, and keep at least x's precision."""
    found, waiting = [x], set(x.users)
    while waiting and len(found) <= _LONGEST_FORMULA:
        waiting.remove(node := min(waiting))
        operands = _operands(node)
        is_function = operands and all(each in found or is_setting(each) for each in operands)
        if is_function and value_of(node).dtype in (value_of(x).dtype, torch.float32):
            found.append(node)
            waiting |= set(node.users)
    return found[1:]


def _apply(node: Node, operands: list[Any]) -> Any:
    name = name_of(node) or ""
    if name == "gelu":
        result = F.gelu(operands[0], approximate=argument(node, "approximate", "none"))
    elif name == "relu":
        result = F.relu(operands[0])
    else:
        result = (_BINARY | _UNARY).get(name, lambda x: x)(*operands)
    return operands[0].copy_(result) if is_in_place(node) else result


def activations_of(x: Node) -> dict[Node, str]:
    """Each call whose value is one of our activations of `x`, in x's dtype, and that activation's name."""
    if not (steps := _functions_of(x)):
        return {}
    points = torch.linspace(-12, 12, 193, dtype=torch.float64, device="cpu")
    expected = {name: activate(points, name) for name in ACTIVATIONS[1:] if name}
    values, found = {x: points.clone()}, {}
    settings: list[Any] = []
    for node in steps:
        operands = _operands(node) or []
        if not all(each in values or is_setting(each) for each in operands):
            continue
        if name_of(node) == "relu" and not torch.equal(values[operands[0]], points):
            continue  # its kink could lie beyond the test values
        settings += filter(is_setting, operands)
        values[node] = _apply(node, [values[each] if each in values else traced(each) for each in operands])
        for name, wanted in expected.items():
            if value_of(node).dtype == value_of(x).dtype and (values[node] - wanted).abs().max() < _TOLERANCE:
                found[node] = name
    for each in settings if found else ():
        fixed(each)
    return found
