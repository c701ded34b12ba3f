"""Traces one call with Dynamo, and refuses code that Dynamo would misread.

`torch.compile` would hook every Python frame, share its caches and limits with the caller's own compiling,
and run a function as soon as it is traced. Here a trace is a plain value: guards, and a function to run.
"""

import builtins
import contextlib
import dis
import inspect
import logging
import os
import random
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import _guards, overrides
from torch._dynamo import convert_frame, utils
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.misc import PythonModuleVariable
from torch.fx import GraphModule
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import _disable_current_modes

from fused_vendor.core.dynamo_private.current import output_graph
from fused_vendor.core.dynamo_private.guarding import Untraceable, guard_of, guarding_identities
from fused_vendor.core.torch_private import FAKE_TENSOR_LOGGER, function_mode_count

_SETTINGS = {
    "specialize_float": True,  # a float is a setting, and a change of one is traced again
    "automatic_dynamic_shapes": True,
    "automatic_dynamic_shapes_mark_as": "dynamic",
    # By default Dynamo saves time by overlooking these changes.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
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
_tracing_state = torch_variables.tracing_state_functions


def _call(function: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
    return function(module, *args, **kwargs)


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


@contextlib.contextmanager
def _as_in_eager(aware: Collection[str], trusted: Collection[str]) -> Iterator[None]:
    """Only `aware` packages learn that they are traced, and only `trusted` ones lose an `lru_cache`."""
    wrapper, logger = WrapperUserFunctionVariable, logging.getLogger(FAKE_TENSOR_LOGGER)
    call_wrapped, has = wrapper.call_function, PythonModuleVariable.call_obj_hasattr

    def state() -> dict[Any, Any]:
        is_aware = _package(output_graph().current_tx.f_globals.get("__name__")) in aware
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
    scope: dict[str, Any] = {"__name__": __package__, "__builtins__": builtins}  # Dynamo adds to it
    frame = types.FunctionType(_call.__code__.replace(co_name=series or _call.__name__), scope)
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(torch._dynamo.config, name)}
    aware = ("torch", "fused_vendor", *aware)
    with (
        convert_frame.compile_lock,
        guarding_identities(),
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
        return guard_of(captured, frame.__code__, [*arguments["kwargs"]]), run


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keeps the modes, such as those of `torch.export`, from seeing a trace being made or tested."""
    with contextlib.ExitStack() as stack:
        while function_mode_count():
            stack.enter_context(overrides._pop_mode_temporarily())
        stack.enter_context(_disable_current_modes())
        yield
