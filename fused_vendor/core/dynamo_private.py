"""The private names of Dynamo, torch's tracer of Python, that the package uses. Importing it takes a second.

`torch.compile` would hook every Python frame, share its caches and limits with the caller's own compiling,
and run a function as soon as it is traced. Here a trace is a plain value: guards, and a function to run.
"""

import builtins
import contextlib
import functools
import logging
import types
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unittest import mock

import torch
from torch import _guards, overrides
from torch._dynamo import convert_frame, guards, symbolic_convert, utils
from torch._dynamo.variables import torch as torch_variables
from torch.fx import Graph, GraphModule
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import _disable_current_modes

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
_HEAP_TYPE = 1 << 9  # a class that Python code made, and so can change
_tracing_state = torch_variables.tracing_state_functions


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


def _guard(captured: Any, code: types.CodeType) -> Callable[[dict[str, Any]], bool]:
    _forbid_hiding(found := captured.output_graph.guards)
    manager = _Guards(code, captured.output_graph)
    check, freed, watched = manager.guard_manager.root.check, manager.freed, manager.watched
    # Nor does it notice when a class gets another method.
    met = {each.guarded_class_weakref() for each in found if each.guarded_class_weakref}
    bases = {base for cls in met if cls and not issubclass(cls, torch.Tensor) for base in cls.__mro__}
    members = [vars(each) for each in bases if each.__flags__ & _HEAP_TYPE]
    as_traced = [*map(dict, members)]

    def holds(arguments: dict[str, Any], _alive: Any = watched) -> bool:
        try:
            return check(arguments) and not freed and members == as_traced
        except (RuntimeError, ValueError):  # a class's array was replaced, and does not compare
            return False

    return holds


@contextlib.contextmanager
def _unnoticed(aware: Collection[str]) -> Iterator[None]:
    """Code that asks whether it is being compiled takes its eager branch, unless its package is `aware`."""

    def state() -> dict[Any, Any]:
        package = _output().current_tx.f_globals.get("__name__", "").partition(".")[0]
        return _tracing_state() if package in aware else dict.fromkeys(_tracing_state(), False)

    # A trace that fails is no error, since the plain code then runs.
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    with (
        mock.patch.object(torch_variables, "tracing_state_functions", state),
        mock.patch.object(logger, "disabled", True),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def trace(
    arguments: dict[str, Any],
    convert: Callable[[GraphModule], Callable[..., Any] | None],
    changing_ints: str,
    aware: Collection[str],
    series: str | None,
) -> tuple[Callable[[dict[str, Any]], bool], Callable[..., Any] | None]:
    """Follows `function(module, *args, **kwargs)` whole, or raises. Nothing is run or changed.

    It gives a test of whether other such arguments fit, and a function that takes them by position.
    `convert` gives what is to run in the graph's place. If that is None, so is the function.
    `changing_ints` is a regular expression for the modules' attributes that are no constants.
    It serves every size, or in a `series` only the sizes that have changed among the traces of that name.
    """
    scope: dict[str, Any] = {"__name__": __name__, "__builtins__": builtins}  # Dynamo adds to it
    frame = types.FunctionType(_call.__code__.replace(co_name=series or _call.__name__), scope)
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(torch._dynamo.config, name)}
    with (
        convert_frame.compile_lock,
        _unnoticed(("torch", "fused_vendor", *aware)),
        torch._dynamo.config.patch(settings | {"assume_static_by_default": series is not None}),
        torch.compiler.config.patch(dynamic_sources=changing_ints),  # type: ignore[attr-defined]
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        _guards.tracing(None),
        utils.get_metrics_context(),
        utils.dynamo_timed("fullgraph_capture"),
    ):
        output, run = convert_frame.fullgraph_capture(frame, (), arguments), None
        if graph := output.backend_input:
            with _guards.tracing(_guards.TracingContext(graph.fake_mode)):
                scope[graph.backend_id] = convert(graph.graph_module)
            if scope[graph.backend_id]:
                run = types.FunctionType(output.graph_capture_output.bytecode, scope)
        return _guard(output.graph_capture_output, frame.__code__), run


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keeps a dispatch mode, or `torch.export`, from seeing a trace being made or tested."""
    with contextlib.ExitStack() as stack:
        while torch.compiler.is_exporting() and overrides._len_torch_function_stack():  # type: ignore[attr-defined]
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
