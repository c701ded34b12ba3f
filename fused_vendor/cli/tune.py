"""Time the candidate kernels for some calls on this GPU, and save the winners."""

import argparse
import sys
from functools import partial

import torch
from tabulate import tabulate

from fused_vendor.backends import AUTOMATIC_BACKENDS
from fused_vendor.cli.arguments import DTYPES_BY_NAME, add_workload_arguments, parse_device, workloads_from
from fused_vendor.cli.console import CommandError, show
from fused_vendor.cli.parser import any_of, user_path
from fused_vendor.runtime.tuning import store
from fused_vendor.tools import memory, tuner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", **any_of(DTYPES_BY_NAME), default=["bfloat16"])
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N")
    parser.add_argument("--backend", **any_of(AUTOMATIC_BACKENDS), default=list(AUTOMATIC_BACKENDS))
    parser.add_argument("--exhaustive", action="store_true", help="time unlikely configurations too")
    parser.add_argument("--file", type=user_path, help="default: the file that the library reads")
    add_workload_arguments(parser, required=True)


def run(arguments: argparse.Namespace) -> None:
    workloads = workloads_from(arguments)
    device = parse_device(arguments.device)
    if device.kind == "cpu":
        raise CommandError("tuning needs a GPU")
    path = arguments.file or store.path_for(device)
    store.check_can_save(path, device)
    jobs = [(workload, DTYPES_BY_NAME[name]) for workload in workloads for name in arguments.dtype]
    for workload, dtype in jobs:
        if shortage := memory.shortage(workload, dtype, device):
            raise CommandError(shortage)
    backends, exhaustive = arguments.backend, arguments.exhaustive
    fields = {job: tuner.candidates(*job, device, backends, exhaustive=exhaustive) for job in jobs}
    tuner.build_all([(w.problem(dtype, device), each) for w, dtype in fields for each in fields[w, dtype]])
    failures = []
    for (workload, dtype), field in fields.items():
        try:
            with torch.cuda.device(device.index):
                times = memory.run_if_it_fits(partial(tuner.measure, workload, dtype, device, field))
        except memory.DoesNotFit as reason:
            failures.append(f"{workload.shape} in {dtype} was skipped: {reason}")
            continue
        if not times:
            failures.append(f"{' and '.join(backends)} cannot run {workload.shape} in {dtype}")
            continue
        entry = tuner.entry_for(workload, dtype, device, times)
        store.save(path, device, [entry])
        show(f"{entry['op']} {entry['bucket']} {entry['dtype']}: {len(times)} candidates", sys.stdout)
        show(tabulate(entry["ranking"], "keys", floatfmt=".1f"), sys.stdout, end="\n\n")
    if len(failures) < len(fields):
        show(f"Saved to {path}", sys.stdout)
    if failures:
        raise CommandError("; ".join(failures))
