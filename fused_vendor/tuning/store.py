"""The tuning file: the fastest back ends and configurations that `tune` found. See docs/tuning.md."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

from fused_vendor.build import cache_dir
from fused_vendor.checks import dtype_name
from fused_vendor.device import DeviceFacts
from fused_vendor.files import read_versioned, write_atomically
from fused_vendor.registry import Op

FORMAT = "fused-vendor-tuning"
VERSION = 1
PACKAGE = Path(__file__).resolve().parents[1]
KEY_FIELDS = ("op", "bucket", "dtype", "kernel_version")

Entry = dict[str, Any]


class TuningFileError(ValueError):
    """The file is damaged, or is for another GPU or format version."""


def path_for(device: DeviceFacts) -> Path:
    if chosen := os.environ.get("FUSED_VENDOR_TUNING_FILE"):
        return Path(chosen).expanduser()
    return cache_dir() / "tuning" / f"{re.sub(r'[^a-z0-9]+', '-', gpu_name(device).lower()).strip('-')}.json"


def gpu_name(device: DeviceFacts) -> str:
    return f"{device.name} ({device.sm_count} SMs)"


@functools.cache
def kernel_version(op: Op[Any]) -> str:
    """A digest of the op's kernel sources: timings of other code say nothing about these."""
    patterns = sorted({pattern for each in op.implementations for pattern in each.sources})
    digest = hashlib.sha256()
    for pattern in patterns:
        for path in sorted(PACKAGE.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def key_of(op: Op[Any], problem: Any) -> tuple[str, ...]:
    return op.name, problem.bucket(), dtype_name(problem.dtype), kernel_version(op)


def _is_entry(entry: Any) -> bool:
    def has_text(record: Any, names: tuple[str, ...]) -> bool:
        return isinstance(record, dict) and all(isinstance(record.get(name), str) for name in names)

    if not has_text(entry, KEY_FIELDS) or not isinstance(entry.get("ranking"), list):
        return False
    return all(has_text(place, ("backend", "config")) for place in entry["ranking"])


def read(path: Path, device: DeviceFacts) -> dict[tuple[str, ...], Entry]:
    """The entries by key; none if there is no file."""
    try:
        content = read_versioned(path, FORMAT, VERSION, "a tuning file", TuningFileError)
    except TuningFileError as error:
        if isinstance(error.__cause__, (FileNotFoundError, NotADirectoryError)):
            return {}
        raise
    if content.get("gpu") != gpu_name(device):
        raise TuningFileError(f"{path} was tuned on {content.get('gpu')}, not on {gpu_name(device)}")
    entries = content.get("entries")
    if not isinstance(entries, list) or not all(map(_is_entry, entries)):
        raise TuningFileError(f"{path} has a malformed entry")
    return {tuple(entry[name] for name in KEY_FIELDS): entry for entry in entries}


@functools.cache
def _loaded(path: Path, device: DeviceFacts) -> dict[tuple[str, ...], Entry]:
    try:
        return read(path, device)
    except TuningFileError as error:
        warnings.warn(f"{error}. fused_vendor uses its default configurations.", RuntimeWarning, stacklevel=2)
        return {}


def lookup(op: Op[Any], problem: Any) -> dict[str, str]:
    """The tuned configuration of each back end, fastest first."""
    if problem.device.kind not in ("cuda", "hip"):
        return {}
    entries = _loaded(path_for(problem.device), problem.device)
    entry = entries.get(key_of(op, problem)) if entries else None
    return {place["backend"]: place["config"] for place in entry["ranking"]} if entry else {}


def save(path: Path, device: DeviceFacts, entries: list[Entry]) -> None:
    """Adds `entries` to the file, atomically. A file that cannot be understood is left as it is."""
    from filelock import FileLock

    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        merged = read(path, device) | {tuple(entry[name] for name in KEY_FIELDS): entry for entry in entries}
        content = {
            "format": FORMAT,
            "version": VERSION,
            "gpu": gpu_name(device),
            "entries": [*merged.values()],
        }
        write_atomically(path, json.dumps(content, indent=1))
    _loaded.cache_clear()
