"""Estimates the time of a Triton GEMM loop with one program for each block of the result.

The tables that use it are least-squares fits, in log time, to 16-bit calls on an H100, rounded and
in places adjusted. The convolution's thin block is a guess: too few of those calls took it.
"""

import math
from dataclasses import dataclass

from fused_vendor.backends.triton.gemm import Config
from fused_vendor.core.device import DeviceFacts

LAUNCH_MICROSECONDS = 2.0
BYTES_PER_MICROSECOND = 2.8e6


@dataclass(frozen=True)
class BlockCost:
    """In microseconds, for each block."""

    latency: float  # of a step along K, however idle the SM is
    step: float  # the SM's time for a step, when other blocks hide that latency
    ends: float  # the first loads and the epilogue

    def total(self, config: Config, blocks: int, k: int, device: DeviceFacts) -> float:
        per_sm = blocks / max(1, device.sm_count)
        resident = max(1, device.shared_bytes // config.shared_bytes)
        # L2 is shared, so the busiest SM gains a little from the others' idleness.
        load = (per_sm + math.ceil(per_sm)) / 2
        step = max(self.latency * math.ceil(per_sm / resident), self.step * load)
        return LAUNCH_MICROSECONDS + math.ceil(k / config.block_k) * step + self.ends * load
