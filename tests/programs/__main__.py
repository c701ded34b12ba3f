"""Checks random programs under `optimize` and the back end. It fails if any differs from its plain self."""

import argparse
import gc
import logging
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter, defaultdict

# The programs run on the CPU. Dynamo would start CUDA, which a forked process could not then use.
os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHINDUCTOR_COMPILE_THREADS="1")

import torch
from tabulate import tabulate

from tests.programs.generator import ENTRIES, entry_of, generate
from tests.programs.shrinking import shrink
from tests.programs.trial import Verdict, check

PROGRAMS_PER_SEED = 10**6
PROGRAMS_PER_PROCESS = 400  # Dynamo keeps a little of each
LONGEST_WAIT = 600  # in seconds. A process that dies gives no answer.


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.programs", description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--entry", choices=ENTRIES, nargs="+", default=ENTRIES, help="default: all")
    parser.add_argument("--program", type=int, nargs="+", help="run only these, as a failure names them")
    parser.add_argument("--shrink", action="store_true", help="shorten a failing program before printing it")
    return parser.parse_args()


def try_program(number):
    try:
        return number, check(generate(number))
    except Exception:
        return number, Verdict(entry_of(number), traceback.format_exc())


def verdicts(numbers, jobs):
    if jobs == 1:
        yield from map(try_program, numbers)
        return
    yield from map(try_program, numbers[:8])  # the processes inherit what these import and cache
    gc.freeze()
    # A fork loses torch's thread pool, and autograd's threads crash if they race to make it again.
    context = multiprocessing.get_context("fork")
    with context.Pool(jobs, torch.set_num_threads, (1,), PROGRAMS_PER_PROCESS) as pool:
        results = pool.imap_unordered(try_program, numbers[8:])
        yield from (results.next(LONGEST_WAIT) for _ in numbers[8:])


def report_failure(number, failure, shrinks):
    source = generate(number)
    if shrinks:
        source = shrink(source)
        failure = check(source).failure
    print(f"# python -m tests.programs --program {number}")
    print(*[f"# {line}" for line in failure.splitlines()], source, sep="\n", flush=True)


def main():
    arguments, start = parse_arguments(), time.monotonic()
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)  # torch logs each error that a program raises on purpose
    first = arguments.seed * PROGRAMS_PER_SEED
    wanted = (n for n in range(first, first + PROGRAMS_PER_SEED) if entry_of(n) in arguments.entry)
    numbers = arguments.program or [n for _, n in zip(range(arguments.programs), wanted, strict=False)]
    gc.freeze()
    counts, failed = defaultdict(Counter), []
    for number, verdict in verdicts(numbers, arguments.jobs):
        counts[verdict.entry].update(verdict.counts())
        if verdict.failure:
            failed.append(number)
            report_failure(number, verdict.failure, arguments.shrink)
        if time.monotonic() - start > arguments.seconds:
            break
    total, entries = sum(counts.values(), Counter()), sorted(counts)
    names = [*Verdict("").counts()]
    rows = [[name, *[counts[each][name] for each in entries]] for name in names + sorted({*total} - {*names})]
    print(tabulate(rows, ["", *entries], "github"))
    print(
        f"{total['programs']} programs in {time.monotonic() - start:.0f} s, {len(failed)} failed",
        *sorted(failed),
    )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
