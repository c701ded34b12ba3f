"""Keeps plans, so that few calls pay for planning.

A signature is all that a plan may depend on: the op, its options, and each tensor's shape and layout. A call
with a known signature only launches.

Calls that differ only in batch size and lengths are a family, and those of them that get the same kernel are
a variant. A call with a new signature resizes the plan of its variant, if there is one. That gives the very
launch that planning would give.
"""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core import aliasing
from fused_vendor.core.device import facts_of
from fused_vendor.core.families import HasFamilies
from fused_vendor.core.op import Op, Options, Sizes, Tensors, Variant
from fused_vendor.core.torch_private import is_stream_capturing
from fused_vendor.runtime import usage
from fused_vendor.runtime.planning import Plan, check_call, make_plan

MAX_PLANS = 4096
MAX_FAMILIES = 1024
MAX_VARIANTS = 1024

Call = tuple[Op[Any], Tensors, Options, str, str | None]  # it ends with the back end and the configuration
Entry = tuple[Callable[..., Any], usage.Record, Plan]
# What tells variants apart, and for each variant its plan and the record of each bucket that it has served.
Variants = tuple[list[Variant], dict[Hashable, tuple[Plan, dict[Hashable, usage.Record]]]]

_float32 = torch.float32
_plans: OrderedDict[Hashable, Entry] = OrderedDict()
# A family has variants of its own for each back end that it has taken.
_families: OrderedDict[Hashable, dict[Hashable, Variants]] = OrderedDict()
# For each thread that is inside `explain`, the plans that have run there.
explained: dict[int, list[Plan]] = {}
# For each thread that is inside `warm_up`, what notes its calls. They then run as plain torch.
rehearsals: dict[int, Callable[[Call], None]] = {}
# For each thread that is inside `building_ahead`, what sees a call before it is planned.
before_planning: dict[int, Callable[[Call], None]] = {}


def run(
    op: Op[Any],
    tensors: Tensors,
    options: Options,
    backend: str,
    config: str | None,
    out: Tensor | None = None,
    packed: bytes | None = None,
) -> Any:
    """Runs on real tensors, out of sight of autograd and tracers.

    `packed` is the tensors' part of the signature, if the binding has read it already.
    """
    if rehearsals and (note := rehearsals.get(threading.get_ident())):
        check_call(op, tensors, options, backend, config, out)
        note((op, tensors, options, backend, config))
        # A CUDA graph would go on replaying plain torch.
        if not (tensors[0].is_cuda and is_stream_capturing()):
            backend, config = "torch", None
    operands = tensors if out is None else (*tensors, out)
    try:
        key: tuple[Any, ...] = (
            op,
            options,
            backend,
            config,
            tensors[0].dtype is _float32 and torch.backends.cuda.matmul.fp32_precision,
            out is not None and writes_in_place(op, tensors, out),
            packed or _signatures(operands),
        )
        entry = _plans.get(key)
    except (AttributeError, RuntimeError, TypeError):
        make_plan(op, tensors, options, backend, config, out)  # its checks give the clearer error
        raise
    if entry is None:
        entry = _plans[key] = _new_entry(key[:6], tensors, out, _signatures(operands) if packed else key[6])
        if len(_plans) > MAX_PLANS:
            _drop_oldest(_plans)
    entry[1].calls += 1
    if explained:
        explained.get(threading.get_ident(), []).append(entry[2])
    if out is not None:
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("out must be a normal tensor outside inference_mode, got an inference tensor")
        torch.autograd.graph.increment_version(out)
    return entry[0](*operands)


def _signatures(operands: Tensors) -> tuple[Any, ...]:
    return tuple(
        [
            None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15, t.is_neg())
            for t in operands
        ]
    )


def _new_entry(settings: tuple[Any, ...], tensors: Tensors, out: Tensor | None, signatures: Any) -> Entry:
    op, options, backend, config, _, _ = settings
    operands = tensors if out is None else (*tensors, out)
    member = None
    if isinstance(op, HasFamilies):
        if op.hints:
            options = op.with_rounded_hints(options)
            settings = (op, options, *settings[2:])
        member = op.family(operands, [*signatures])
    family, sizes = ((settings, member[0]), member[1]) if member else (None, ())
    if family and (entry := _resized(op, operands, options, family, sizes)):
        return entry
    if see := before_planning.get(threading.get_ident()):
        check_call(op, tensors, options, backend, config, out)
        see((op, tensors, options, backend, config))
    plan = make_plan(op, tensors, options, backend, config, out)
    record = usage.record_of(op.name, tensors[0].dtype, plan, plan.bucket)
    record.misses += 1
    if family and plan.launch.resized:
        _share(plan, record, family, sizes)
    return plan.launch.run, record, plan


def _resized(
    op: Op[Any], operands: Tensors, options: Options, family: Hashable, sizes: Sizes
) -> Entry | None:
    bucket = sizes[0]
    # A copy, since another thread may add to it.
    for variants, plans in [*(_families.get(family) or _families.get((family, bucket), {})).values()]:
        if found := plans.get(tuple([variant(sizes) for variant in variants])):
            plan, records = found
            if bucket not in records:
                name = op.describe(facts_of(operands[0].device), operands, options).bucket()
                records[bucket] = usage.record_of(op.name, operands[0].dtype, plan, name)
            return plan.launch.resized(sizes, operands), records[bucket], plan  # type: ignore[misc]
    return None


def _share(plan: Plan, record: usage.Record, family: Hashable, sizes: Sizes) -> None:
    backends = _families.setdefault((family, sizes[0]) if plan.is_by_bucket else family, {})
    if len(_families) > MAX_FAMILIES:
        _drop_oldest(_families)
    if (asked := (plan.backend, *plan.passed_over)) not in backends:
        backends[asked] = [variant for make in plan.variants if (variant := make())], {}
    variants, plans = backends[asked]
    if len(plans) >= MAX_VARIANTS:
        plans.clear()
    plans[tuple([variant(sizes) for variant in variants])] = plan, {sizes[0]: record}


def _drop_oldest(cache: OrderedDict[Hashable, Any]) -> None:
    """Freeing one entry for each new one keeps Python's garbage collector from running."""
    with contextlib.suppress(KeyError):  # another thread has emptied it
        cache.popitem(last=False)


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
    _families.clear()
