"""Turns the forms of an argument that torch takes into the one form that checks, plans and kernels see.

Options become plain Python values here, before the plan cache is asked. Its keys cannot tell 1 from 1.0 or
True, so a later check would pass or fail by what happened to be cached.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core.checks import is_dense


def _unwrapped(name: str, value: Any) -> Any:
    """What a NumPy scalar or a tensor of one element holds. Anything else is returned as it is."""
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise TypeError(f"{name} must not require grad, since it is read as a constant")
        return value.item() if value.numel() == 1 and not value.is_meta else value
    if getattr(value, "ndim", None) != 0:
        return value
    # torch.compile cannot trace item() on a NumPy integer.
    return (torch.as_tensor(value) if torch.compiler.is_compiling() else value).item()


def number(name: str, value: Any, wanted: str = "a number") -> float:
    if type(value) is float:
        return value
    value = _unwrapped(name, value)
    if not isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"{name} must be {wanted}, got {type(value).__name__}")
    return float(value)


def symbolic_integer(name: str, value: Any) -> Any:
    """An int, or under a tracer the symbol that stands for one."""
    value = _unwrapped(name, value)
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return value


def integer(name: str, value: Any, least: int | None = None) -> int:
    if type(value) is not int:
        value = symbolic_integer(name, value)
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return operator.index(value)  # the registered operators take no symbolic sizes as options


def flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if not isinstance(truth := _unwrapped(name, value), bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return truth


def may_broadcast(bias: Any) -> bool:
    """Whether it is a tensor, but not the usual vector. Every call asks, and isinstance() is slow."""
    try:
        return bias.numel() == 1 or bias.ndim != 1
    except AttributeError:
        return False


def bias_vector(bias: Any, x: Any, weight: Any = None) -> Any:
    """A bias such as [1, N], [1] or [] as a view [N]. Any other is left for the op's check to judge.

    N is the number of the weight's rows or, with no weight, x's width.
    """
    if bias is None or not may_broadcast(bias):
        return bias
    sized = x if weight is None else weight
    if not all([isinstance(each, Tensor) for each in (bias, x, sized)]) or sized.dim() == 0:
        return bias
    if not (is_dense(bias) and is_dense(sized)) or bias.dim() > max(2, x.dim()):
        return bias
    width = sized.shape[-1 if weight is None else 0]
    if any([size != 1 for size in bias.shape[:-1]]) or (bias.numel() != width and bias.numel() != 1):
        return bias
    return bias.reshape(bias.numel()).expand(width)
