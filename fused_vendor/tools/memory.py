"""Whether timing a workload fits in memory: foreseen from its shape, or learnt from its failure."""

import gc
import re
from collections.abc import Callable
from typing import TypeVar

import psutil
import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.tools.workloads import GemmWorkload

Result = TypeVar("Result")
# torch's CPU allocator, the CUDA runtime, cuBLAS and cuDNN raise a plain RuntimeError.
_FAILED_ALLOCATION = re.compile("can't allocate memory|out of memory|ALLOC(ATION)?_FAILED|bad_alloc")


class DoesNotFit(Exception):
    """The device has too little memory for this case. Other cases can still run."""


def least_bytes(workload: GemmWorkload, dtype: torch.dtype) -> int:
    """A lower bound on a race's peak, which the check against float64 sets."""
    result = workload.m * workload.n
    inputs = (workload.m + workload.n * (1 + workload.gated)) * workload.k
    inputs += result * (workload.residual or workload.fp32_residual)
    # The reference widens every input, and comparing with it takes four results at once.
    return dtype.itemsize * inputs + torch.float64.itemsize * max(inputs + result, 4 * result)


def shortage(workload: GemmWorkload, dtype: torch.dtype, device: DeviceFacts) -> str | None:
    """Why the workload cannot fit, if its shape already tells."""
    if device.kind == "cpu":
        limit = psutil.virtual_memory().available
    else:
        limit = torch.cuda.get_device_properties(device.index).total_memory
    if (needed := least_bytes(workload, dtype)) <= limit:
        return None
    return (
        f"{workload.shape} is too large: with its float64 check it needs at least {needed >> 20:,} MiB "
        f"of memory, and {device.name} has {limit >> 20:,} MiB"
    )


def run_if_it_fits(race: Callable[[], Result]) -> Result:
    """Turns any failure to allocate into DoesNotFit, and frees what the race held."""
    try:
        return race()
    except (MemoryError, torch.OutOfMemoryError):
        pass
    except RuntimeError as error:
        if not _FAILED_ALLOCATION.search(str(error)):
            raise
    # Only here is the traceback gone, which kept the tensors alive.
    gc.collect()
    torch.cuda.empty_cache()
    raise DoesNotFit("it ran out of memory")
