"""Suite `vllm`: stock vLLM against the plugin, in engines that start side by side and are timed in turn."""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fused_vendor.build.cache import cache_dir
from fused_vendor.cli.console import show
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.device import DeviceFacts
from fused_vendor.ops import qkv_pages  # noqa: F401 (it registers the plugin's ops, whose sources are named)
from fused_vendor.tools import memory, timing

from . import provenance, vllm_cases, vllm_engine, vllm_server
from .measure import timing_fields
from .remote import Failed, Remote
from .vllm_cases import GIB, MODELS, OURS, OUTPUT_TOKENS, PROMPT_TOKENS, ROUNDS, SIDES, VllmCase

SERVERS_SHARE = 0.9  # of the GPU's memory
# Of the likeliest tokens, the part that two engines must share. Rounding moves some, and a fault moves all.
LEAST_SHARED = 0.1

Job = tuple[Any, torch.dtype]


@dataclass(eq=False)
class Heat:
    """All that one model's engines, or its servers, are raced on."""

    model: str
    dtype: torch.dtype
    needs_server: bool
    cases: list[VllmCase] = field(default_factory=list)
    runners: dict[str, Any] = field(default_factory=dict)  # by side, while they work
    failures: dict[str, str] = field(default_factory=dict)
    ran: dict[str, set[tuple[str, str]]] = field(default_factory=dict)
    rows: dict[VllmCase, dict[str, dict[str, Any]]] = field(default_factory=dict)

    def each(self, work: Callable[[str, Any], Any], *, reverse: bool = False) -> dict[str, Any]:
        """One side after another. One that fails leaves the race."""
        results = {}
        for side, runner in [*self.runners.items()][:: -1 if reverse else 1]:
            try:
                results[side] = work(side, runner)
            except Failed as error:
                self.drop(side, str(error))
        return results

    def call(self, method: str, *arguments: Any, reverse: bool = False) -> dict[str, Any]:
        return self.each(lambda _, engine: engine.call(method, *arguments), reverse=reverse)

    def drop(self, side: str, reason: str) -> None:
        self.failures[side] = reason
        self.runners.pop(side).close()

    def note_plugin(self, read: Callable[[Any], set[tuple[str, str]]]) -> None:
        """What our side ran. With nothing, it would only be stock under another name."""

        def note(side: str, runner: Any) -> None:
            if side != OURS:
                return
            lines = runner.log.read_text(errors="replace").splitlines()
            said = [each[each.index("] fused_vendor ") + 2 :] for each in lines if "] fused_vendor " in each]
            if side not in self.ran:
                show("\n  ".join([f"{self.model}:", *said]), sys.stderr)
            self.ran[side] = read(runner)
            if not self.ran[side]:
                raise Failed(" ".join(["none of our ops ran.", *said]))

        self.each(note)

    def close(self) -> None:
        while self.runners:
            self.runners.popitem()[1].close()


def _described(case: VllmCase) -> tuple[str, str, str]:
    """Its op, shape and detail."""
    if case.measure == "serve":
        lengths = f"about {PROMPT_TOKENS} tokens in and {OUTPUT_TOKENS} out"
        return "server requests", f"{case.batch} at once", lengths
    if case.needs_server:
        how = "with empty caches, sharing the cores" if case.measure == "cold" else "with warm caches"
        return "server start", case.measure, how
    return "engine step", f"{case.batch}×{case.length}", case.measure


class Race:
    """`measure` runs a case's whole heat, and starts beside it the next heats that fit in the memory."""

    def __init__(self, device_index: int, free_bytes: int) -> None:
        self._free_bytes = free_bytes
        self._waves: list[list[Heat]] = []  # those of one start together
        self._heats: list[Heat] = []
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpu = visible.split(",")[device_index] if visible else str(device_index)
        self._environment = {"CUDA_VISIBLE_DEVICES": gpu}

    @classmethod
    def on(cls, device: DeviceFacts) -> Race:
        return cls(device.index, torch.cuda.mem_get_info(device.index)[0])

    def obstacle(self, case: Any, dtype: torch.dtype) -> str | None:
        if dtype.itemsize != 2 or (dtype != torch.bfloat16 and case.model.startswith("gpt-oss")):
            return f"{case.name} does not run in {dtype_name(dtype)}"
        if (needed := vllm_cases.bytes_needed([case])) > self._free_bytes * (
            SERVERS_SHARE if case.needs_server else 1
        ):
            return (
                f"{case.name} needs {needed // GIB} GiB for its sides, and {self._free_bytes // GIB} are free"
            )
        return None

    def plan(self, jobs: Sequence[Job]) -> list[Job]:
        """Gives the jobs in the order in which they will be ready."""
        heats: dict[Any, Heat] = {}
        for case, dtype in jobs:
            key = case.model, dtype, case.needs_server
            heats.setdefault(key, Heat(*key)).cases.append(case)
        waiting = sorted(
            heats.values(), key=lambda heat: (heat.needs_server, -vllm_cases.bytes_needed(heat.cases))
        )
        for heat in waiting:
            if wave := next((each for each in self._waves if self._fits([*each, heat])), None):
                wave.append(heat)
            else:
                self._waves.append([heat])
        self._heats = [heat for wave in self._waves for heat in wave]
        return [(case, heat.dtype) for heat in self._heats for case in heat.cases]

    def _fits(self, wave: Sequence[Heat]) -> bool:
        """A server measures the free memory, so it starts alone."""
        needed = sum(vllm_cases.bytes_needed(heat.cases) for heat in wave)
        return needed <= self._free_bytes and not any(heat.needs_server for heat in wave)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory(prefix="fused-vendor-race-") as scratch:
            self._scratch = Path(scratch)
            try:
                yield
            finally:
                for heat in self._heats:
                    heat.close()

    def _folder(self, heat: Heat) -> Path:
        """Its path is part of the key of vLLM's compile cache, so it is the same in every run."""
        return MODELS[heat.model].save(cache_dir() / "benchmark_models" / heat.model)

    def _log(self, heat: Heat, side: str) -> Path:
        return self._scratch / f"{self._heats.index(heat)}-{side}.log"

    def _start_engines(self, wave: Sequence[Heat]) -> None:
        show(f"starting the engines of {', '.join(heat.model for heat in wave)}", sys.stderr)
        for heat in wave:
            folder, options = self._folder(heat), vllm_engine.options_for(heat.cases, dtype_name(heat.dtype))
            for side in vllm_cases.sides_of(heat.model):
                given = vllm_engine.Engine, folder, side, options
                heat.runners[side] = Remote(self._log(heat, side), self._environment, *given)
                heat.runners[side].ask("likeliest_tokens")
        for heat in wave:
            heat.each(lambda _, engine: engine.answer())
            tokens = heat.each(lambda _, engine: engine.answer())
            if tokens.keys() >= {"stock", OURS}:
                pairs = zip(tokens["stock"], tokens[OURS], strict=True)
                shared = statistics.fmean(len({*theirs} & {*own}) / len(theirs) for theirs, own in pairs)
                if shared < LEAST_SHARED:
                    heat.drop(OURS, f"it shares only {shared:.0%} of stock vLLM's likeliest tokens")
            heat.note_plugin(lambda engine: engine.call("ran"))

    def _race_engines(self, heat: Heat) -> None:
        for case in heat.cases:
            heat.call("begin", case)
            rounds = [heat.call("round", reverse=bool(number % 2)) for number in range(ROUNDS)]
            heat.call("end")
            samples = {side: [each for one in rounds for each in one[side]] for side in rounds[-1]}
            heat.rows[case] = {side: timing_fields(timing.Timing((*each,))) for side, each in samples.items()}
        for case in filter(lambda each: each.is_profiled, heat.cases):  # last, since a process stays slower
            heat.call("begin", case)
            for side, fields in heat.call("profile").items():
                heat.rows[case][side] |= fields
            heat.call("end")
        heat.note_plugin(lambda engine: engine.call("ran"))

    def _start_servers(self, heat: Heat, *, own_caches: bool, together: bool) -> dict[str, dict[str, Any]]:
        """Together, each has a part of the cores and a KV cache of a given size. Alone, it sizes its own."""
        heat.close()
        sides = [each for each in vllm_cases.sides_of(heat.model) if each not in heat.failures]
        cores, folder = sorted(os.sched_getaffinity(0)), self._folder(heat)
        options = MODELS[heat.model].options | {"dtype": dtype_name(heat.dtype), "max_model_len": 4096}
        options["gpu_memory_utilization"] = 0.02 if together else SERVERS_SHARE / max(2, len(sides))
        options |= {"kv_cache_memory_bytes": vllm_cases.cache_bytes(heat.cases)} if together else {}
        for number, side in enumerate(sides):
            caches = {name: str(self._scratch / side / name) for name in vllm_server.CACHES if own_caches}
            heat.runners[side] = vllm_server.Server(
                folder,
                options | vllm_engine.options_of(side),
                vllm_server.environment_of(side, self._scratch) | self._environment | caches,
                self._log(heat, side),
                cores[number :: len(sides)] if together and own_caches else (),
            )
            is_awaited = not together or side == sides[-1]
            while is_awaited and not all(heat.each(lambda _, server: server.is_up()).values()):
                time.sleep(0.1)
        heat.note_plugin(lambda server: vllm_server.ran_by(server.log.read_text(errors="replace")))
        return heat.each(
            lambda _, server: (
                timing_fields(timing.Timing((1e6 * server.seconds,)))
                | ({} if together else {"cache_tokens": server.cache_tokens()})
            )
        )

    def _race_servers(self, heat: Heat) -> None:
        folder, by_measure = self._folder(heat), {case.measure: case for case in heat.cases}
        vllm_server.save_tokenizer(folder, MODELS[heat.model].described["vocab_size"])
        starts = {}
        if by_measure.keys() & {"cold", "warm"}:  # the first start also fills the caches for the second
            starts["cold"] = self._start_servers(heat, own_caches=True, together=True)
        if "warm" in by_measure:
            starts["warm"] = self._start_servers(heat, own_caches=True, together=False)
        heat.rows |= {by_measure[name]: rows for name, rows in starts.items() if name in by_measure}
        if "serve" not in by_measure:
            return
        with contextlib.closing(Remote(self._log(heat, "client"), {}, vllm_server.Client, folder)) as client:
            if "warm" not in starts:
                self._start_servers(heat, own_caches=False, together=True)

            def bench(clients: int, _: str, server: Any) -> dict[str, Any]:
                if "failed" in (row := client.call("bench", server.port, clients, max(8, 4 * clients))):
                    raise Failed(row["failed"])
                return row

            with contextlib.suppress(Failed):  # each side then fails with the client's output
                client.answer()
            for number, case in enumerate(each for each in heat.cases if each.measure == "serve"):
                heat.rows[case] = heat.each(functools.partial(bench, case.batch), reverse=bool(number % 2))

    def measure(self, case: Any, dtype: torch.dtype) -> dict[str, Any]:
        """One entry of a result file's `cases`."""
        heat = next(each for each in self._heats if case in each.cases and each.dtype == dtype)
        if not heat.rows:
            wave = next(each for each in self._waves if heat in each)
            if heat is wave[0] and not heat.needs_server:
                self._start_engines(wave)
            (self._race_servers if heat.needs_server else self._race_engines)(heat)
            heat.close()
        rows, (op, shape, detail) = heat.rows[case], _described(case)
        failures = {side: reason for side, reason in heat.failures.items() if side not in rows}
        if not rows.keys() - {OURS}:
            raise memory.DoesNotFit(f"stock vLLM did not run: {failures['stock']}")
        paths = [{"path": SIDES[side].path, "kind": SIDES[side].kind, **row} for side, row in rows.items()]
        return {
            "name": case.name,
            "op": op,
            "shape": shape,
            "detail": detail,
            "dtype": dtype_name(dtype),
            "flops": 0,
            "bytes": 0,
            "paths": sorted(paths, key=lambda row: row["p50_us"]),
            "skipped": {SIDES[side].path: why for side, why in failures.items() if side != OURS},
            "wrong": {SIDES[side].path: why for side, why in failures.items() if side == OURS},
            "sources": provenance.sources_of(set().union(*heat.ran.values())),
        }
