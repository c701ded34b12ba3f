"""Builds, ahead of any request, the kernels that a model's calls can need at other sizes."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from fused_vendor import build
from fused_vendor.backends import KERNEL_BACKENDS
from fused_vendor.core.device import DeviceFacts, facts_of
from fused_vendor.core.families import FamiliesByRows
from fused_vendor.core.op import Op, Options, Tensors, rewritten
from fused_vendor.core.reasons import BackendError
from fused_vendor.core.traits import ChainedOp, stages_of
from fused_vendor.models.other_sizes import at_every_size, on_meta, with_every_hint
from fused_vendor.runtime import plan_cache
from fused_vendor.runtime.plan_cache import Call
from fused_vendor.runtime.planning import rewrites_of, stage_configs
from fused_vendor.runtime.selection import Choice, choose_auto, choose_named


def _problem_of(op: Op[Any], tensors: Tensors, options: Options, device: DeviceFacts) -> Any:
    return op.describe(device, rewritten(tensors, rewrites_of(op, tensors, options)), options)


def _choices(call: Call, device: DeviceFacts) -> Iterator[tuple[Any, Choice]]:
    """What each stage of the call would run on, and its problem, at every size."""
    op, tensors, given, backend, config = call
    sizes = at_every_size(op, tensors) if backend != "torch" else ()
    for resized, options in itertools.product(sizes, with_every_hint(op, given)):
        if 0 in op.result_shape(*resized, *options):
            continue
        problem = _problem_of(op, resized, options, device)
        stages = stages_of(op, problem)
        for (stage_op, stage), pinned in zip(stages, stage_configs(config, len(stages)), strict=True):
            try:
                outcomes = (
                    choose_auto(stage_op, stage)
                    if backend == "auto"
                    else [("", choose_named(stage_op, stage, backend, pinned))]
                )
            except BackendError:
                continue
            yield from itertools.islice(
                ((stage, each) for _, each in outcomes if isinstance(each, Choice)), 1
            )


def rehearse(model: Callable[..., Any], *args: Any, **kwargs: Any) -> list[tuple[Call, torch.device]]:
    """Runs the model with our ops as plain torch, and gives each distinct call, with its tensors on meta."""
    calls: dict[Any, tuple[Call, torch.device]] = {}

    def note(call: Call) -> None:
        op, tensors, *rest = call
        copies = tuple(None if each is None else on_meta(each, each.shape) for each in tensors)
        layouts = [
            each if each is None else (each.shape, each.stride(), each.dtype, each.storage_offset())
            for each in copies
        ]
        calls[(op, tensors[0].device, *rest, *layouts)] = (op, copies, *rest), tensors[0].device  # type: ignore[assignment]

    plan_cache.rehearsals[threading.get_ident()] = note
    try:
        with torch.no_grad():
            model(*args, **kwargs)
    finally:
        del plan_cache.rehearsals[threading.get_ident()]
    return [*calls.values()]


def needs(call: Call, device: DeviceFacts) -> tuple[set[build.BuildSpec], list[tuple[Any, Choice]]]:
    """The C++ libraries, and the choices whose kernels are compiled when they are prepared."""
    specs: set[build.BuildSpec] = set()
    others = []
    for problem, choice in _choices(call, device):
        implementation = choice.implementation
        if not (own := implementation.builds(problem, choice.config)):
            others.append((problem, choice))
        elif not specs.issuperset(own):
            # A cost model may take any tile between two of our sizes.
            is_free = call[4] is None and isinstance(call[0], FamiliesByRows)
            is_free &= KERNEL_BACKENDS[implementation.backend].builds_every_config
            configs = implementation.configs(problem) if is_free else ()
            specs.update(own, *[implementation.builds(problem, each) for each in configs])
    op, tensors, options, _, _ = call
    if specs and isinstance(op, ChainedOp) and not build.missing_tool():  # a wheel does without these
        specs.update(op.builds_as_one(_problem_of(op, tensors, options, device)))
    return specs, others


def _build(calls: Sequence[tuple[Call, torch.device]]) -> None:
    from tqdm import tqdm

    needed = [needs(call, facts_of(device)) for call, device in calls]
    specs = sorted({spec for each, _ in needed for spec in each}, key=repr)
    others = [choice for _, each in needed for choice in each]
    try:
        build.ensure([build.BINDING, *specs] if specs else [])
        for problem, choice in tqdm(others, "fused_vendor: compiling Triton kernels", delay=1):
            choice.implementation.prepare(problem, choice.config)
    except build.BuildError as error:
        raise BackendError(error.reason, f"warm_up could not build a kernel: {error}") from error


def warm_up(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Calls `model(*args, **kwargs)` once, and builds all that its fused ops can need at any size."""
    if not callable(model):
        raise TypeError(f"model must be callable, got {type(model).__name__}")
    _build(rehearse(model, *args, **kwargs))


@contextlib.contextmanager
def building_ahead(seen: set[Hashable]) -> Iterator[None]:
    """Inside, the first call of a kind builds what that kind can need at any row count, and then runs.

    It is for an engine that makes its own first calls, and measures them. `seen` gains the kinds.
    """

    def see(call: Call) -> None:
        op, tensors, *rest = call
        if not isinstance(op, FamiliesByRows):
            return
        forms = [
            each
            if each is None
            else (each.dim(), each.dtype, each.shape[-1 if at in op.row_tensors else 0 :])
            for at, each in enumerate(tensors)
        ]
        if (kind := (op, *rest, *forms)) not in seen:
            seen.add(kind)
            copies = tuple(None if each is None else on_meta(each, each.shape) for each in tensors)
            _build([((op, copies, *rest), tensors[0].device)])  # type: ignore[list-item]

    plan_cache.before_planning[threading.get_ident()] = see
    try:
        yield
    finally:
        del plan_cache.before_planning[threading.get_ident()]
