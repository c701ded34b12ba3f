"""Rank the back ends and their peers on this machine."""

import importlib
from collections.abc import Sequence
from pathlib import Path

import fused_vendor


def main(argv: Sequence[str], command: str) -> int:
    """It parses its own flags, so that the other commands need not import the benchmarks."""
    package = Path(fused_vendor.__file__).parent
    if not (package / "benchmarks").is_dir():  # a checkout has them beside the package
        fused_vendor.__path__.append(str(package.parent))
    return int(importlib.import_module("fused_vendor.benchmarks.run_all").main(argv, command=command))
