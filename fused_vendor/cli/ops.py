"""Show what has run on which hardware, what only compiles for it, and what takes plain torch."""

import argparse

from fused_vendor.backends import KERNEL_BACKENDS
from fused_vendor.cli.parser import any_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", **any_of(KERNEL_BACKENDS), help="a table for each of these back ends")


def run(arguments: argparse.Namespace) -> None:
    from fused_vendor.tools import coverage  # it imports the extras, which no other command needs

    if len(backends := arguments.backend or [None]) == 1:
        print(coverage.table(backends[0]))
    else:
        print(*[f"## {backend}\n\n{coverage.table(backend)}" for backend in backends], sep="\n\n")
