"""Makes a plan: checks a call, chooses its back end and prepares a launch that later calls can reuse."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends import BACKENDS
from fused_vendor.build import BuildError
from fused_vendor.core import aliasing, checks, traits
from fused_vendor.core.contexts import relaxed_capture
from fused_vendor.core.device import facts_of
from fused_vendor.core.layouts import is_scattered, packed, row_levels
from fused_vendor.core.op import Launch, Op, Options, Rewrite, Sizes, Tensors, Variant, rewritten
from fused_vendor.core.reasons import BackendError, Decline
from fused_vendor.core.torch_private import is_stream_capturing
from fused_vendor.runtime.selection import Choice, choose_auto, choose_named, require_usable
from fused_vendor.runtime.tuning import store

# These mean that the user has lost a back end that the GPU could run, which is worth one warning.
_MISSING_TOOLS = ("_not_found", "_not_installed", "_too_old", "_mismatch")
# Another size could fare better than one that was refused for these reasons.
_SIZE_BOUND = ("too_large", "no_algorithm", "build_failed", "load_failed")
_warned: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class Plan:
    launch: Launch
    backend: str
    bucket: str
    config: str | None = None
    config_source: str | None = None
    passed_over: dict[str, Decline] = field(default_factory=dict)
    variants: Sequence[Callable[[], Variant | None]] = ()  # `variant_of` of each back end that was asked
    is_by_bucket: bool = False  # whether the tuning file may decide otherwise for another bucket


Fallback = Callable[[], Plan]  # makes the plan that runs plain torch


def check_call(op: Op[Any], tensors: Tensors, options: Options, backend: Any, config: Any, out: Any) -> None:
    checks.check_choice("backend", backend, ("auto", *BACKENDS))
    if config is not None and not isinstance(config, str):
        raise TypeError(f"config must be a string, got {type(config).__name__}")
    if config is not None and backend in ("auto", "torch"):
        raise ValueError(f"config needs a named backend that has configurations, got backend={backend!r}")
    op.check(*tensors, *options)
    if out is None:
        return
    assert isinstance(op, traits.DeclaresResults)
    x, dtype = tensors[0], op.results(*tensors, *options)[0].dtype
    if isinstance(out, torch.Tensor) and out.dtype != dtype:
        raise TypeError(f"out must have dtype {checks.dtype_name(dtype)}, got {checks.dtype_name(out.dtype)}")
    checks.check_operand("out", out, x, dtype)
    checks.check_shape("out", out, op.result_shape(*tensors, *options))


def check_out_alone(out: Tensor) -> None:
    checks.check_tensor("out", out, checks.DTYPES)
    if aliasing.may_overlap_itself(out):
        raise ValueError(f"out must not overlap itself, got shape {list(out.shape)}, strides {out.stride()}")


def make_plan(
    op: Op[Any], tensors: Tensors, options: Options, backend: str, config: str | None, out: Tensor | None
) -> Plan:
    check_call(op, tensors, options, backend, config, out)
    if out is not None:
        check_out_alone(out)
    plan = _plan_call(op, tensors, options, backend, config, out)
    if not isinstance(op, traits.ChecksValues) or (check_values := op.value_check(options)) is None:
        return plan

    def run(*tensors: Any) -> Any:
        check_values(*tensors)
        return plan.launch.run(*tensors)

    return replace(plan, launch=replace(plan.launch, run=run))


def _plan_call(
    op: Op[Any], tensors: Tensors, options: Options, backend: str, config: str | None, out: Tensor | None
) -> Plan:
    rewrites = rewrites_of(op, tensors, options)
    # A kernel can write to `out` only if its rows are evenly spaced. Otherwise the result is copied there.
    writes_out = out is not None and not out.is_neg() and len(row_levels(out, out.shape)) <= 1
    copies_out = out is not None and not writes_out
    operands = (*rewritten(tensors, rewrites), *[out] * writes_out)
    problem = op.describe(facts_of(tensors[0].device), operands, options)

    def fallback() -> Plan:
        resized = None if rewrites or copies_out else partial(_resized_torch, op, options)
        launch = replace(_torch_launch(op, tensors, options, out), resized=resized)
        return Plan(launch, "torch", problem.bucket())

    if backend == "torch":
        return fallback()
    if 0 in op.result_shape(*tensors, *options):
        if backend != "auto":
            require_usable(op, problem, backend)
        launch = Launch(fallback().launch.run, "none", 0, "the result is empty")
        return Plan(launch, "torch" if backend == "auto" else backend, problem.bucket())

    planner: Callable[..., Plan] = _plan_stages if isinstance(op, traits.ChainedOp) else _plan_problem
    plan = planner(op, problem, fallback, backend, config)
    if plan.backend == "torch" or not (rewrites or copies_out):
        return plan
    launch = plan.launch.after(rewrites, "an operand's layout needs a copy")
    if copies_out:
        launch = replace(launch, run=_into_last(launch.run), launches=(launch.launches or 0) + 1)
    return replace(plan, launch=launch)


def _prepared(problem: Any, choice: Choice) -> Plan:
    implementation = choice.implementation
    try:
        launch = implementation.prepare(problem, choice.config)
    except (BackendError, BuildError):
        if choice.source != "tuned":
            raise
        # What won on one problem may not fit another in its bucket.
        return _prepared(problem, Choice(implementation, implementation.default_config(problem), "heuristic"))
    variants = [partial(implementation.variant_of, problem, choice.config)]
    return Plan(launch, implementation.backend, problem.bucket(), choice.config, choice.source, {}, variants)


def _plan_problem(op: Op[Any], problem: Any, fallback: Fallback, backend: str, config: str | None) -> Plan:
    plan = _first_that_runs(op, problem, fallback, backend, config)
    passed_over = filter(None, map(op.implementation, plan.passed_over))
    variants: list[Any] = [*plan.variants, *[partial(each.variant_of, problem, None) for each in passed_over]]
    if any(decline.reason in _SIZE_BOUND for decline in plan.passed_over.values()):
        plan = replace(plan, launch=replace(plan.launch, resized=None))
    return replace(plan, variants=variants, is_by_bucket=store.has_entries(op, problem.device))


def _first_that_runs(op: Op[Any], problem: Any, fallback: Fallback, backend: str, config: str | None) -> Plan:
    if backend != "auto":
        try:
            return _prepared(problem, choose_named(op, problem, backend, config))
        except BuildError as error:
            raise BackendError(error.reason, f"backend {backend!r} cannot run: {error}") from error

    passed_over: dict[str, Decline] = {}
    for name, outcome in choose_auto(op, problem):
        if isinstance(outcome, Decline):
            passed_over[name] = outcome
            if problem.device.kind != "cpu" and outcome.reason.endswith(_MISSING_TOOLS):
                _warn_once(name, outcome)
            continue
        try:
            return replace(_prepared(problem, outcome), passed_over=passed_over)
        except (BackendError, BuildError) as error:
            passed_over[name] = Decline(*error.args)
            if isinstance(error, BuildError):
                _warn_once(name, passed_over[name])
    return replace(fallback(), passed_over=passed_over)


def stage_configs(config: str | None, stages: int) -> list[str | None]:
    configs: list[str | None] = [*config.split("+")] if config and "+" in config else [config] * stages
    if len(configs) != stages:
        raise ValueError(f"config must be one name, or {stages} joined by '+', got {config!r}")
    return configs


def _plan_stages(
    op: traits.ChainedOp[Any], problem: Any, fallback: Fallback, backend: str, config: str | None
) -> Plan:
    """A chain's backend, kernel and config are those of its stages, joined by "+" where they differ."""
    stages = op.stages(problem)
    configs = stage_configs(config, len(stages))
    runs: list[Callable[..., Any]] = []
    plans = []
    for (stage_op, stage), each in zip(stages, configs, strict=True):
        if 0 in getattr(stage, "out_shape", ()):
            runs.append(lambda x, *_, shape=stage.out_shape: x.new_empty(shape))
        else:
            plans.append(_plan_problem(stage_op, stage, fallback, backend, each))
            runs.append(plans[-1].launch.run)
    if declined := next((plan for plan in plans if plan.backend == "torch"), None):
        return declined

    def joined(attribute: str) -> str:
        values = [attrgetter(attribute)(plan) for plan in plans]
        return values[0] if len(set(values)) == 1 else "+".join(values)

    launches = sum(plan.launch.launches or 0 for plan in plans)
    note = next((plan.launch.note for plan in plans if plan.launch.note), None)
    resizers = [plan.launch.resized for plan in plans if plan.launch.resized]

    def resized(sizes: Sizes, tensors: Tensors) -> Callable[..., Any]:
        return op.chain([each(sizes, tensors) for each in resizers], problem)

    launch = Launch(
        op.chain(runs, problem),
        joined("launch.kernel"),
        launches,
        note,
        resized if len(resizers) == len(runs) else None,
    )
    with contextlib.suppress(BuildError):  # a wheel has only the stages' own kernels
        launch = op.as_one(problem, [(plan.backend, plan.config) for plan in plans]) or launch
    return Plan(
        launch,
        joined("backend"),
        problem.bucket(),
        joined("config"),
        joined("config_source"),
        {name: decline for plan in plans for name, decline in plan.passed_over.items()},
        [each for plan in plans for each in plan.variants],
        any(plan.is_by_bucket for plan in plans),
    )


def _warn_once(backend: str, decline: Decline) -> None:
    if (backend, decline.reason) not in _warned:
        _warned.add((backend, decline.reason))
        message = f"fused_vendor cannot use its {backend} back end and takes a slower one. {decline.message}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _resized_torch(op: Op[Any], options: Options, _: Sizes, operands: Tensors) -> Callable[..., Any]:
    count = len(op.tensor_names)
    return _torch_launch(op, operands[:count], options, operands[-1] if operands[count:] else None).run


def _torch_launch(op: Op[Any], tensors: Tensors, options: Options, out: Tensor | None) -> Launch:
    on_nvidia = tensors[0].is_cuda and not torch.version.hip
    copies: dict[int, Rewrite] = {
        i: packed
        for i, each in enumerate(tensors)
        if each is not None
        and each.is_cuda
        and not each.is_contiguous()
        and is_scattered(each.shape, each.stride(), each.dtype)
    }
    function = traits.in_torch(op)
    launch = Launch(lambda *given: function(*given, *options), "torch", None)
    if copies:
        launch = replace(launch.after(copies, "an operand's strides need a copy"), launches=None)
    elif isinstance(op, traits.FusedInTorch) and (shortcut := op.shortcut(tensors, options)):
        launch = replace(launch, run=shortcut)
    run = _capturable(launch.run) if on_nvidia else launch.run
    return replace(launch, run=run if out is None else _into_last(run))


def _capturable(run: Callable[..., Any]) -> Callable[..., Any]:
    """cuBLAS and cuDNN set themselves up on a thread's first call, which a capture would otherwise forbid."""

    def guarded(*tensors: Any) -> Any:
        if not is_stream_capturing():
            return run(*tensors)
        with relaxed_capture():
            return run(*tensors)

    return guarded


def rewrites_of(op: Op[Any], tensors: Tensors, options: Options) -> dict[int, Rewrite]:
    # A lazily negated view stores the opposite of its values.
    negated = {i: torch.clone for i, tensor in enumerate(tensors) if tensor is not None and tensor.is_neg()}
    return {**negated, **(op.rewrites(tensors, options) if isinstance(op, traits.CopiesOperands) else {})}


def _into_last(run: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *tensors: tensors[-1].copy_(run(*tensors[:-1]))
