"""`ssm_scan`: one launch, one more for both directions, and one more if the steps are cut into spans.

A lane is one channel of one sequence. With too few lanes to fill the GPU, the steps are cut into spans that
run side by side, after a first kernel has summarised each span.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fused_vendor.backends.triton.calls import Integer, KernelCall, entries_in, extent, stride_arguments
from fused_vendor.backends.triton.launch import Run
from fused_vendor.backends.triton.tensors import TritonTensors, coefficients, strides
from fused_vendor.core.layouts import Output
from fused_vendor.core.problems.tensors import TensorProblem

KERNELS = ("ssm_scan", "summarise_spans")
COEFFICIENTS = ("decay", "input_gain", "state_bias", "output_gain", "gate")
SHARES = {"sum": 1, "average": 0.5, "gate": None}
# A whole walk is faster than spans and a second read from this many lanes for each SM, or up to this length.
ENOUGH_LANES = 96
SHORT_WALK = 256


@dataclass(frozen=True)
class Config:
    """One warp takes `lanes` lanes."""

    lanes_per_sm: int  # that spans should make up, or 0 for a whole walk
    lanes: int
    run: int
    stages: int

    @property
    def name(self) -> str:
        kind = f"spans{self.lanes_per_sm}" if self.lanes_per_sm else "whole"
        return f"{kind}_{self.lanes}x{self.run}_s{self.stages}"

    def span_steps(self, problem: TensorProblem) -> int:
        batch, length, channels = problem.first.shape
        wanted = self.lanes_per_sm * max(1, problem.device.sm_count) // max(self.lanes, batch * channels)
        # Each span reads the summaries of all before it, which must not outweigh its own steps.
        spans = max(1, min(wanted, math.isqrt(length)))
        return math.ceil(length / spans / self.run) * self.run


CONFIGS = {config.name: config for config in (Config(0, 64, 16, 6), Config(1024, 128, 8, 4))}


def _initial_strides(problem: TensorProblem) -> tuple[Any, ...] | None:
    """For the batch, the channel and the direction."""
    if (initial := problem.operands.get("initial_state")) is None:
        return None
    return stride_arguments(*initial.strides[-2:], initial.strides[0] * (len(initial.shape) == 3))


class TritonScan(TritonTensors):
    entries = entries_in("ssm_scan", *KERNELS)

    def counts(self, problem: TensorProblem) -> Sequence[int]:
        batch, length, channels = problem.first.shape
        return batch * channels, length

    def configs(self, problem: TensorProblem) -> Sequence[str]:
        return list(CONFIGS)

    def default_config(self, problem: TensorProblem) -> str:
        (batch, length, channels), (whole, in_spans, *_) = problem.first.shape, CONFIGS
        is_busy = batch * channels >= ENOUGH_LANES * problem.device.sm_count
        return whole if is_busy or length <= SHORT_WALK else in_spans

    def kernel_calls(self, problem: TensorProblem, config: str) -> Sequence[KernelCall]:
        chosen, (batch, length, channels) = CONFIGS[config], problem.first.shape
        direction, lanes = problem.options["direction"], batch * channels
        span_steps = chosen.span_steps(problem)
        spans, (_, final) = math.ceil(length / span_steps), problem.results
        programs = spans * math.ceil(lanes / chosen.lanes)
        scan, summarise = [self.launch(problem, name, programs, {"num_warps": 1}) for name in KERNELS]
        steps = [strides(problem, name, problem.first.shape) for name in ("input", "gate")]
        scalars = {
            "strides": (*steps, _initial_strides(problem)),
            "given": coefficients(problem, *COEFFICIENTS),
            "sizes": (Integer(batch, bits=32), Integer(length, bits=32), extent(channels)),
            "span_steps": Integer(span_steps, bits=32),
            "SHARE": SHARES[problem.options["merge"]],
            "RUN": chosen.run,
            "LANES": chosen.lanes,
            "STAGES": chosen.stages,
        }
        calls, given = [], ("input", *COEFFICIENTS, "initial_state")
        summaries = Output((spans, 3, lanes), torch.float32) if spans > 1 else None
        if summaries:
            sides = {"FORWARD": direction != "backward", "BACKWARD": direction != "forward"}
            calls.append(summarise(*given[:4], given[-1], outputs=[summaries], **sides, **scalars))
        runs = Output((math.ceil(length / chosen.run), lanes), torch.float32) if direction == "both" else None
        if runs:
            calls.append(scan(*given, summaries, None, outputs=[runs, final], out=None, REVERSE=1, **scalars))
        reverse = int(direction == "backward")
        return [*calls, scan(*given, summaries, runs, runs=None, REVERSE=reverse, **scalars)]

    def join(self, problem: TensorProblem, config: str, runs: Sequence[Run]) -> Run:
        is_both = problem.options["direction"] == "both"
        has_spans = len(runs) > 1 + is_both

        def run(*tensors: Any) -> Any:
            summaries = runs[0](*tensors[:4], tensors[-1]) if has_spans else None
            if not is_both:
                return runs[-1](*tensors, summaries, None)
            backward_runs, final = runs[-2](*tensors, summaries, None)
            return runs[-1](*tensors, summaries, backward_runs, tensors[0].new_empty(tensors[0].shape), final)

        return run
