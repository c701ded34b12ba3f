"""The private names of Dynamo, torch's tracer of Python, that the package uses. Importing it takes a second.

`torch.compile` would hook every Python frame, share its caches and limits with the caller's own compiling,
and run a function as soon as it is traced. Here a trace is a plain value: guards, and a function to run.
"""

import builtins
import contextlib
import dis
import functools
import inspect
import logging
import os
import random
import sys
import types
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import _guards, overrides
from torch._dynamo import convert_frame, guards, symbolic_convert, utils
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.misc import PythonModuleVariable
from torch.fx import Graph, GraphModule
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import _disable_current_modes

from fused_vendor.core.torch_private import FAKE_TENSOR_LOGGER, function_mode_count

_SETTINGS = {
    "specialize_float": True,  # a float is a setting, and a change of one is traced again
    "automatic_dynamic_shapes": True,
    "automatic_dynamic_shapes_mark_as": "dynamic",
    # By default Dynamo saves time by overlooking these changes.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    # These would run something else than the code says.
    "rewrite_assert_with_torch_assert": False,
    "trace_numpy": False,
    "enable_dynamo_decompositions": False,
    # These cost each call time.
    "use_lazy_graph_module": False,
    "record_runtime_overhead": False,
}
# Dynamo drops a part of what these do, or does not notice when their answer changes.
_MISREAD = {"move_to_end", "record_function", "random", "shuffle", "vars", "__dict__", "_base"}
_HANDLERS = ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH")
_PYTHONS_OWN = ("<frozen", os.path.dirname(os.__file__))
_HEAP_TYPE = 1 << 9  # a class that Python code made, and so can change
_tracing_state = torch_variables.tracing_state_functions


class Untraceable(Exception):
    """Dynamo could follow the code, but the result would not do all that the code does."""


def _call(function: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
    return function(module, *args, **kwargs)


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


def _guard(captured: Any, code: types.CodeType, keywords: list[str]) -> Callable[[dict[str, Any]], bool]:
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


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


@contextlib.contextmanager
def _as_in_eager(aware: Collection[str], trusted: Collection[str]) -> Iterator[None]:
    """Only `aware` packages learn that they are traced, and only `trusted` ones lose an `lru_cache`."""
    wrapper, logger = WrapperUserFunctionVariable, logging.getLogger(FAKE_TENSOR_LOGGER)
    call_wrapped, has = wrapper.call_function, PythonModuleVariable.call_obj_hasattr

    def state() -> dict[Any, Any]:
        is_aware = _package(_output().current_tx.f_globals.get("__name__")) in aware
        return _tracing_state() if is_aware else dict.fromkeys(_tracing_state(), False)

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            hasattr(cached := function.wrapper_obj, "cache_info")
            and _package(cached.__module__) not in trusted
        ):
            raise Untraceable(f"a trace would bypass the cache of {cached.__name__}")
        return call_wrapped(function, *args, **kwargs)

    def has_attribute(module: Any, tx: Any, name: str) -> Any:
        if not (hasattr(module.value, name) or _package(module.value.__name__) in trusted):
            raise Untraceable(f"no guard would notice if {module.value.__name__} got a {name}")
        return has(module, tx, name)

    with (
        mock.patch.object(PythonModuleVariable, "call_obj_hasattr", has_attribute),
        mock.patch.object(torch_variables, "tracing_state_functions", state),
        mock.patch.object(wrapper, "call_function", call),
        mock.patch.object(logger, "disabled", True),  # a failure is no error: the plain code then runs
        warnings.catch_warnings(),
        contextlib.ExitStack() as afterwards,
    ):
        afterwards.callback(random.setstate, random.getstate())
        warnings.simplefilter("ignore")
        yield


def _refuse_what_is_misread(codes: Collection[types.CodeType], trusted: Collection[str]) -> None:
    folders = [
        f"{Path(inspect.getfile(sys.modules[each])).parent}/" for each in trusted if each in sys.modules
    ]
    for code in {*codes}:
        file = code.co_filename
        if file.startswith((*folders,)) or (file.startswith(_PYTHONS_OWN) and "-packages" not in file):
            continue
        if misread := _MISREAD.intersection(code.co_names):
            raise Untraceable(f"{code.co_name} uses {min(misread)}")
        # A graph's error would pass the handler by, and no guard notices that an error no longer occurs.
        if any(each.opname in _HANDLERS for each in dis.get_instructions(code)):
            raise Untraceable(f"{code.co_name} has a `try` or a `with`")


def trace(
    arguments: dict[str, Any],
    convert: Callable[[GraphModule], Callable[..., Any] | None],
    *,
    changing_ints: str,
    aware: Collection[str],
    trusted: Collection[str],
    series: str | None,
) -> tuple[Callable[[dict[str, Any]], bool], Callable[..., Any] | None]:
    """Follows `function(module, *args, **kwargs)` whole, or raises. Nothing is run or changed.

    It gives a test of whether other such arguments fit, and a function that takes them by position.
    `convert` gives what is to run in the graph's place. If that is None, so is the function.
    `changing_ints` is a regular expression for the modules' attributes that are no constants.
    The trace serves every size, or in a `series` only the sizes that have changed among those of that name.
    """
    scope: dict[str, Any] = {"__name__": __name__, "__builtins__": builtins}  # Dynamo adds to it
    frame = types.FunctionType(_call.__code__.replace(co_name=series or _call.__name__), scope)
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(torch._dynamo.config, name)}
    aware = ("torch", "fused_vendor", *aware)
    with (
        convert_frame.compile_lock,
        _as_in_eager(aware, trusted := (*aware, *trusted)),
        torch._dynamo.config.patch(settings | {"assume_static_by_default": series is not None}),
        torch.compiler.config.patch(dynamic_sources=changing_ints),  # type: ignore[attr-defined]
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        _guards.tracing(None),
        utils.get_metrics_context(),
        utils.dynamo_timed("fullgraph_capture"),
    ):
        output, run = convert_frame.fullgraph_capture(frame, (), arguments), None
        captured = output.graph_capture_output
        _refuse_what_is_misread(captured.traced_code, trusted)
        if graph := output.backend_input:
            with _guards.tracing(_guards.TracingContext(graph.fake_mode)):
                scope[graph.backend_id] = convert(graph.graph_module)
            run = scope[graph.backend_id] and types.FunctionType(captured.bytecode, scope)
        return _guard(captured, frame.__code__, [*arguments["kwargs"]]), run


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keeps the modes, such as those of `torch.export`, from seeing a trace being made or tested."""
    with contextlib.ExitStack() as stack:
        while function_mode_count():
            stack.enter_context(overrides._pop_mode_temporarily())
        stack.enter_context(_disable_current_modes())
        yield


# The rest is for functions that Dynamo runs for real while it traces.


def _output() -> Any:
    return symbolic_convert.InstructionTranslator.current_tx().output


def is_own_trace() -> bool:
    return _output().root_tx.f_globals.get("__name__") == __name__


def graph_so_far() -> Graph:
    return _output().graph


def before_backend(step: Callable[[GraphModule], None], unless: str) -> None:
    """Has `step` change this trace's graph before the back end gets it, unless that has this name."""
    output = _output()
    backend = output.compiler_fn
    if getattr(backend, "__name__", None) != unless and getattr(backend, "step", None) is not step:

        @functools.wraps(backend)
        def after_step(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
            step(module)
            return backend(module, *args, **kwargs)

        after_step.step = step  # type: ignore[attr-defined]
        output.compiler_fn = after_step
