"""Divides the stored timings into those that the constants are fitted on, and those that only score them."""

from __future__ import annotations

import zlib

from fused_vendor.tools.workloads import GemmWorkload

from ..suites import GEMM_WORKLOADS

# The choices for these are watched while the model is changed, so they would be no fair test of it.
_BENCHMARK_WEIGHTS = {(each.n, each.k) for each in GEMM_WORKLOADS.values()}


def is_held_out(workload: GemmWorkload) -> bool:
    """About one weight shape in four, at all its row counts, so that no near twin of it is fitted on."""
    n, k = workload.n // 2 * 2, workload.k  # some shapes are timed again with one more column
    return zlib.crc32(f"{n}x{k}".encode()) % 4 == 0 and (n, k) not in _BENCHMARK_WEIGHTS
