"""Which kernels' source a measurement ran, so that it is published only until that source changes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from fused_vendor.build.sources import source_version
from fused_vendor.runtime import torch_ops, usage


def sources_of(kernels: Iterable[tuple[str, str]]) -> dict[str, str]:
    """From pairs of an op and a back end: each of their files, with a hash of it and all behind it."""
    implementations = [torch_ops.DEFINED[op].implementation(backend) for op, backend in kernels]
    files = {file for each in implementations if each for file, _ in each.entries}
    return {file: source_version([file]) for file in sorted(files)}


def _calls() -> Counter[tuple[str, str]]:
    calls: Counter[tuple[str, str]] = Counter()
    for entry in usage.entries():
        for backend in entry["backend"].split("+"):
            calls[entry["op"], backend] += entry["hits"] + entry["misses"]
    return calls


def with_sources(measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The measured case, with the sources of all that it called."""
    before = _calls()
    return measure() | {"sources": sources_of(_calls() - before)}


def is_current(record: dict[str, Any]) -> bool:
    sources = record.get("sources")
    return sources is not None and all(source_version([file]) == old for file, old in sources.items())
