"""Checks random calls of every op against float64, in parallel processes. It fails if any is wrong."""

import argparse
import itertools
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch
from tabulate import tabulate

from fused_vendor.backends import BACKENDS
from fused_vendor.backends.opencl import driver
from fused_vendor.build.jobs import usable_cores
from fused_vendor.core.device import missing_gpu
from tests.fuzz.calls import Case, backends_of
from tests.fuzz.fp8 import ALL_OPS
from tests.fuzz.trial import Outcome, run_case

CASES_PER_SEED = 10**6


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    several = {"nargs": "+", "action": "extend"}
    parser.add_argument("--op", choices=ALL_OPS, metavar="OP", help="default: all", **several)
    parser.add_argument("--backend", choices=["auto", *BACKENDS], help="default: all that can run", **several)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60, help="start no case after this long")
    parser.add_argument("--case", type=int, help="run only this case, as a failure names it")
    parser.add_argument("--processes", type=int, default=min(16, usable_cores()))
    parser.add_argument("--build-cutlass", action="store_true", help="else only its cached variants run")
    parser.add_argument("--least-calls", type=int, default=1, help="fail with fewer, or if an op has none")
    return parser.parse_args()


def work_through(cases, deadline, *options):
    """In a process of its own, which is replaced when a case may have ruined it."""
    outcomes, worker = [], None
    while time.monotonic() < deadline and (case := next(cases, None)):
        context = multiprocessing.get_context("forkserver")
        worker = worker or ProcessPoolExecutor(1, context, torch.set_num_threads, (1,))
        try:
            outcome = worker.submit(run_case, case, *options).result()
        except BrokenProcessPool:
            outcome = Outcome(case, failure="the process died", lost_context=True)
        outcomes.append(outcome)
        if outcome.failure:
            print(f"{case}  # {outcome.failure}; {outcome.call}", flush=True)
        if outcome.lost_context:
            worker = worker.shutdown()
    if worker:
        worker.shutdown()
    return outcomes


def summary(outcomes, name, group_of):
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[group_of(outcome.case)].append(outcome)
    rows = [
        [
            group,
            sum(bool(each.calls or each.failure) for each in members),
            sum(each.calls for each in members),
            sum(each.batched for each in members),
            len(set().union(*[each.kernels for each in members])),
            sum(bool(each.failure) for each in members),
        ]
        for group, members in sorted(groups.items())
    ]
    return tabulate(rows, [name, "cases", "calls", "of them batched", "distinct kernels", "wrong"], "github")


def main():
    arguments = parse_arguments()
    device, usable = "cuda", ["auto", *BACKENDS]
    os.environ.setdefault("PYTHONWARNINGS", "ignore")  # the workers' warnings would bury the failures
    if missing_gpu():
        os.environ["TRITON_INTERPRET"] = "1"
        device, usable = "cpu", ["triton", "torch"]
    usable = [each for each in usable if each != "opencl"]
    if not (obstacle := driver.obstacle()):
        usable.append("opencl")
    elif "opencl" in (arguments.backend or ()):
        sys.exit(obstacle.message)
    pairs = [
        (name, backend)
        for name in arguments.op or ALL_OPS
        for backend in backends_of(ALL_OPS[name])
        if backend in usable and backend in (arguments.backend or usable)
    ]
    if not pairs:
        sys.exit(f"None of these ops can run on these back ends on the {device} device.")
    if arguments.case is None:
        first = arguments.seed * CASES_PER_SEED
        # Threads can share an iterator that is built of itertools alone.
        numbers = itertools.count(first)
        cases = map(Case, *map(itertools.cycle, zip(*pairs, strict=True)), numbers)
    else:
        cases = iter([Case(*pair, arguments.case) for pair in pairs])

    multiprocessing.set_forkserver_preload(["tests.fuzz.trial", "torch._dynamo"])
    job = (cases, time.monotonic() + arguments.seconds, device, arguments.build_cutlass)
    with ThreadPoolExecutor(arguments.processes) as threads:
        futures = [threads.submit(work_through, *job) for _ in range(arguments.processes)]
    outcomes = [outcome for future in futures for outcome in future.result()]
    print(summary(outcomes, "op", lambda case: case.op), end="\n\n")
    print(summary(outcomes, "back end", lambda case: case.backend))
    if any(outcome.failure for outcome in outcomes):
        sys.exit(1)
    if (calls := sum(outcome.calls for outcome in outcomes)) < arguments.least_calls:
        sys.exit(f"Only {calls} calls were judged. Give it more --seconds.")
    missed = set(pairs) - {(each.case.op, each.case.backend) for each in outcomes if each.calls}
    if missed and arguments.least_calls > 1:
        sys.exit(f"No call was judged for {sorted(missed)}. Give it more --seconds.")


if __name__ == "__main__":
    main()
