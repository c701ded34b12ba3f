"""Times the native GEMM's contending configurations on random shapes."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks.cost_model.shapes import sustained_workloads, training_workloads
from fused_vendor.backends.native import gemm_cost
from fused_vendor.cli.arguments import parse_device
from fused_vendor.device import DeviceFacts
from fused_vendor.timing import Schedule
from fused_vendor.tuning import tuner
from fused_vendor.workloads import GemmWorkload

DTYPE = torch.bfloat16
# Short rounds, so that all configurations meet the same clock.
BRIEF = Schedule(rounds=4, round_ms=1, warmup=1)
# Long rounds, so that each meets the clock that its own use of power allows.
SUSTAINED = Schedule(rounds=4, round_ms=100)
SUSTAINED_CONFIGS = 6


def _field(workload: GemmWorkload, device: DeviceFacts, *, sustained: bool) -> list[tuner.Candidate]:
    problem, native = workload.problem(DTYPE, device), workload.op.implementation("native")
    assert native is not None
    configs = gemm_cost.contenders(problem)
    if sustained:
        configs = [configs[i] for i in gemm_cost.brief_microseconds(configs, problem).argsort()]
        # The leaders in brief rounds are seldom cooperative, yet those use the least power.
        cooperative = [config for config in configs if config.name.startswith("cooperative")]
        configs = list(dict.fromkeys([*cooperative[:2], *configs]))[:SUSTAINED_CONFIGS]
    return [(native, config.name) for config in configs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="gets a line of JSON for each shape that it lacks")
    parser.add_argument("--sustained", action="store_true", help="time large shapes at the power limit")
    arguments = parser.parse_args()
    device, sustained = parse_device("cuda"), arguments.sustained
    lines = arguments.output.read_text().splitlines() if arguments.output.exists() else []
    done = {GemmWorkload(**json.loads(line)["workload"]) for line in lines}
    workloads = [
        each for each in (sustained_workloads if sustained else training_workloads)() if each not in done
    ]
    fields = {each: _field(each, device, sustained=sustained) for each in workloads}
    tuner.build_all([(job.problem(DTYPE, device), each) for job, field in fields.items() for each in field])
    with arguments.output.open("a") as stream:
        for workload, field in tqdm(fields.items()):
            times = tuner.measure(workload, DTYPE, device, field, SUSTAINED if sustained else BRIEF)
            microseconds = {config: round(time, 2) for (_, config), time in times.items()}
            print(
                json.dumps({"workload": dataclasses.asdict(workload), "us": microseconds}),
                file=stream,
                flush=True,
            )


if __name__ == "__main__":
    main()
