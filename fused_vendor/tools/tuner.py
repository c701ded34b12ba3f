"""Races the configurations that can run a workload."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch

from fused_vendor import build
from fused_vendor.backends import KERNEL_BACKENDS
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.op import Implementation
from fused_vendor.core.reasons import BackendError
from fused_vendor.runtime.dispatch import bind
from fused_vendor.runtime.tuning import store
from fused_vendor.runtime.tuning.entries import KEY_FIELDS, Entry
from fused_vendor.tools import accuracy, timing
from fused_vendor.tools.workloads import GemmWorkload, tensor_maker

Candidate = tuple[Implementation[Any], str]
SCHEDULE = timing.Schedule(rounds=7, round_ms=20)


def candidates(
    workload: GemmWorkload,
    dtype: torch.dtype,
    device: DeviceFacts,
    backends: Collection[str],
    *,
    exhaustive: bool = False,
) -> list[Candidate]:
    problem = workload.problem(dtype, device)
    return [
        (each, config)
        for each in workload.op.implementations
        if each.backend in backends
        and not (KERNEL_BACKENDS[each.backend].obstacle(device) or each.decline(problem))
        for config in (each.configs if exhaustive else each.candidates)(problem)
    ]


def build_all(wanted: Sequence[tuple[Any, Candidate]]) -> None:
    """Builds for each (problem, candidate) in parallel. A failure shows when its candidate is prepared."""
    specs = [spec for problem, (each, config) in wanted for spec in each.builds(problem, config)]
    try:
        build.ensure([build.BINDING, *specs] if specs else [])
    except build.BuildError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=2)


def measure(
    workload: GemmWorkload,
    dtype: torch.dtype,
    device: DeviceFacts,
    field: Sequence[Candidate],
    schedule: timing.Schedule = SCHEDULE,
) -> dict[tuple[str, str], float]:
    """The median microseconds of each (backend, config), fastest first. A wrong result raises."""
    op, make, problem = workload.op, tensor_maker(dtype, device.torch_device), workload.problem(dtype, device)

    def new_inputs() -> Any:
        sample = workload.sample(make)
        return bind(op, *sample.args, **sample.kwargs)

    first, options = new_inputs()
    (yardstick,) = accuracy.yardsticks(op.reference, (*first, *options))
    count = timing.input_set_count(timing.bytes_of(first), device)
    sets = [first, *[new_inputs()[0] for _ in range(count - 1)]]
    paths: dict[tuple[str, str], timing.Path] = {}
    for implementation, config in field:
        try:
            run = implementation.prepare(problem, config).run
        except (BackendError, build.BuildError):
            continue  # cuBLASLt may have fewer algorithms than were asked for
        if violation := yardstick.violation(run(*first)):
            raise RuntimeError(f"{implementation.backend} {config} is wrong on {workload.shape}: {violation}")
        paths[implementation.backend, config] = lambda i, run=run: run(*sets[i])  # type: ignore[misc]
    del yardstick
    timings = timing.race(paths, count, timing.work_of(op, first, options), device, schedule)
    return dict(sorted(((key, each.p50) for key, each in timings.items()), key=lambda pair: pair[1]))


def entry_for(
    workload: GemmWorkload, dtype: torch.dtype, device: DeviceFacts, times: dict[tuple[str, str], float]
) -> Entry:
    """Keeps each back end's best configuration."""
    ranking: dict[str, dict[str, Any]] = {}
    for (backend, config), microseconds in times.items():
        ranking.setdefault(backend, {"backend": backend, "config": config, "us": round(microseconds, 3)})
    key = store.key_of(workload.op, workload.problem(dtype, device))
    return {**dict(zip(KEY_FIELDS, key, strict=True)), "ranking": [*ranking.values()]}
