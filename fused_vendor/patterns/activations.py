"""Recognises an activation, whether it is one call or a formula such as GPT-2's eight calls for GELU.

A formula is multiplied out, and must have exactly the activation's terms. Terms may not merge or cancel, and
no factor may be extreme, since what is equal on paper would then differ in floating point.
"""

import contextlib
import math
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import fixed, is_cast, is_identity, is_setting, is_tensor, traced, value_of

# A function's name, and the polynomial that it is given as (power of x, factor) pairs.
Curve = tuple[str, tuple[tuple[int, float], ...]]
# A sum of terms. Each is a factor times a power of x, and perhaps times one curve.
Terms = dict[tuple[int, Curve | None], float]

_X: Terms = {(1, None): 1.0}
_BINARY = ("add", "sub", "mul", "div", "pow")
_UNARY = ("neg", "square", "reciprocal", "exp", "erf", "tanh", "sigmoid", "silu", "gelu", "relu")
_LONGEST_FORMULA, _LARGEST_FACTOR = 24, 64
# Factors are compared relatively. Models write the irrational ones with 8 digits or more.
_EXACT, _EIGHT_DIGITS = 1e-14, 6e-8
_ROOT = math.sqrt(2 / math.pi)
# Each of these is x / 2 * (1 + curve).
_CURVES: dict[str, tuple[Curve, float]] = {
    "gelu": (("erf", ((1, math.sqrt(0.5)),)), _EIGHT_DIGITS),
    "gelu_tanh": (("tanh", ((1, _ROOT), (3, _ROOT * 0.044715))), _EIGHT_DIGITS),
    "quick_gelu": (("tanh", ((1, 1.702 / 2),)), _EXACT),
    "silu": (("tanh", ((1, 0.5),)), _EXACT),
}


class _Unfamiliar(Exception):
    """No activation has such a part."""


def _number(value: float) -> Terms:
    return {(0, None): value}


def _sum(first: Terms, second: Terms) -> Terms:
    if first.keys() & second.keys():
        raise _Unfamiliar
    return first | second


def _product(first: Terms, second: Terms) -> Terms:
    total: Terms = {}
    for (power, curve), factor in first.items():
        for (other_power, other_curve), other_factor in second.items():
            if curve and other_curve:
                raise _Unfamiliar
            total = _sum(total, {(power + other_power, curve or other_curve): factor * other_factor})
    return total


def _curve(name: str, inner: Terms) -> Terms:
    if any(curve for _, curve in inner):
        raise _Unfamiliar
    return {(0, (name, tuple(sorted((power, factor) for (power, _), factor in inner.items())))): 1.0}


def _step(name: str, inner: Terms) -> Terms:
    """(1 + curve) / 2, which rises from 0 to 1."""
    return _product(_number(0.5), _sum(_number(1), _curve(name, inner)))


def _sigmoid(inner: Terms) -> Terms:
    return _step("tanh", _product(_number(0.5), inner))


def _reciprocal(terms: Terms) -> Terms:
    """Of a number, or of 1 + exp."""
    if terms.keys() == {(0, None)} and terms[0, None]:
        return _number(1 / terms[0, None])
    for _, curve in terms:
        if curve and curve[0] == "exp" and terms == {(0, None): 1, (0, curve): 1}:
            return _sigmoid({(power, None): -factor for power, factor in curve[1]})
    raise _Unfamiliar


def _terms_of(node: Node, first: Terms, second: Terms) -> Terms:
    match name := name_of(node):
        case "add":
            return _sum(first, second)
        case "sub":
            return _sum(first, _product(_number(-1), second))
        case "neg":
            return _product(_number(-1), first)
        case "mul":
            return _product(first, second)
        case "div":
            return _product(first, _reciprocal(second))
        case "reciprocal":
            return _reciprocal(first)
        case "square" | "pow" if name == "square" or second == _number(2):
            return _product(first, first)
        case "pow" if second == _number(3):
            return _product(first, _product(first, first))
        case "sigmoid":
            return _sigmoid(first)
        case "silu":
            return _product(first, _sigmoid(first))
        case "gelu" if first == _X:
            (curve, inner), _ = _CURVES["gelu_tanh" if argument(node, "approximate") == "tanh" else "gelu"]
            return _product(_X, _step(curve, {(power, None): factor for power, factor in inner}))
        case "exp" | "erf" | "tanh" | "relu":
            return _curve(name, first)
    if is_cast(node) or is_identity(node):
        return first
    raise _Unfamiliar


def _activation_with(terms: Terms) -> str | None:
    if terms == _curve("relu", _X):
        return "relu"
    curve = next((each for _, each in terms if each), None)
    if not curve or terms.keys() != {(1, None), (1, curve)}:
        return None
    for name, ((function, inner), tolerance) in _CURVES.items():
        if function == curve[0] and [power for power, _ in inner] == [power for power, _ in curve[1]]:
            pairs = [
                (ours, theirs, tolerance) for (_, ours), (_, theirs) in zip(inner, curve[1], strict=True)
            ]
            pairs += [(0.5, factor, _EXACT) for factor in terms.values()]
            if all(math.isclose(ours, theirs, rel_tol=within) for ours, theirs, within in pairs):
                return name
    return None


def _operands(node: Node) -> list[Any]:
    """Empty unless it may be part of a formula."""
    if name_of(node) in _BINARY:
        return [argument(node), argument(node, "other")]
    return [argument(node)] if name_of(node) in _UNARY or is_cast(node) or is_identity(node) else []


def activations_of(x: Node) -> dict[Node, str]:
    """Each call whose value is one of our activations of `x`, in x's dtype, and that activation's name."""
    known, found, waiting, dtype = {x: _X}, {}, set(x.users), value_of(x).dtype
    settings: list[Any] = []
    while waiting and len(known) <= _LONGEST_FORMULA:
        waiting.remove(node := min(waiting))
        operands = (
            _operands(node) if is_tensor(node) and value_of(node).dtype in (dtype, torch.float32) else []
        )
        if not operands or not all(each in known or is_setting(each) for each in operands):
            continue
        given = [known[each] if each in known else _number(traced(each)) for each in operands]
        with contextlib.suppress(_Unfamiliar):
            terms = _terms_of(node, given[0], given[-1])
            if all(1 / _LARGEST_FACTOR <= abs(each) <= _LARGEST_FACTOR for each in terms.values()):
                known[node] = terms
                waiting |= set(node.users)
                settings += filter(is_setting, operands)
                if value_of(node).dtype == dtype and (name := _activation_with(terms)):
                    found[node] = name
    for each in settings if found else ():
        fixed(each)
    return found
