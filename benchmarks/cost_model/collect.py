"""Times the native GEMM's contending configurations on random shapes."""

from __future__ import annotations

import statistics
from collections.abc import Iterable

import torch
from tqdm import tqdm

from fused_vendor.backends.native import gemm_choice
from fused_vendor.cli import console
from fused_vendor.cli.arguments import parse_device
from fused_vendor.cli.parser import Parser, user_path
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.files import check_writable
from fused_vendor.tools import tuner
from fused_vendor.tools.timing import Schedule
from fused_vendor.tools.workloads import GemmWorkload

from .. import signals
from . import timings_file
from .shapes import sustained_workloads, training_workloads
from .timings_file import Times

DTYPE = torch.bfloat16
# Short rounds, so that all configurations meet the same clock.
BRIEF = Schedule(rounds=4, round_ms=1, warmup=1)
# Long rounds, so that each meets the clock that its own use of power allows.
SUSTAINED = Schedule(rounds=4, round_ms=100)
SUSTAINED_CONFIGS = 6
# Stored configurations that race again beside a new one, since the clock differs from run to run.
ANCHORS = 3


def _field(workload: GemmWorkload, configs: Iterable[str]) -> list[tuner.Candidate]:
    native = workload.op.implementation("native")
    assert native is not None
    return [(native, config) for config in configs]


def _race(workload: GemmWorkload, device: DeviceFacts, configs: Iterable[str], schedule: Schedule) -> Times:
    times = tuner.measure(workload, DTYPE, device, _field(workload, configs), schedule)
    return {config: time for (_, config), time in times.items()}


def _sustained(workload: GemmWorkload, device: DeviceFacts, configs: list[str]) -> Times:
    ranked = _race(workload, device, configs, BRIEF)
    # The leaders in brief rounds are seldom cooperative, yet those use the least power.
    cooperative = [config for config in ranked if config.startswith("cooperative")]
    leaders = list(dict.fromkeys([*cooperative[:2], *ranked]))[:SUSTAINED_CONFIGS]
    return _race(workload, device, leaders, SUSTAINED)


def with_new_times(stored: Times, raced: Times) -> Times:
    """The new ones are scaled to the clock that the stored ones met."""
    ratios = [stored[config] / time for config, time in raced.items() if config in stored]
    scale = statistics.geometric_mean(ratios or [1])
    return {config: time * scale for config, time in raced.items()} | stored


def _to_race(workload: GemmWorkload, device: DeviceFacts, stored: Times) -> list[str]:
    contenders = [config.name for config in gemm_choice.ranked(workload.problem(DTYPE, device))]
    untimed = [config for config in contenders if config not in stored]
    anchors = sorted(set(contenders) & set(stored), key=stored.__getitem__)[:ANCHORS]
    return untimed and untimed + anchors


@console.command()
def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("output", type=user_path, help="gets the timings that it lacks")
    parser.add_argument("--sustained", action="store_true", help="time large shapes at the power limit")
    arguments = parser.parse_args()
    check_writable(arguments.output)
    timings = timings_file.read(arguments.output) if arguments.output.is_file() else {}
    device, sustained = parse_device("cuda"), arguments.sustained
    workloads = (
        [each for each in sustained_workloads() if each not in timings] if sustained else training_workloads()
    )
    races = {
        each: configs for each in workloads if (configs := _to_race(each, device, timings.get(each, {})))
    }
    tuner.build_all(
        [
            (job.problem(DTYPE, device), each)
            for job, configs in races.items()
            for each in _field(job, configs)
        ]
    )
    try:
        with signals.stopping_as_on_ctrl_c():
            for workload, configs in tqdm(races.items()):
                raced = (
                    _sustained(workload, device, configs)
                    if sustained
                    else _race(workload, device, configs, BRIEF)
                )
                timings[workload] = with_new_times(timings.get(workload, {}), raced)
    finally:
        timings_file.write(arguments.output, timings)


if __name__ == "__main__":
    raise SystemExit(main())
