"""Time the candidate kernels for some calls on this GPU, and save the winners."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from tabulate import tabulate

from fused_vendor.backends import BACKENDS
from fused_vendor.cli.arguments import (
    DTYPES_BY_NAME,
    CommandError,
    add_workload_arguments,
    parse_device,
    workloads_from,
)
from fused_vendor.tuning import store, tuner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kernels = [backend for backend in BACKENDS if backend != "torch"]
    parser.add_argument("--dtype", choices=DTYPES_BY_NAME, nargs="+", default=["bfloat16"])
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N")
    parser.add_argument("--backend", choices=kernels, nargs="+", default=kernels)
    parser.add_argument("--exhaustive", action="store_true", help="time unlikely configurations too")
    parser.add_argument("--file", type=Path, help="default: the file that the library reads")
    add_workload_arguments(parser, required=True)


def run(arguments: argparse.Namespace) -> None:
    workloads = workloads_from(arguments)
    device = parse_device(arguments.device)
    if device.kind == "cpu":
        raise CommandError("tuning needs a GPU")
    path = arguments.file or store.path_for(device)
    store.read(path, device)  # a file that cannot take the results should stop us now
    fields = {
        (workload, dtype): tuner.candidates(
            workload, dtype, device, arguments.backend, exhaustive=arguments.exhaustive
        )
        for workload in workloads
        for dtype in map(DTYPES_BY_NAME.__getitem__, arguments.dtype)
    }
    tuner.build_all(
        [(job.problem(dtype, device), each) for (job, dtype), all in fields.items() for each in all]
    )
    for (workload, dtype), field in fields.items():
        with torch.cuda.device(device.index):
            times = tuner.measure(workload, dtype, device, field)
        if not times:
            raise CommandError(f"{' and '.join(arguments.backend)} cannot run {workload.shape} in {dtype}")
        entry = tuner.entry_for(workload, dtype, device, times)
        store.save(path, device, [entry])
        print(f"{entry['op']} {entry['bucket']} {entry['dtype']}: {len(times)} candidates")
        print(tabulate(entry["ranking"], "keys", floatfmt=".1f"), end="\n\n")
    print(f"Saved to {path}")
