"""The steps of a call on the OpenCL device, and the time that each takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.opencl import driver
from fused_vendor.backends.opencl.calls import OpenCLImplementation
from fused_vendor.core.device import facts_of
from fused_vendor.core.op import Op, Options, Tensors
from fused_vendor.tools import timing

HOST = facts_of(torch.device("cpu"))
# A GPU's kernels are enqueued this many at a time, which hides the wait for the last one.
GPU_BURST = 20

Buffers = Sequence[Any]


@dataclass(frozen=True)
class Steps:
    upload: Callable[[], Buffers]
    enqueue: Callable[[Buffers], Any]
    download: Callable[[Buffers], Tensor]

    def run(self) -> Tensor:
        self.enqueue(buffers := self.upload())
        return self.download(buffers)


def implementation_and_problem(op: Op[Any], tensors: Tensors, options: Options) -> tuple[Any, Any]:
    implementation = op.implementation("opencl")
    assert isinstance(implementation, OpenCLImplementation)
    return implementation, op.describe(HOST, tensors, options)


def ours(op: Op[Any], tensors: Tensors, options: Options, config: str) -> Steps:
    implementation, problem = implementation_and_problem(op, tensors, options)
    bound = implementation.bind(problem, config)
    return Steps(functools.partial(bound.upload, tensors), bound.enqueue, bound.download)


def copy_of(x: Tensor) -> Steps:
    """From one buffer of the device to another."""
    device = driver.device()

    def upload() -> Buffers:
        device.write(source := device.allocate(x.nbytes), x.flatten())
        return source, device.allocate(x.nbytes)

    def download(buffers: Buffers) -> Tensor:
        device.read(buffers[1], result := x.new_empty(x.numel()))
        return result.view(x.shape)

    return Steps(upload, lambda buffers: device.cl.enqueue_copy(device.queue, *buffers[::-1]), download)


def _medians(calls: Mapping[str, timing.Path], schedule: timing.Schedule) -> dict[str, float]:
    timings = timing.race(calls, 1, timing.Work(0, 0), HOST, schedule)
    return {name: measured.p50 for name, measured in timings.items()}


def kernel_microseconds(paths: Mapping[str, Steps], schedule: timing.Schedule) -> dict[str, float]:
    """By the host's clock: OpenCL's own times one kernel, and a peer may launch several."""
    device = driver.device()
    burst = 1 if device.limits.is_cpu else GPU_BURST

    def run(steps: Steps, buffers: Buffers, _: int) -> None:
        for _ in range(burst):
            steps.enqueue(buffers)
        device.queue.finish()

    calls = {name: functools.partial(run, steps, steps.upload()) for name, steps in paths.items()}
    return {name: median / burst for name, median in _medians(calls, schedule).items()}


def transfer_microseconds(paths: Mapping[str, Steps], schedule: timing.Schedule) -> dict[str, float]:
    """Allocating, copying the inputs to the device, and copying the result back."""

    def run(steps: Steps, _: int) -> None:
        replace(steps, enqueue=lambda buffers: None).run()

    return _medians({name: functools.partial(run, steps) for name, steps in paths.items()}, schedule)
