"""What a trace cannot show about a module's code, read from the code itself."""

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        yield from _with_nested(each) if isinstance(each, CodeType) else ()


def _versions_of(cls: type, name: str) -> list[FunctionType]:
    """The method, and those that it may reach through `super()`."""
    members = [vars(base).get(name) for base in cls.__mro__ if base is not nn.Module]
    functions = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    return [each for each in functions if inspect.isfunction(each)]


def _code_of(cls: type, name: str) -> list[CodeType]:
    return [code for function in _versions_of(cls, name) for code in _with_nested(function.__code__)]


def sees_through_stand_ins(cls: type, method: str) -> bool:
    """Whether it uses `is`, `id` or `type`, which no stand-in for a module or a tensor can answer."""
    for code in _code_of(cls, method):
        for before, step in itertools.pairwise(dis.get_instructions(code)):
            if step.opname == "IS_OP" and before.opname != "LOAD_CONST":
                return True
            if any(each.opname == "LOAD_GLOBAL" and each.argval in ("type", "id") for each in (before, step)):
                return True
    return False


def is_reading_a_class_name(frame: FrameType) -> bool:
    """Whether it is in the middle of `value.__class__.__name__`."""
    pairs = itertools.pairwise(dis.get_instructions(frame.f_code))
    names = ((step.argval, after.argval) for step, after in pairs if after.offset > frame.f_lasti)
    return next(names, None) == ("__class__", "__name__")


def possible_keywords(cls: type) -> list[str]:
    """The names that `forward` may look up in its `**kwargs`."""
    constants = [each for code in _code_of(cls, "forward") for each in code.co_consts]
    return [*dict.fromkeys(each for each in constants if isinstance(each, str) and each.isidentifier())]


def globals_named_by(cls: type) -> Iterator[tuple[dict[str, Any], str]]:
    """For the methods that `cls` itself defines: the namespace and each name that they may use in it."""
    for member in vars(cls).values():
        if inspect.isfunction(member) and inspect.isfunction(function := inspect.unwrap(member)):
            names = {name for code in _with_nested(function.__code__) for name in code.co_names}
            yield from [(function.__globals__, name) for name in names & function.__globals__.keys()]
