"""The files of timings that the cost model is fitted on: a line of JSON for each shape."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from fused_vendor.core.files import FLAG, POSITIVE, TEXT, Kind, write_atomically
from fused_vendor.tools.workloads import GemmWorkload

from .. import json_lines

Times = dict[str, float]  # microseconds, by configuration
Timings = dict[GemmWorkload, Times]

_FLAGS = [field.name for field in dataclasses.fields(GemmWorkload) if isinstance(field.default, bool)]
_SIZE = Kind("a whole number above 0", lambda value: type(value) is int and value > 0)
_SCHEMA = {
    "workload": {**dict.fromkeys("mnk", _SIZE), "activation?": TEXT, **{f"{name}?": FLAG for name in _FLAGS}},
    "us": Kind(
        "an object of positive numbers",
        lambda value: isinstance(value, dict) and all(map(POSITIVE.holds, value.values())),
    ),
}


def read(path: Path) -> Timings:
    lines = json_lines.read(path, _SCHEMA)
    return {GemmWorkload(**line["workload"]): line["us"] for line in lines}


def write(path: Path, timings: Timings) -> None:
    lines = [
        {"workload": dataclasses.asdict(workload), "us": {name: round(us, 2) for name, us in times.items()}}
        for workload, times in timings.items()
    ]
    write_atomically(path, "".join(json.dumps(line) + "\n" for line in lines))
