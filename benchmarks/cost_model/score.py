"""Scores the shipped cost model on the stored timings: the time of its choice over that of the best."""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

import torch

from fused_vendor.backends.native import gemm_choice
from fused_vendor.backends.native.gemm_cost import reaches_power_limit
from fused_vendor.cli import console
from fused_vendor.core.device import KNOWN_GPUS
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.tools.workloads import GemmWorkload

from . import timings_file
from .split import is_held_out
from .timings_file import Times, Timings

BRIEF_FILE = Path(__file__).with_name("timings.jsonl")
SUSTAINED_FILE = Path(__file__).with_name("sustained-timings.jsonl")
WORST_SHOWN = 3


def problem_of(workload: GemmWorkload) -> GemmProblem:
    """As it was timed."""
    return workload.problem(torch.bfloat16, KNOWN_GPUS["sm_90"])


def stored(path: Path, *, held_out: bool) -> Timings:
    return {each: times for each, times in timings_file.read(path).items() if is_held_out(each) == held_out}


def groups(*, held_out: bool) -> dict[str, Timings]:
    """Large shapes are chosen for sustained load, so their brief timings are scored apart."""
    brief = stored(BRIEF_FILE, held_out=held_out)
    large = {each: times for each, times in brief.items() if reaches_power_limit(each.m, each.n, each.k)}
    return {
        "below the power limit": {each: times for each, times in brief.items() if each not in large},
        "large, timed briefly": large,
        "large, sustained": stored(SUSTAINED_FILE, held_out=held_out),
    }


def time_of(config: str, times: Times) -> float:
    """One that was not timed counts as the slowest that was. Sustained races take only the brief leaders."""
    return times.get(config, max(times.values()))


def over_best(timings: Timings) -> dict[GemmWorkload, float]:
    return {
        each: time_of(gemm_choice.fastest(problem_of(each)).name, times) / min(times.values())
        for each, times in timings.items()
    }


@console.command()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for part, held_out in (("Fitted", False), ("Held out", True)):
        for group, timings in groups(held_out=held_out).items():
            ratios = over_best(timings)
            print(
                f"{part}, {group}: {statistics.geometric_mean(ratios.values()):.4f} on {len(ratios)} shapes"
            )
            for each in sorted(ratios, key=ratios.__getitem__, reverse=True)[:WORST_SHOWN]:
                print(f"  {ratios[each]:.2f} at {each.shape} ({each.epilogue})")


if __name__ == "__main__":
    raise SystemExit(main())
