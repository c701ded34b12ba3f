"""Counts which configuration each kind of call got. Benchmarks report this as the autotune registry."""

from dataclasses import dataclass
from typing import Any

import torch

from fused_vendor.core.checks import dtype_name
from fused_vendor.runtime.planning import Plan

_FIELDS = ("op", "bucket", "dtype", "backend", "config", "source")


@dataclass(slots=True)
class Record:
    """Counts are not locked, so threads may lose a few. Replays of a CUDA graph are not calls."""

    launches_per_call: int | None
    calls: int = 0
    misses: int = 0  # calls that had to make a plan


_records: dict[tuple[Any, ...], Record] = {}


def record_of(op: str, dtype: torch.dtype, plan: Plan, bucket: str) -> Record:
    launches = plan.launch.launches
    key = (op, bucket, dtype_name(dtype), plan.backend, plan.config, plan.config_source, launches)
    return _records.setdefault(key, Record(launches))


def entries() -> list[dict[str, Any]]:
    return [
        {
            **dict(zip(_FIELDS, key, strict=False)),
            "launches": None if record.launches_per_call is None else record.calls * record.launches_per_call,
            "hits": record.calls - record.misses,
            "misses": record.misses,
        }
        for key, record in list(_records.items())
    ]
