"""The JSON that a run saves. docs/benchmarks.md describes its fields."""

from __future__ import annotations

import datetime
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

import torch

import fused_vendor
from fused_vendor.build import BuildError, toolchain
from fused_vendor.device import DeviceFacts
from fused_vendor.files import read_versioned, write_atomically
from fused_vendor.tuning import usage

FORMAT = "fused-vendor-benchmark"
VERSION = 1

Results = dict[str, Any]


class ResultFileError(ValueError):
    """The file is not a result file that this release can read."""


def _versions() -> dict[str, str | None]:
    finders = {
        "triton": lambda: importlib.metadata.version("triton"),
        "nvcc": lambda: toolchain.find_toolkit().version,
        "cutlass": lambda: toolchain.find_cutlass().version,
    }
    versions: dict[str, str | None] = {
        "fused_vendor": fused_vendor.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for name, find in finders.items():
        try:
            versions[name] = find()
        except (BuildError, importlib.metadata.PackageNotFoundError):
            versions[name] = None
    return versions


def assemble(device: DeviceFacts, cases: list[dict[str, Any]]) -> Results:
    return {
        "format": FORMAT,
        "version": VERSION,
        "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
        "device": device.name,
        "gpu": device.kind != "cpu",
        "versions": _versions(),
        "cases": cases,
        "autotune_registry": usage.entries(),
    }


def save(path: Path, results: Results) -> None:
    write_atomically(path, json.dumps(results, indent=1) + "\n")


def load(path: Path) -> Results:
    return read_versioned(path, FORMAT, VERSION, "a benchmark result", ResultFileError)


def path_named(case: dict[str, Any], name: str) -> dict[str, Any] | None:
    """`auto`'s row also stands for the back end that it took."""
    return next((row for row in case["paths"] if name in (row["path"], row.get("backend"))), None)


def fastest(case: dict[str, Any], kind: str) -> dict[str, Any]:
    return next(row for row in case["paths"] if row["kind"] == kind)


def over_yardstick(case: dict[str, Any], row: dict[str, Any]) -> float:
    return row["p50_us"] / fastest(case, "yardstick")["p50_us"]
