"""The start of every call: it picks the shortest way down that autograd, autocast and tracers allow."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from fused_vendor.backends import KERNEL_BACKENDS
from fused_vendor.build import loader
from fused_vendor.core.op import OPS, Op, Options, Tensors
from fused_vendor.core.torch_private import disable_autocast
from fused_vendor.runtime import plan_cache, torch_ops
from fused_vendor.runtime.observers import observer_of
from fused_vendor.runtime.planning import Plan, check_call, check_out_alone

Function = TypeVar("Function", bound=Callable[..., Any])

_run_plan = plan_cache.run
_is_dynamo = torch.compiler.is_dynamo_compiling
_BIND_ONLY: Any = object()  # as a back end, it makes a call return its tensors and options


@dataclass(frozen=True)
class KernelRunResult:
    """An op's result, with how it was computed.

    `fallback_reason` is the code for why `auto` passed over its first choice, if it did. `meta` holds
    `kernel`, `config`, `config_source`, `launches`, `note` and `passed_over`.
    """

    output: Any
    backend: str
    fallback_reason: str | None
    meta: dict[str, Any]


def register(op: Op[Any]) -> Callable[[Function], Function]:
    """Decorates the op's public function, which must end by passing its arguments to `call`."""

    def decorate(function: Function) -> Function:
        offered = [each.implementations().get(op.name) for each in KERNEL_BACKENDS.values()]
        op.implementations = (*op.implementations, *filter(None, offered))
        OPS[op.name] = op
        for each in op.forms():
            each.function = function
            torch_ops.define(each)
        return function

    return decorate


def bind(op: Op[Any], /, *args: Any, **kwargs: Any) -> tuple[Tensors, Options]:
    """The tensors and options that the op's public function makes of these arguments. The op does not run."""
    return op.function(*args, **kwargs | {"backend": _BIND_ONLY})


def call(
    op: Op[Any],
    tensors: Tensors,
    options: Options,
    backend: str,
    config: str | None,
    out: Tensor | None = None,
) -> Any:
    """Runs an op. It goes through torch's dispatcher, which is slower, only if that has work to do."""
    if backend is _BIND_ONLY:
        return tensors, options
    binding = None if _is_dynamo() else loader.loaded_binding
    if binding and out is None and (packed := binding.pack(tensors)):
        return _run_plan(op, tensors, options, backend, config, None, packed)
    observer = observer_of(tensors if out is None else (*tensors, out))
    if observer is None:
        return _run_plan(op, tensors, options, backend, config, out)

    if out is not None and observer != "tracer":  # what follows may work on copies, which hide an overlap
        check_out_alone(out)
        plan_cache.writes_in_place(op, tensors, out)
    tensors = torch_ops.autocast(op, tensors)
    if observer == "autocast":
        with disable_autocast():
            return _run_plan(op, tensors, options, backend, config, out)

    check_call(op, tensors, options, backend, config, out)
    may_record_out = out is not None and torch.is_grad_enabled()
    if may_record_out and any(t is not None and t.requires_grad for t in (*tensors, out)):
        raise ValueError("out cannot be used while an argument requires grad: use torch.no_grad()")
    if any([type(tensor).__name__ == "DTensor" for tensor in tensors]):
        from fused_vendor.runtime import sharding

        result = sharding.call(op, tensors, options, backend, config)
    else:
        result = torch_ops.call(op, tensors, options, backend, config)
    return result if out is None else out.copy_(result)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> KernelRunResult:
    """Runs one of this library's ops, and tells which back end and kernel it took, and why."""
    if not any(function is op.function for op in OPS.values()):
        raise TypeError(f"function must be an op such as fused_vendor.linear, got {function!r}")
    thread = threading.get_ident()
    seen: list[Plan] = []
    plan_cache.explained[thread] = seen
    try:
        output = function(*args, **kwargs)
    finally:
        plan_cache.explained.pop(thread, None)
    if not seen:
        meta = dict.fromkeys(("kernel", "config", "config_source", "launches", "note"))
        return KernelRunResult(output, "torch", "traced", {**meta, "passed_over": {}})
    plan = seen[-1]
    meta = {
        "kernel": plan.launch.kernel,
        "config": plan.config,
        "config_source": plan.config_source,
        "launches": plan.launch.launches,
        "note": plan.launch.note,
        "passed_over": {name: f"{why.reason}: {why.message}" for name, why in plan.passed_over.items()},
    }
    first_reason = next((why.reason for why in plan.passed_over.values()), None)
    return KernelRunResult(output, plan.backend, first_reason, meta)
