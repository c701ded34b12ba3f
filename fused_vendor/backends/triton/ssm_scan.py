"""`ssm_scan`, in one pass over x or in two."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fused_vendor.backends import decline_extents
from fused_vendor.backends.triton.calls import Integer, KernelCall, stride_arguments
from fused_vendor.backends.triton.launch import Run
from fused_vendor.backends.triton.tensors import TritonTensors, coefficients, pointers, strides
from fused_vendor.layouts import Output
from fused_vendor.problems.tensors import TensorProblem
from fused_vendor.registry import Decline

COEFFICIENTS = ("decay", "input_gain", "state_bias", "output_gain", "gate")
REVERSED = {"forward": (False,), "backward": (True,), "both": (False, True)}
SHARES = {"sum": 1, "average": 0.5, "gate": None}


@dataclass(frozen=True)
class Config:
    passes: int
    segments: int
    run: int
    cols: int
    warps: int

    @property
    def name(self) -> str:
        return f"passes{self.passes}_{self.segments}x{self.run}x{self.cols}_w{self.warps}"

    def chunks(self, problem: TensorProblem) -> int:
        return math.ceil(problem.first.shape[1] / (self.segments * self.run))

    def columns(self, problem: TensorProblem) -> int:
        return problem.first.shape[0] * math.ceil(problem.first.shape[2] / self.cols)


CONFIGS = {config.name: config for config in (Config(1, 16, 8, 64, 4), Config(2, 16, 8, 64, 8))}


def _state_strides(shape: Sequence[int], steps: Sequence[int]) -> tuple[Any, ...]:
    """Of [B, C] or [2, B, C], as [direction, batch, chunk, channel]."""
    return stride_arguments(steps[0] if len(shape) == 3 else 0, steps[-2], 0, steps[-1])


class TritonScan(TritonTensors):
    entries = tuple(
        ("triton_kernels/ssm_scan.py", name) for name in ("ssm_scan", "summarise_chunks", "scan_summaries")
    )

    def decline(self, problem: TensorProblem) -> Decline | None:
        programs = max(2 * each.columns(problem) * each.chunks(problem) for each in CONFIGS.values())
        return decline_extents(*problem.first.shape, programs)

    def configs(self, problem: TensorProblem) -> Sequence[str]:
        is_one_way = problem.options["direction"] != "both"
        return [
            name
            for name, each in CONFIGS.items()
            if each.passes == 2 or is_one_way or each.chunks(problem) == 1
        ]

    def default_config(self, problem: TensorProblem) -> str:
        """One pass, unless it would leave most SMs idle for long."""
        first, last = (CONFIGS[self.configs(problem)[i]] for i in (0, -1))
        is_busy = first.columns(problem) >= problem.device.sm_count or first.chunks(problem) <= 4
        return (first if is_busy else last).name

    def kernel_calls(self, problem: TensorProblem, config: str) -> Sequence[KernelCall]:
        chosen, (batch, length, channels) = CONFIGS[config], problem.first.shape
        chunks, columns, (out, final) = chosen.chunks(problem), chosen.columns(problem), problem.results
        sides, options = REVERSED[problem.options["direction"]], {"num_warps": chosen.warps}
        initial = problem.operands.get("initial_state")
        initial_strides = initial and _state_strides(initial.shape, initial.strides)
        spans = chunks if chosen.passes == 2 else 1
        shared: dict[str, Any] = {
            "sizes": (Integer(batch, bits=32), Integer(length, bits=32), Integer.aligned(channels, bits=32)),
            "given": coefficients(problem, *COEFFICIENTS),
            "spans": Integer(spans, bits=32),
            "REVERSED": sides,
            "SHARE": SHARES[problem.options["merge"]],
            "SEGMENTS": chosen.segments,
            "RUN": chosen.run,
            "COLS": chosen.cols,
        }
        inputs = pointers(problem, "input", *COEFFICIENTS)
        steps = (strides(problem, "input"), strides(problem, "gate", problem.first.shape))

        def call(kernel: str, programs: int, *tensors: Any, **scalars: Any) -> KernelCall:
            return self.call(kernel, programs, tensors[0], tensors[1], options, **shared, **scalars)

        state = pointers(problem, "initial_state")
        if chosen.passes == 1:
            walk = {"strides": (*steps, initial_strides), "chunks_per_span": Integer(chunks, bits=32)}
            return [call("ssm_scan", columns, inputs + state, [out, final], **walk)]
        fades, states = (Output((count, batch, chunks, channels), torch.float32) for count in (1, len(sides)))
        last = {"strides": (*steps, stride_arguments(*states.strides)), "chunks_per_span": 1, "final": None}
        return [
            call("summarise_chunks", columns * chunks, inputs[:4], [fades, states], strides=steps),
            call(
                "scan_summaries",
                columns * len(sides),
                [*state, fades, states],
                [states, final],
                strides=initial_strides,
            ),
            call("ssm_scan", columns * chunks, [*inputs, states], [out], **last),
        ]

    def join(self, problem: TensorProblem, config: str, runs: Sequence[Run]) -> Run:
        def run(*tensors: Any) -> Any:
            summarise, scan_summaries, scan = runs
            entries, final = scan_summaries(tensors[-1], *summarise(*tensors[:4]))
            return scan(*tensors[:-1], entries), final

        return run if len(runs) > 1 else runs[0]
