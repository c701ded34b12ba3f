"""Keeps a plan for each signature of a call, so that only the first such call pays for planning.

A signature is all that a plan may depend on: the op, its options, and each tensor's shape and layout.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core import aliasing
from fused_vendor.core.op import Op, Options, Tensors
from fused_vendor.runtime import usage
from fused_vendor.runtime.planning import Plan, make_plan

MAX_PLANS = 4096

_float32 = torch.float32
_plans: dict[tuple[Any, ...], tuple[Callable[..., Any], usage.Record, Plan]] = {}
# For each thread that is inside `explain`, the plans that have run there.
explained: dict[int, list[Plan]] = {}


def run(
    op: Op[Any],
    tensors: Tensors,
    options: Options,
    backend: str,
    config: str | None,
    out: Tensor | None = None,
) -> Any:
    """Runs on real tensors, out of sight of autograd and tracers."""
    operands = tensors if out is None else (*tensors, out)
    try:
        key: tuple[Any, ...] = (
            op,
            options,
            backend,
            config,
            tensors[0].dtype is _float32 and torch.backends.cuda.matmul.fp32_precision,
            out is not None and writes_in_place(op, tensors, out),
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
    if explained:
        explained.get(threading.get_ident(), []).append(entry[2])
    if out is not None:
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("out must be a normal tensor outside inference_mode, got an inference tensor")
        torch.autograd.graph.increment_version(out)
    return entry[0](*operands)


def writes_in_place(op: Op[Any], tensors: Tensors, out: Tensor) -> bool:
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
