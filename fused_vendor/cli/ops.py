"""Show what has run on which hardware, what only compiles for it, and what takes plain torch."""

from __future__ import annotations

import argparse

from fused_vendor.backends import BACKENDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=BACKENDS[:-1], help="only this back end's ops")


def run(arguments: argparse.Namespace) -> None:
    from fused_vendor import coverage  # it imports the extras, which no other command needs

    print(coverage.table(arguments.backend))
