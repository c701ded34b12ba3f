"""The trace that is under way, for the functions that Dynamo runs for real while it traces."""

import functools
from collections.abc import Callable
from typing import Any

from torch._dynamo import symbolic_convert
from torch.fx import Graph, GraphModule


def output_graph() -> Any:
    return symbolic_convert.InstructionTranslator.current_tx().output


def is_own_trace() -> bool:
    return output_graph().root_tx.f_globals.get("__name__") == __package__


def graph_so_far() -> Graph:
    return output_graph().graph


def before_backend(step: Callable[[GraphModule], None], unless: str) -> None:
    """Has `step` change this trace's graph before the back end gets it, unless that has this name."""
    output = output_graph()
    backend = output.compiler_fn
    if getattr(backend, "__name__", None) != unless and getattr(backend, "step", None) is not step:

        @functools.wraps(backend)
        def after_step(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
            step(module)
            return backend(module, *args, **kwargs)

        after_step.step = step  # type: ignore[attr-defined]
        output.compiler_fn = after_step
