"""Times several ways to do one job against each other. docs/benchmarks.md explains the method."""

import contextlib
import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.op import Op, Options, Tensors
from fused_vendor.tools.accuracy import as_tuple

Key = TypeVar("Key")
# Runs the job on the input set with the given number.
Path = Callable[[int], Any]

MAX_INPUT_SETS = 256
MAX_CALLS_PER_GRAPH = 128
GRAPH_MICROSECONDS = 500  # long enough to hide the cost of starting a replay


@dataclass(frozen=True)
class Work:
    """The least that a call must do."""

    flops: int
    bytes: int


def bytes_of(tensors: Tensors) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor is not None)


def work_of(op: Op[Any], tensors: Tensors, options: Options) -> Work:
    """Counts the flops of the reference's products, and the bytes of its inputs and results."""
    from torch.utils.flop_counter import FlopCounterMode  # it imports Triton, which is slow

    with FlopCounterMode(display=False) as counter:
        results = op.reference(*[None if each is None else each.to("meta") for each in tensors], *options)
    return Work(counter.get_total_flops(), bytes_of((*tensors, *as_tuple(results))))


@dataclass(frozen=True)
class Schedule:
    rounds: int = 9
    round_ms: float = 100
    samples: int | None = None  # per path, in all; by default as many as fill the rounds
    warmup: int | None = None  # replays before each round; by default half a round


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]  # microseconds per call

    @property
    def p50(self) -> float:
        return statistics.median(self.samples)

    @property
    def p99(self) -> float:
        return sorted(self.samples)[math.ceil(0.99 * len(self.samples)) - 1]


def input_set_count(input_bytes: int, device: DeviceFacts) -> int:
    """Enough sets to overflow L2 three times, so that no call finds its inputs there."""
    return max(1, min(MAX_INPUT_SETS, math.ceil(3 * device.l2_bytes / max(1, input_bytes))))


def rough_microseconds(work: Work) -> float:
    """For sizing graphs and rounds only."""
    return max(3.0, work.flops / 700e6, work.bytes / 3e6)


@functools.cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream(device_index)


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, warm_up: Callable[[], Any], pool: Any = None) -> Iterator[None]:
    """Unlike torch.cuda.graph, this keeps the allocator's cache: emptying it takes longer than a race."""
    stream = _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        warm_up()
        graph.capture_begin(pool)
        try:
            yield
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)


class _GraphReplayer:
    def __init__(self, path: Path, sets: int, calls: int, pool: Any) -> None:
        self.calls = calls
        self.graph = torch.cuda.CUDAGraph()
        with capturing(self.graph, lambda: path(0), pool):
            results: list[Any] = [None] * sets  # kept, so that outputs rotate through memory too
            for call in range(calls):
                results[call % sets] = path(call % sets)

    def sample(self, warmup: int, count: int) -> list[float]:
        for _ in range(warmup):
            self.graph.replay()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        events[0].record()
        for event in events[1:]:
            self.graph.replay()
            event.record()
        events[-1].synchronize()
        return [1000 * start.elapsed_time(end) / self.calls for start, end in itertools.pairwise(events)]


class _HostReplayer:
    calls = 1

    def __init__(self, path: Path, device: DeviceFacts) -> None:
        self.path = path
        self.finish = torch.cpu.synchronize if device.kind == "cpu" else torch.cuda.synchronize

    def sample(self, warmup: int, count: int) -> list[float]:
        marks = [time.perf_counter()]
        for _ in range(warmup + count):
            self.path(0)
            self.finish()
            marks.append(time.perf_counter())
        return [1e6 * (end - start) for start, end in itertools.pairwise(marks[warmup:])]


def _graph_replayers(paths: Mapping[Key, Path], sets: int, work: Work) -> dict[Key, Any]:
    wanted = min(MAX_CALLS_PER_GRAPH, GRAPH_MICROSECONDS / rough_microseconds(work))
    calls = sets * math.ceil(wanted / sets)
    torch.cuda.empty_cache()  # frees the graphs of earlier races
    pool = torch.cuda.graph_pool_handle()
    return {key: _GraphReplayer(path, sets, calls, pool) for key, path in paths.items()}


def race(
    paths: Mapping[Key, Path],
    sets: int,
    work: Work,
    device: DeviceFacts,
    schedule: Schedule,
    *,
    graphed: bool = True,
) -> dict[Key, Timing]:
    """Runs the paths in shuffled order, round after round, so that all meet the same clock drift.

    A GPU must be the current device.
    """
    if graphed and device.kind != "cpu":
        replayers = _graph_replayers(paths, sets, work)
    else:
        replayers = {key: _HostReplayer(path, device) for key, path in paths.items()}
    per_round = {
        key: math.ceil(1000 * schedule.round_ms / (replayer.sample(1, 1)[0] * replayer.calls))
        for key, replayer in replayers.items()
    }
    rounds = min(schedule.rounds, schedule.samples or schedule.rounds)
    samples: dict[Key, list[float]] = {key: [] for key in paths}
    shuffler = random.Random(0)
    for index in range(rounds):
        for key in shuffler.sample(list(paths), len(paths)):
            count = len(range(index, schedule.samples, rounds)) if schedule.samples else per_round[key]
            warmup = math.ceil(per_round[key] / 2) if schedule.warmup is None else schedule.warmup
            samples[key] += replayers[key].sample(warmup, count)
    return {key: Timing(tuple(values)) for key, values in samples.items()}
