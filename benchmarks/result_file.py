"""The JSON that a run saves. docs/benchmarks.md describes its fields."""

from __future__ import annotations

import datetime
import importlib.metadata
import json
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import fused_vendor
from fused_vendor.build import BuildError, toolchain
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.files import (
    AMOUNT,
    FLAG,
    NUMBER,
    OBJECT,
    POSITIVE,
    TEXT,
    Kind,
    read_versioned,
    write_atomically,
)
from fused_vendor.runtime import usage

FORMAT = "fused-vendor-benchmark"
VERSION = 1

Results = dict[str, Any]

_PATH = {
    "path": TEXT,
    "kind": Kind('"ours", "peer" or "yardstick"', lambda value: value in ("ours", "peer", "yardstick")),
    **dict.fromkeys(("p50_us", "p99_us", "samples?"), POSITIVE),
    **dict.fromkeys(("host_us?", "launches?", "peak_mib?"), AMOUNT),
    **dict.fromkeys(("host_p50_us?", "host_p99_us?", "plans?"), AMOUNT),
    **dict.fromkeys(("kernel_us?", "transfer_us?"), AMOUNT),
    **dict.fromkeys(("gpu_us?", "cache_tokens?", "tokens_per_s?"), POSITIVE),
    **dict.fromkeys(("first_token_p99_us?", "next_token_p99_us?"), AMOUNT),
    "kernels_us?": OBJECT,
    **dict.fromkeys(("backend?", "kernel?", "config?", "note?"), TEXT),
    "max_abs_error?": NUMBER,
}
_CASE = {
    **dict.fromkeys(("name", "op", "shape", "detail", "dtype"), TEXT),
    **dict.fromkeys(("flops", "bytes"), AMOUNT),
    **dict.fromkeys(("skipped", "wrong", "sources?"), OBJECT),
    "paths": [_PATH],
}
SCHEMA = {
    "cases": [_CASE],
    "skipped_cases?": [dict.fromkeys(("name", "dtype", "reason"), TEXT)],
    "date": TEXT,
    "device": TEXT,
    "gpu": FLAG,
    "versions": OBJECT,
    "autotune_registry": [{"backend": TEXT}],
}


class ResultFileError(ValueError):
    """The file is not a result file that this release can read."""


def _versions() -> dict[str, str | None]:
    finders = {
        "triton": lambda: importlib.metadata.version("triton"),
        "vllm": lambda: importlib.metadata.version("vllm"),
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


def assemble(
    device: DeviceFacts, cases: list[dict[str, Any]], skipped_cases: Sequence[dict[str, str]] = ()
) -> Results:
    return {
        "format": FORMAT,
        "version": VERSION,
        "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
        "device": device.name,
        "gpu": device.kind != "cpu",
        "versions": _versions(),
        "cases": cases,
        "skipped_cases": list(skipped_cases),
        "autotune_registry": usage.entries(),
    }


def save(path: Path, results: Results) -> None:
    write_atomically(path, json.dumps(results, indent=1) + "\n")


def load(path: Path) -> Results:
    results = read_versioned(path, FORMAT, VERSION, "a benchmark result", ResultFileError, SCHEMA)
    for index, case in enumerate(results["cases"]):
        if not any(row["kind"] == "yardstick" for row in case["paths"]):
            raise ResultFileError(f'{path}: cases[{index}].paths has none whose kind is "yardstick"')
        if any(row["path"] == "auto" and not row.get("backend") for row in case["paths"]):
            raise ResultFileError(f'{path}: cases[{index}].paths has an "auto" with no backend')
    return results


def path_named(case: dict[str, Any], name: str) -> dict[str, Any] | None:
    """`auto`'s row also stands for the back end that it took."""
    return next((row for row in case["paths"] if name in (row["path"], row.get("backend"))), None)


def fastest(case: dict[str, Any], kind: str) -> dict[str, Any]:
    if not (rows := [row for row in case["paths"] if row["kind"] == kind]):
        raise ResultFileError(f"the case {case['name']} ({case['dtype']}) has no path of kind {kind}")
    return min(rows, key=lambda row: row["p50_us"])


def over_yardstick(case: dict[str, Any], row: dict[str, Any]) -> float:
    return row["p50_us"] / fastest(case, "yardstick")["p50_us"]
