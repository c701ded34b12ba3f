"""How many compilers may run at once."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import psutil

from fused_vendor.build.spec import BuildSpec

GIB = 2**30
CGROUP = Path("/sys/fs/cgroup")


def _container_limit(name: str) -> list[int]:
    try:
        return [int(word) for word in (CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no such controller, or "max"
        return []


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    quota = _container_limit("cpu.max")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def usable_memory() -> int:
    limits = _container_limit("memory.max") + _container_limit("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *limits])


def job_count(specs: Sequence[BuildSpec]) -> int:
    # nvcc peaks at 3.6 GB on a CUTLASS kernel.
    per_job = 4 * GIB if any("cutlass" in spec.needs for spec in specs) else 2 * GIB
    limits = [len(specs), usable_cores(), usable_memory() // per_job]
    if (requested := os.environ.get("MAX_JOBS", "")).isdigit():
        limits.append(int(requested))
    return max(1, min(limits))
