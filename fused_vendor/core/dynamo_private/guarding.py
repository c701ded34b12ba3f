"""Makes the test of whether a trace fits a call: Dynamo's guards, and those that it leaves out."""

import contextlib
import functools
import os
import types
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._dynamo import guards
from torch._dynamo.variables.builder import VariableBuilder

_HEAP_TYPE = 1 << 9  # a class that Python code made, and so can change
_MODULES_OWN = {"__dict__", *vars(torch.nn.Module())}  # many, and never shared
_GUARDED_OR_FIXED = (torch.Tensor, type, types.FunctionType, types.ModuleType, tuple)


class Untraceable(Exception):
    """Dynamo could follow the code, but the result would not do all that the code does."""


def _stays_apart(builder: Any, guard: Any) -> None:
    """Dynamo's test that no two tensors are one object only compares addresses, so it takes anything."""
    manager = builder.get_guard_manager(guard)
    if isinstance(manager, guards.DictGuardManager):  # it takes no such test, so Python must fetch the dict
        fetch = eval(f"lambda L: {guard.name}", {**guards._get_closure_vars(), **builder.scope})
        kind = guards.GuardManagerType.GUARD_MANAGER
        manager = builder.guard_manager.root.lambda_manager(fetch, guard.name, None, kind)
    builder.no_tensor_aliasing_names.append(guard.name)
    builder.no_tensor_aliasing_guard_managers.append(manager)


def guarding_identities() -> Any:
    """While tracing. Dynamo misses two objects becoming one, and one unbound C method replacing another."""
    build = VariableBuilder.__call__

    def build_and_guard(builder: Any, value: Any) -> Any:
        tracked = builder.tx.output.side_effects
        is_new, variable = value not in tracked, build(builder, value)
        is_table = getattr(builder.source, "member", None) in _MODULES_OWN
        if isinstance(value, (types.MethodDescriptorType, types.WrapperDescriptorType)):
            builder.install_guards(guards.GuardBuilder.ID_MATCH)
        elif is_new and value in tracked and not (is_table or isinstance(value, _GUARDED_OR_FIXED)):
            builder.install_guards(_stays_apart)
        return variable

    return mock.patch.object(VariableBuilder, "__call__", build_and_guard)


class _Guards(guards.CheckFunctionManager):
    """Dynamo knows some objects by their address, which another may get once they are freed."""

    def __init__(self, *args: Any) -> None:
        self.freed: list[Any] = []
        self.watched: list[Any] = []
        super().__init__(*args)

    def id_ref(self, obj: object, obj_str: str) -> int:
        with contextlib.suppress(TypeError):
            self.watched.append(weakref.ref(obj, self.freed.append))
        return id(obj)


def _forbid_hiding(found: Any) -> None:
    """Dynamo does not notice when an instance's own attribute comes to hide a parameter or a child."""
    for source in {each.originating_source for each in found}:
        table = getattr(source, "base", None)
        is_member = getattr(table, "member", None) in ("_parameters", "_buffers", "_modules")
        if is_member and isinstance(name := getattr(source, "index", None), str):
            absent = functools.partial(guards.GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
            found.add(table.base.make_guard(absent))  # type: ignore[union-attr]


def guard_of(captured: Any, code: types.CodeType, keywords: list[str]) -> Callable[[dict[str, Any]], bool]:
    """It adds what Dynamo leaves out: a class's members, the environment and the order of keywords."""
    _forbid_hiding(found := captured.output_graph.guards)
    manager = _Guards(code, captured.output_graph)
    check, freed, watched = manager.guard_manager.root.check, manager.freed, manager.watched
    met = {each.guarded_class_weakref() for each in found if each.guarded_class_weakref}
    names = {name for each in captured.traced_code for name in each.co_names}
    if deque in met:  # Dynamo forgets its `maxlen`
        raise Untraceable("it uses a deque")
    bases = {base for cls in met if cls and not issubclass(cls, torch.Tensor) for base in cls.__mro__}
    tables: list[Any] = [vars(each) for each in bases if each.__flags__ & _HEAP_TYPE]
    tables += [os.environ._data] if names & {"environ", "getenv"} else []  # type: ignore[attr-defined]
    as_traced = [*map(dict, tables)]

    def holds(arguments: dict[str, Any], _alive: Any = watched) -> bool:
        try:
            return (
                check(arguments) and not freed and tables == as_traced and [*arguments["kwargs"]] == keywords
            )
        except (RuntimeError, ValueError):  # a class's array was replaced, and does not compare
            return False

    return holds
