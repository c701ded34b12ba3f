"""Times the native GEMM's contending configurations on random shapes."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks.cost_model.shapes import training_workloads
from fused_vendor.backends.native.gemm_cost import contenders
from fused_vendor.cli.arguments import parse_device
from fused_vendor.timing import Schedule
from fused_vendor.tuning import tuner
from fused_vendor.workloads import GemmWorkload

DTYPE = torch.bfloat16
# Short rounds, so that all configurations meet the same clock.
SCHEDULE = Schedule(rounds=4, round_ms=1, warmup=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="gets a line of JSON for each shape that it lacks")
    arguments = parser.parse_args()
    device = parse_device("cuda")
    fields = {}
    lines = arguments.output.read_text().splitlines() if arguments.output.exists() else []
    done = {GemmWorkload(**json.loads(line)["workload"]) for line in lines}
    for workload in (each for each in training_workloads() if each not in done):
        native = workload.op.implementation("native")
        assert native is not None
        fields[workload] = [(native, config.name) for config in contenders(workload.problem(DTYPE, device))]
    tuner.build_all([(job.problem(DTYPE, device), each) for job, field in fields.items() for each in field])
    with arguments.output.open("a") as stream:
        for workload, field in tqdm(fields.items()):
            times = tuner.measure(workload, DTYPE, device, field, SCHEDULE)
            microseconds = {config: round(time, 2) for (_, config), time in times.items()}
            print(
                json.dumps({"workload": dataclasses.asdict(workload), "us": microseconds}),
                file=stream,
                flush=True,
            )


if __name__ == "__main__":
    main()
