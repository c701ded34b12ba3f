"""Times calls without capturing them: a capture that fails can leave a generator or another thread broken."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fused_vendor.core.torch_private import keep_gpu_busy

clock = time.perf_counter

ROUNDS = 5
ROUND_SECONDS = 0.004
MOST_CALLS = 32  # all their launches must fit in the driver's queue
FASTEST_GPU_HZ = 3.2e9

Job = Callable[[int], object]  # it takes the number of the call, to choose among sets of operands


class Seconds(NamedTuple):
    """Of one call."""

    waited: float  # by a host that makes call after call
    on_device: float  # as in a CUDA graph


def _on_device(job: Job, calls: int, host_seconds: float) -> float:
    """The GPU is held up until the host has queued every call."""
    start, end = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    keep_gpu_busy(int(FASTEST_GPU_HZ * (1.5 * host_seconds + 1e-4)))
    start.record()
    for call in range(calls):
        job(call)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _timed(job: Job, calls: int, device: torch.device) -> Seconds:
    finish = torch.cuda.current_stream().synchronize if device.type == "cuda" else torch.cpu.synchronize
    finish()
    began = clock()
    for call in range(calls):
        job(call)
    queued = clock()
    if device.type != "cuda":
        return Seconds(*[(queued - began) / calls] * 2)
    finish()
    waited = clock() - began
    return Seconds(waited / calls, _on_device(job, calls, queued - began) / calls)


def compare(jobs: Sequence[Job], device: torch.device, between: Callable[[], None]) -> list[Seconds]:
    """The median of each job. They take turns, so that all meet the same clocks and the same neighbours."""
    slowest = max(_timed(job, 2, device).waited for job in jobs)
    calls = min(MOST_CALLS, max(2, math.ceil(ROUND_SECONDS / max(slowest, 1e-9))))
    samples: list[list[Seconds]] = [[] for _ in jobs]
    for turn in range(ROUNDS):
        between()
        for at in range(len(jobs))[:: -1 if turn % 2 else 1]:
            samples[at].append(_timed(jobs[at], calls, device))
    return [Seconds(*map(statistics.median, zip(*each, strict=True))) for each in samples]
