"""Decides whether a layer computes what an op does, and notices when that may have changed.

A check never sees the layer. It runs the layer's code on a stand-in that knows only some facts about it, and
is run again with one more fact each time that the code asks for one. So its verdict depends on those facts
alone, which are all that the code reads, whatever their names. A later call reads them again and finds the
verdict in a cache. torch.compile follows those reads, and guards them.
"""

import enum
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fused_vendor.core.torch_private import TRACING_TENSOR_TYPES, assume_constant_result, has_global_hooks

# Any other subclass, such as a quantised weight, has its own idea of what a product is.
_PLAIN_TYPES = (Tensor, nn.Parameter, *TRACING_TENSOR_TYPES)
_CONSTANTS = (FunctionType, BuiltinFunctionType, torch.dtype, enum.Enum)
_MISSING = object()
_PATIENCE_S = 60  # code that compiles would wait for ever for the compiler that is tracing us
_is_dynamo = torch.compiler.is_dynamo_compiling


class Left(Exception):
    """A check raises it with the reason why the layer is left to its library."""


class _Unread(BaseException):
    """It is no Exception, so that the library's code does not catch it."""


class Facts(dict[str, Any]):
    """By path: "" is the layer, and ".act_fn.forward" is a method of one of its children."""

    def __missing__(self, path: str) -> Any:
        raise _Unread(path)


Check = Callable[[Facts], str]
# An inquiry's number, and the owner, name and path of the fact that it needs. Or -1, a reason, a finding.
Step = tuple[int, str, str, str]
_inquiries: dict[int, tuple[Check, Facts]] = {}


def is_plain(tensor: Any) -> bool:
    return type(tensor) in _PLAIN_TYPES and tensor.layout == torch.strided and not tensor.is_nested


def class_of(layer: Any) -> Any:
    """The library's own class, also while the layer is optimized."""
    return getattr(type(layer), "_unfused_class", type(layer))


def _number(value: Any) -> Any:
    """A tracer may have made a symbol of it."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)


def _fact(value: Any) -> Any:
    """A constant that holds no instance. It is the value itself, or a tuple that starts with its kind."""
    cls = type(value)
    if value is None or cls is bool or cls is str:
        return value
    if cls is int or cls is float:
        return _number(value) if _is_dynamo() else value
    if cls in _PLAIN_TYPES and value.layout == torch.strided:
        is_traced = cls in TRACING_TENSOR_TYPES or _is_dynamo()
        return (
            "tensor",
            value.dtype,
            (*[_number(each) for each in value.shape],) if is_traced else value.shape,
        )
    if cls is tuple or cls is list:
        return "tuple", *[_fact(each) for each in value]
    if issubclass(cls, nn.Module):
        own = value.__dict__
        hooks = len(own["_forward_hooks"]) + len(own["_forward_pre_hooks"])
        hooks += len(own["_backward_hooks"]) + len(own["_backward_pre_hooks"])
        return "hooked" if hooks or has_global_hooks() else "object", class_of(value)
    if value is _MISSING:
        return ("missing",)
    if issubclass(cls, _CONSTANTS):
        return value
    if cls is functools.partial:
        return "partial", _fact(value.func), _fact(value.args), _fact([*value.keywords.items()])
    return "object", cls


def _run_apart(check: Check, facts: Facts) -> str:
    """In a new thread, where no tracer, mode or autocast of the caller's is active."""
    outcome: Future[str] = Future()

    def run() -> None:
        try:
            outcome.set_result(check(facts))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(_PATIENCE_S)


def _inquire(check: Check, facts: Facts) -> Step:
    try:
        return -1, "", _run_apart(check, facts), ""
    except _Unread as unread:
        owner_path, name = str(unread).rsplit(".", 1)
        _inquiries[id(facts)] = check, facts
        return id(facts), owner_path, name, str(unread)
    except Left as left:
        return -1, str(left), "", ""
    except Exception as error:
        return -1, f"its own code could not be checked ({type(error).__name__}: {error})", "", ""


_steps: dict[tuple[Any, Any], Step] = {}


@assume_constant_result
def _step(after: Any, path: str, fact: Any) -> Step:
    """What follows from one more fact. `after` is an inquiry's number, or at first the check."""
    if (step := _steps.get((after, fact))) is None:
        check, facts = _inquiries[after] if path else (after, {})
        step = _steps[after, fact] = _inquire(check, Facts({**facts, path: fact}))
    return step


def verdict(check: Check, layer: Any) -> tuple[str, str, dict[str, Any]]:
    """Why the layer is left, or else "" and what the check found. Then the values that were read, by path."""
    values, cls = {"": layer}, class_of(layer)
    number, owner_path, name, path = _step(check, "", ("object", cls))
    while number >= 0:
        owner = values[owner_path]
        if path == ".forward":  # whatever wraps it on the instance has called us
            fact = "method", cls.forward
        elif type(value := getattr(owner, name, _MISSING)) is MethodType and value.__self__ is owner:
            fact = "method", value.__func__
        else:
            values[path], fact = value, _fact(value)
        number, owner_path, name, path = _step(number, path, fact)
    return owner_path, name, values
