"""A verdict rests on the layer's attributes, so a user's own code in it must depend on nothing else."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fused_vendor.integrations.verdicts import Left

_LIBRARIES = ("torch", "transformers", "torchao", "compressed_tensors", "fused_vendor", "math")
_BUILTINS = {"super", "isinstance", "getattr", "hasattr", "len", "range", "int", "float", "min", "max", "zip"}


def _is_a_librarys(value: Any) -> bool:
    if isinstance(value, FunctionType):  # a decorator copies `__module__`
        home = value.__globals__.get("__name__")
    else:
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(home).partition(".")[0] in _LIBRARIES and (callable(value) or isinstance(value, ModuleType))


def _global_names(code: CodeType) -> Iterator[str]:
    for each in dis.get_instructions(code):
        if each.opname.endswith("_GLOBAL") or each.opname == "IMPORT_NAME":
            yield each.argval
        elif isinstance(each.argval, CodeType):
            yield from _global_names(each.argval)


def _used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name in _global_names(function.__code__):
        if name in function.__globals__ or name not in _BUILTINS:
            yield name, function.__globals__.get(name)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name == "__class__":  # for `super`
            inherited = [vars(each).get(function.__name__) for each in cell.cell_contents.__mro__]
            yield from [(name, each) for each in inherited if each]
        else:
            yield name, cell.cell_contents


def require_self_contained(function: Any) -> None:
    """Before it is run: a global or a closure's variable could change later, or record the call."""
    waiting, seen = [each for each in (function, inspect.unwrap(function)) if inspect.isfunction(each)], set()
    while waiting:
        if (function := waiting.pop()) in seen or _is_a_librarys(function):
            continue
        seen.add(function)
        for name, value in _used_by(function):
            if isinstance(value, FunctionType):
                waiting.append(value)
            elif not _is_a_librarys(value):
                raise Left(f"its {function.__name__} uses {name}, which is no part of the layer")
