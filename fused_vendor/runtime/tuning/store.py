"""The tuning file: the fastest back ends and configurations that `tune` found. See docs/tuning.md."""

import contextlib
import functools
import json
import os
import re
import warnings
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

from fused_vendor.backends import AUTOMATIC_BACKENDS
from fused_vendor.build import cache_dir
from fused_vendor.build.sources import source_version
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.files import TEXT, check_writable, is_stream, read_versioned, write_atomically
from fused_vendor.core.op import Op
from fused_vendor.core.spellings import name_among
from fused_vendor.runtime.tuning.entries import SCHEMA, Entry, Key, key, understood

FORMAT = "fused-vendor-tuning"
VERSION = 1

VARIABLE = "FUSED_VENDOR_TUNING_FILE"


class TuningFileError(ValueError):
    """The file is damaged, or is for another GPU or format version."""


def path_for(device: DeviceFacts) -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(os.path.expanduser(chosen))
    return cache_dir() / "tuning" / f"{re.sub(r'[^a-z0-9]+', '-', gpu_name(device).lower()).strip('-')}.json"


def gpu_name(device: DeviceFacts) -> str:
    return f"{device.name} ({device.sm_count} SMs)"


@functools.cache
def kernel_version(op: Op[Any]) -> str:
    """A hash of the source of the op's kernels: timings of other code say nothing about these."""
    tuned = [each for each in op.implementations if each.backend in AUTOMATIC_BACKENDS]
    return source_version(file for each in tuned for file, _ in each.entries)


def key_of(op: Op[Any], problem: Any) -> Key:
    return op.name, problem.bucket(), dtype_name(problem.dtype), kernel_version(op)


def content_of(path: Path, device: DeviceFacts) -> dict[str, Any]:
    """The file as it is written, or what a new one would hold."""
    schema = {"gpu": TEXT, "entries": [SCHEMA]}
    try:
        content = read_versioned(path, FORMAT, VERSION, "a tuning file", TuningFileError, schema)
    except TuningFileError as error:
        if isinstance(error.__cause__, (FileNotFoundError, NotADirectoryError)):
            return {"format": FORMAT, "version": VERSION, "gpu": gpu_name(device), "entries": []}
        raise
    if not name_among(content["gpu"], [gpu_name(device)]):
        raise TuningFileError(f"{path} was tuned on {content['gpu']}, not on {gpu_name(device)}")
    return content


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


_warn_once = functools.cache(_warn)


def _describe(path: Path, entry: Entry) -> str:
    return f"{path}, entry {entry['op']} {entry['bucket']} {entry['dtype']}"


def read(path: Path, device: DeviceFacts) -> dict[Key, Entry]:
    """The entries by key; none if there is no file. Each entry with unclear parts gets one warning."""
    if path == Path(os.devnull):
        return {}
    if os.environ.get(VARIABLE) and path == path_for(device) and not os.path.exists(path):
        _warn(f"{VARIABLE} names {path}, which does not exist. fused_vendor uses its default configurations.")
        return {}
    entries: dict[Key, Entry] = {}
    for written in content_of(path, device)["entries"]:
        entry, doubts = understood(written)
        if key(entry) in entries:
            doubts.append("it replaces an earlier entry for the same calls")
        if doubts:
            _warn(f"{_describe(path, written)}: {'; '.join(doubts)}")
        entries[key(entry)] = entry
    return entries


@functools.cache
def _loaded(path: Path, device: DeviceFacts) -> dict[Key, Entry]:
    try:
        return read(path, device)
    except TuningFileError as error:
        _warn(f"{error}. fused_vendor uses its default configurations.")
        return {}


def has_entries(op: Op[Any], device: DeviceFacts) -> bool:
    is_gpu = device.kind in ("cuda", "hip")
    return is_gpu and any(name == op.name for name, *_ in _loaded(path_for(device), device))


def lookup(op: Op[Any], problem: Any) -> dict[str, str]:
    """The tuned configuration of each back end, fastest first."""
    if problem.device.kind not in ("cuda", "hip"):
        return {}
    path = path_for(problem.device)
    entries = _loaded(path, problem.device)
    if not entries or not (entry := entries.get(key_of(op, problem))):
        return {}
    configs: dict[str, str] = {}
    refused = []
    for backend, config in map(itemgetter("backend", "config"), entry["ranking"]):
        if backend not in configs and (kernels := op.implementation(backend)):
            configs[backend] = config
            # A back end judges a configuration only for a given problem, so `read` cannot tell.
            if not (kernels.decline(problem) or kernels.accepts(problem, config)):
                refused += [f"{backend} has no configuration {config!r} for this call, and takes its default"]
    if refused:
        _warn_once(f"{_describe(path, entry)}: {'; '.join(refused)}")
    return configs


def check_can_save(path: Path, device: DeviceFacts) -> None:
    check_writable(path, new_folders=True)
    if is_stream(path):
        raise TuningFileError(f"{path} must be a regular file, since results are merged into it")
    content_of(path, device)


@contextlib.contextmanager
def editing(path: Path, device: DeviceFacts, lock_seconds: float = -1) -> Iterator[dict[str, Any]]:
    """The file's content, which is written back atomically. No other process writes in between."""
    from filelock import FileLock

    check_can_save(path, device)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock", timeout=lock_seconds):
        yield (content := content_of(path, device))
        write_atomically(path, json.dumps(content, indent=1))


def save(path: Path, device: DeviceFacts, entries: list[Entry]) -> None:
    """Adds `entries` to the file. Whatever cannot be understood is left as it is."""
    new = {key(entry): entry for entry in entries}
    with editing(path, device) as content:
        kept = [entry for entry in content["entries"] if key(understood(entry)[0]) not in new]
        content["entries"] = [*kept, *new.values()]
    _loaded.cache_clear()
