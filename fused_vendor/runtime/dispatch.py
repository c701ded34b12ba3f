"""The path of every call: find the plan for its signature, and run it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from fused_vendor.core import aliasing
from fused_vendor.core.op import OPS, Op, Options, Tensors
from fused_vendor.runtime import torch_ops, usage
from fused_vendor.runtime.planning import Plan, check_out_alone, make_plan

MAX_PLANS = 4096

_Tensor = torch.Tensor
_Parameter = torch.nn.Parameter
_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_is_autocasting = torch._C._is_any_autocast_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing

_plans: dict[tuple[Any, ...], tuple[Callable[..., Any], usage.Record, Plan]] = {}
# The plans that ran under each thread's `explain`.
_observers: dict[int, list[Plan]] = {}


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


def register(op: Op[Any], function: Callable[..., Any]) -> None:
    op.function = function
    OPS[op.name] = op
    torch_ops.define(op, _run_unobserved)


def call(
    op: Op[Any],
    tensors: Tensors,
    options: Options,
    backend: str,
    config: str | None,
    out: torch.Tensor | None = None,
) -> Any:
    """Runs an op. It goes through torch's dispatcher, which is slower, only if that has work to do."""
    if _is_compiling() or _dispatch_modes() or _is_transforming():
        return torch_ops.call(op, tensors, options, backend, config, out)
    is_observed = _is_tracing() or forward_ad._current_level >= 0
    grad = _is_grad_enabled()
    for t in tensors if out is None else (*tensors, out):
        if t is not None:
            if type(t) is not _Tensor and type(t) is not _Parameter:
                return torch_ops.call(op, tensors, options, backend, config, out)
            if grad and t.requires_grad:
                is_observed = True
    if not (is_observed or _is_autocasting()):
        return _run_unobserved(op, tensors, options, backend, config, out)

    if out is not None:  # what follows may work on copies, which would hide an overlap
        check_out_alone(out)
        _writes_in_place(op, tensors, out)
    if is_observed:
        return torch_ops.call(op, tensors, options, backend, config, out)
    tensors = torch_ops.autocast(op, tensors)
    with torch._C._DisableAutocast():
        return _run_unobserved(op, tensors, options, backend, config, out)


def _run_unobserved(
    op: Op[Any],
    tensors: Tensors,
    options: Options,
    backend: str,
    config: str | None,
    out: torch.Tensor | None = None,
) -> Any:
    """Runs on real tensors, out of sight of autograd and tracers."""
    operands = tensors if out is None else (*tensors, out)
    try:
        key: tuple[Any, ...] = (
            op,
            options,
            backend,
            config,
            tensors[0].dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision,
            out is not None and _writes_in_place(op, tensors, out),
            *[
                None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15, t.is_neg())
                for t in operands
            ],
        )
        entry = _plans.get(key)
    except (AttributeError, RuntimeError, TypeError):
        make_plan(op, tensors, options, backend, config, out)  # its checks give the clearer error
        raise
    if entry is None:
        plan = make_plan(op, tensors, options, backend, config, out)
        entry = (plan.launch.run, usage.note_miss(op.name, tensors[0].dtype, plan), plan)
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        _plans[key] = entry
    entry[1].calls += 1
    if _observers:
        _observers.get(threading.get_ident(), []).append(entry[2])
    if out is not None:
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("out must be a normal tensor outside inference_mode, got an inference tensor")
        torch.autograd.graph.increment_version(out)
    return entry[0](*operands)


def _writes_in_place(op: Op[Any], tensors: Tensors, out: torch.Tensor) -> bool:
    """Whether `out` is the residual. Any other overlap with an input is an error."""
    in_place = False
    storage = out.untyped_storage()
    start = storage.data_ptr()
    end = start + storage.nbytes()
    for name, tensor in zip(op.tensor_names, tensors, strict=True):
        if tensor is None or out.is_meta:
            continue
        other = tensor.untyped_storage()
        if (other_start := other.data_ptr()) >= end or other_start + other.nbytes() <= start:
            continue
        if name == "residual" and (tensor is out or aliasing.same_elements(out, tensor)):
            in_place = True
        elif aliasing.may_overlap(out, tensor):
            allowed = ", unless it is the very same view" if name == "residual" else ""
            raise ValueError(f"out must not overlap {name}{allowed}")
    return in_place


def forget_plans() -> None:
    _plans.clear()


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> KernelRunResult:
    """Runs one of this library's ops, and tells which back end and kernel it took, and why."""
    if not any(function is op.function for op in OPS.values()):
        raise TypeError(f"function must be an op such as fused_vendor.linear, got {function!r}")
    thread = threading.get_ident()
    seen: list[Plan] = []
    _observers[thread] = seen
    try:
        output = function(*args, **kwargs)
    finally:
        _observers.pop(thread, None)
    if not seen:
        meta = dict.fromkeys(("kernel", "config", "config_source", "launches", "note"))
        return KernelRunResult(output, "torch", "traced", {**meta, "passed_over": {}})
    plan = seen[-1]
    return KernelRunResult(
        output,
        plan.backend,
        next((decline.reason for decline in plan.passed_over.values()), None),
        {
            "kernel": plan.launch.kernel,
            "config": plan.config,
            "config_source": plan.config_source,
            "launches": plan.launch.launches,
            "note": plan.launch.note,
            "passed_over": {name: f"{why.reason}: {why.message}" for name, why in plan.passed_over.items()},
        },
    )
