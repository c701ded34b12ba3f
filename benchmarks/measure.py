"""Checks and times every path on one case."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

import fused_vendor as fv
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.op import Op, Options, Sample, Tensors
from fused_vendor.core.traits import ChainedOp, stages_of
from fused_vendor.runtime.dispatch import bind
from fused_vendor.runtime.selection import Choice, choose_auto, choose_named
from fused_vendor.tools import accuracy, timing, tuner
from fused_vendor.tools.workloads import problem_of, tensor_maker

from . import attention_peers, fp8_peers, int4_peers, moe_peers, peers
from .cases import Case
from .opencl import clblast, steps

# Peers may round more often than eager does, and did not sign our contract.
PEER_SLACK = 2.0
# Those on 4 bits also round the weights, which our reference does not.
PEER_SLACK_IN_4_BITS = 3.0
# Smaller calls do not reach the power limit, so they need no long rounds to settle.
LONG_ROUNDS_FROM_FLOPS = 2e9
CPU_PEERS = ("eager", "torch._addmm_activation", clblast.NAME)
OWN_PEERS: dict[str, dict[str, Any]] = {
    **attention_peers.FINDERS,
    "moe": moe_peers.FINDERS,
    **{name: {} for name in ("fp8_moe", "extended_moe", "mxfp4_extended_moe", "int4_gated_linear")},
    "int4_linear": int4_peers.FINDERS,
    **dict.fromkeys(("fp8_linear", "fp8_gated_linear"), fp8_peers.FINDERS),
}


@dataclass(frozen=True)
class Settings:
    device: DeviceFacts
    skipped_backends: Sequence[str] = ()
    max_autotune: bool = False
    samples: int | None = None
    warmup: int | None = None
    only_paths: Sequence[str] = ()  # if any are named, only those race against the yardstick

    def wants(self, path: str) -> bool:
        return not self.only_paths or path in self.only_paths


@dataclass(frozen=True)
class Path:
    name: str
    kind: str  # "ours", "peer" or "yardstick"
    run: timing.Path
    facts: dict[str, Any] = field(default_factory=dict)


def _first_choices(case: Case, dtype: torch.dtype, device: DeviceFacts, backend: str) -> Iterator[Any]:
    """(problem, choice) for each stage that `backend` can run."""
    whole = problem_of(case.op, case.make_inputs(tensor_maker(dtype, "meta"))[0], device)
    for op, problem in stages_of(case.op, whole):
        try:
            named = backend != "auto"
            outcomes = (
                [choose_named(op, problem, backend, None)]
                if named
                else dict(choose_auto(op, problem)).values()
            )
        except fv.BackendError:
            continue
        yield from [(problem, each) for each in outcomes if isinstance(each, Choice)][:1]


def build_ahead(jobs: Sequence[tuple[Case, torch.dtype]], settings: Settings) -> None:
    """Compiles for all cases at once, which uses more cores than one case after another would."""
    tuner.build_all(
        [
            (problem, (choice.implementation, choice.config))
            for case, dtype in jobs
            for each in case.op.implementations
            if each.backend not in settings.skipped_backends and settings.device.kind != "cpu"
            if settings.wants(each.backend)
            for problem, choice in _first_choices(case, dtype, settings.device, each.backend)
        ]
    )


def _our_paths(
    case: Case, samples: list[Sample], dtype: torch.dtype, settings: Settings, skipped: dict[str, str]
) -> Iterator[Path]:
    def call(backend: str, index: int) -> Any:
        return case.op.function(*samples[index].args, **samples[index].kwargs, backend=backend)

    choices = _first_choices(case, dtype, settings.device, "auto")
    automatic = {choice.implementation.backend for _, choice in choices}
    measured = set()
    for backend in filter(settings.wants, ("auto", *[each.backend for each in case.op.implementations])):
        if unwanted := set(settings.skipped_backends) & (automatic if backend == "auto" else {backend}):
            skipped[backend] = f"--skip-{min(unwanted)} was given"
        elif backend == "opencl" and settings.device.kind != "cpu":
            skipped[backend] = "it takes tensors on the CPU, so it runs with --device cpu"
        elif backend not in ("auto", "opencl") and settings.device.kind == "cpu":
            skipped[backend] = "it needs a GPU"
        elif backend not in measured:
            try:
                result = fv.explain(case.op.function, *samples[0].args, **samples[0].kwargs, backend=backend)
            except fv.BackendError as error:
                skipped[backend] = str(error)
                continue
            measured.add(result.backend)
            facts = {
                "backend": result.backend,
                **{key: result.meta[key] for key in ("kernel", "config", "note")},
            }
            yield Path(backend, "ours", functools.partial(call, backend), facts)


def _peer_paths(case: Case, calls: list[Any], settings: Settings, skipped: dict[str, str]) -> Iterator[Path]:
    torch.compiler.reset()  # or the cases of one op would use up its recompilations
    finders = peers.finders_for(case.op, autotune=settings.max_autotune)
    if case.op.name in OWN_PEERS:
        finders = {**OWN_PEERS[case.op.name]}
    if settings.device.kind == "cpu" and case.op.name in clblast.OPS:
        finders[clblast.NAME] = clblast.finder
    for name, finder in finders.items():
        if not settings.wants(name):
            continue
        try:
            if settings.device.kind == "cpu" and name not in CPU_PEERS:
                raise peers.Unavailable("it is compared on GPUs only")
            function = finder(case.op, *calls[0])
            for call in calls if case.op.name == "int4_linear" else calls[:1]:  # each repacks its weight
                function(*call)
        except peers.Unavailable as reason:
            skipped[name] = str(reason)
        except Exception as error:  # other libraries refuse a problem in many ways
            skipped[name] = (
                f"it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
            )
        else:
            yield Path(name, "peer", functools.partial(_call_with, function, calls))


def _call_with(function: Callable[..., Any], calls: list[Any], index: int) -> Any:
    return function(*calls[index])


def _checked(
    path: Path, yardsticks: list[accuracy.Yardstick], wrong: dict[str, str], peer_slack: float
) -> Path:
    pairs = list(zip(yardsticks, accuracy.as_tuple(path.run(0)), strict=True))
    for yardstick, result in pairs:
        if violation := yardstick.violation(result, slack=peer_slack if path.kind == "peer" else 1):
            wrong[path.name] = violation
            return path
    worst = max(yardstick.errors(result).worst for yardstick, result in pairs)
    return replace(path, facts=path.facts | {"max_abs_error": worst})


def _count_launches(run: timing.Path) -> int | None:
    """The kernels, copies and fills of one call: the nodes of its CUDA graph."""
    try:
        from cuda.bindings import driver
    except ImportError:
        return None
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with timing.capturing(graph, lambda: run(0)):
        run(0)
    return int(driver.cuGraphGetNodes(driver.CUgraph(graph.raw_cuda_graph()))[2])


def _opencl_fields(
    op: Op[Any], paths: Sequence[Path], tensors: Tensors, options: Options, schedule: timing.Schedule
) -> dict[str, dict[str, float]]:
    """For each path that is one call on the OpenCL device, its kernel's time and its copies'."""
    found = {}
    for path in paths:
        if path.name == "opencl" and not isinstance(op, ChainedOp):
            found[path.name] = steps.ours(op, tensors, options, path.facts["config"])
        elif path.name == clblast.NAME:
            found[path.name] = clblast.product(op, *tensors)
    if not found:
        return {}
    kernels, transfers = (
        steps.kernel_microseconds(found, schedule),
        steps.transfer_microseconds(found, schedule),
    )
    return {
        name: {"kernel_us": round(kernels[name], 3), "transfer_us": round(transfers[name], 3)}
        for name in found
    }


def timing_fields(measured: timing.Timing) -> dict[str, float]:
    return {
        "p50_us": round(measured.p50, 3),
        "p99_us": round(measured.p99, 3),
        "samples": len(measured.samples),
    }


def _host_microseconds(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """The time that an eager call keeps the host busy. Bursts are too short to fill the launch queue."""
    burst = 20
    samples: dict[str, list[float]] = {key: [] for key in calls}
    for _ in range(9):
        for key, call in calls.items():
            call()
            start = time.perf_counter()
            for _ in range(burst):
                call()
            samples[key].append(1e6 * (time.perf_counter() - start) / burst)
            torch.cuda.synchronize()
    return {key: statistics.median(values) for key, values in samples.items()}


def measure(case: Case, dtype: torch.dtype, settings: Settings) -> dict[str, Any]:
    """One entry of a result file's `cases`. Wrong paths are not timed."""
    op, device = case.op, settings.device
    torch.manual_seed(0)
    make = tensor_maker(dtype, device.torch_device)
    inputs = [case.make_inputs(make)]
    tensors, options = bind(op, *inputs[0][0].args, **inputs[0][0].kwargs)
    moved = case.bytes_moved(dtype) if case.bytes_moved else None
    set_count = timing.input_set_count(moved or timing.bytes_of(tensors), device)
    inputs += [case.make_inputs(make) for _ in range(set_count - 1)]
    samples = [sample for sample, _ in inputs]
    calls = [sum(bind(op, *sample.args, **sample.kwargs), ()) for sample in samples]
    work = timing.work_of(op, tensors, options)
    work = timing.Work(
        case.flops or work.flops, case.elements * dtype.itemsize if case.elements else moved or work.bytes
    )

    skipped: dict[str, str] = {}
    wrong: dict[str, str] = {}
    yardsticks = accuracy.yardsticks(op.reference, calls[0])
    found = [
        *_our_paths(case, samples, dtype, settings, skipped),
        *_peer_paths(case, calls, settings, skipped),
    ]
    slack = PEER_SLACK_IN_4_BITS if op.format and op.format.bits == 4 else PEER_SLACK
    paths = [_checked(path, yardsticks, wrong, slack) for path in found]
    del yardsticks
    paths = [path for path in paths if path.name not in wrong]
    paths.append(Path(case.yardstick, "yardstick", lambda index: inputs[index][1]()))

    round_ms = 2 if device.kind == "cpu" else 50 if work.flops >= LONG_ROUNDS_FROM_FLOPS else 20
    schedule = timing.Schedule(round_ms=round_ms, samples=settings.samples, warmup=settings.warmup)
    timings = timing.race({path.name: path.run for path in paths}, len(inputs), work, device, schedule)
    on_gpu = device.kind != "cpu"
    host = _host_microseconds({p.name: functools.partial(p.run, 0) for p in paths}) if on_gpu else {}
    on_opencl = _opencl_fields(op, paths, tensors, options, schedule)
    return {
        "name": case.name,
        "op": op.name,
        "shape": case.shape,
        "detail": case.detail,
        "dtype": dtype_name(dtype),
        "flops": work.flops,
        "bytes": work.bytes,
        "paths": [
            {
                "path": path.name,
                "kind": path.kind,
                **timing_fields(timings[path.name]),
                "host_us": round(host[path.name], 2) if host else None,
                "launches": _count_launches(path.run) if device.kind == "cuda" else None,
                **on_opencl.get(path.name, {}),
                **path.facts,
            }
            for path in sorted(paths, key=lambda path: timings[path.name].p50)
        ],
        "skipped": skipped,
        "wrong": wrong,
    }
