"""Notes the fused ops that run. A dispatch mode could not, since Dynamo compiles nothing under one."""

import contextlib
import threading
from typing import NamedTuple
from unittest import mock

from fused_vendor.runtime import dispatch, plan_cache


class Call(NamedTuple):
    op: str
    tensors: frozenset[str]  # the names of those that were given
    options: tuple


@contextlib.contextmanager
def fused_calls():
    """Gives a list, which receives a Call for each."""
    calls, run = [], plan_cache.run

    def noting(op, tensors, options, *rest, **named):
        given = [name for name, each in zip(op.tensor_names, tensors, strict=False) if each is not None]
        calls.append(Call(op.name, frozenset(given), options))
        return run(op, tensors, options, *rest, **named)

    with mock.patch.object(plan_cache, "run", noting), mock.patch.object(dispatch, "_run_plan", noting):
        yield calls


@contextlib.contextmanager
def plans_run():
    """Gives a list, which receives the plan of each call."""
    with mock.patch.dict(plan_cache.explained, {threading.get_ident(): (plans := [])}):
        yield plans
