"""The outcomes of races between a rewrite and torch, which the tuning file keeps beside its entries.

They are one more field of format version 1, so every release opens the file, and keeps them when it tunes.
"""

import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from fused_vendor.backends import AUTOMATIC_BACKENDS
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.files import AMOUNT, TEXT, Kind, bad_fields
from fused_vendor.runtime.tuning import store

FIELD = "races"
# Installs of several versions may share the file, so expired outcomes go only as the oldest.
MOST_KEPT = 2000
_SCHEMA = {
    **dict.fromkeys(("rewrite", "calls", "version", "finding"), TEXT),
    "backend?": Kind("a back end", AUTOMATIC_BACKENDS.__contains__),
    "unfinished_in?": AMOUNT,
}


@dataclass(frozen=True)
class RaceOutcome:
    rewrite: str  # for readers
    calls: str  # a checksum of what was raced
    version: str  # a checksum of all else that it depends on
    finding: str
    backend: str | None = None  # the winner, if it is one of ours
    unfinished_in: float | None = None  # if nothing was decided: the seconds that all races were allowed


def _parsed(written: Any) -> RaceOutcome | None:
    if any(bad_fields(written, _SCHEMA)):
        return None
    return RaceOutcome(*[written.get(each.name) for each in fields(RaceOutcome)])


def _written(content: dict[str, Any], path: Path) -> list[Any]:
    if not isinstance(written := content.get(FIELD, []), list):
        raise store.TuningFileError(f"{path}: {FIELD} must be a list")
    return written


def read(path: Path, device: DeviceFacts, version: str) -> dict[str, RaceOutcome]:
    """Those that have not expired, by their calls. One that cannot be understood counts as never raced."""
    if path == Path(os.devnull):
        return {}
    found = map(_parsed, _written(store.content_of(path, device), path))
    return {each.calls: each for each in found if each and each.version == version}


def prepare(path: Path, device: DeviceFacts, lock_seconds: float) -> None:
    """Writes the file, and so raises if it could not take an outcome."""
    with store.editing(path, device, lock_seconds):
        pass


def save(path: Path, device: DeviceFacts, new: RaceOutcome, lock_seconds: float = -1) -> RaceOutcome:
    """It gives the outcome that stands. If another process has decided first, all follow that one."""
    with store.editing(path, device, lock_seconds) as content:
        kept = []
        for written in _written(content, path):
            if not (old := _parsed(written)) or (old.calls, old.version) != (new.calls, new.version):
                kept.append(written)
            elif old.unfinished_in is None:
                new = old
        content[FIELD] = [*kept, asdict(new)][-MOST_KEPT:]
    return new
