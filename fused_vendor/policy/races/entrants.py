"""Which back ends can race on a GPU, and what their outcomes there depend on."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import shutil
from pathlib import Path

import torch

from fused_vendor import build
from fused_vendor.backends import KERNEL_BACKENDS
from fused_vendor.backends.cublaslt.gemm import CublasLtGemm
from fused_vendor.build import cache, sources
from fused_vendor.build.elf import is_whole
from fused_vendor.build.recipe import Recipe
from fused_vendor.core.device import DeviceFacts
from fused_vendor.runtime import torch_ops
from fused_vendor.tools.workloads import GemmWorkload

_DRIVER = Path("/proc/driver/nvidia/version")


def _has_built_cublaslt(device: DeviceFacts) -> bool:
    specs = CublasLtGemm().builds(GemmWorkload(16, 16, 16).problem(torch.bfloat16, device), "")
    try:
        return all(is_whole(cache.library_path(Recipe.of(each))) for each in (build.BINDING, *specs))
    except build.BuildError:
        return False


@functools.cache
def backends_for(device: DeviceFacts) -> tuple[str, ...]:
    """nvcc would use up the races' time, so C++ takes part only if it is built already.

    CUTLASS never does: it needs a build for each epilogue, and refuses operands that a graph may get later.
    """
    ready = ["cublaslt"] * _has_built_cublaslt(device) + ["triton"]
    return tuple(each for each in ready if not KERNEL_BACKENDS[each].obstacle(device))


def _installed(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


@functools.cache
def version_for(device: DeviceFacts) -> str:
    """An outcome stands for as long as this stays the same. The tuning file itself names the GPU."""
    backends, ops = backends_for(device), torch_ops.DEFINED.values()
    # Only importing them defines the extras, which no pattern makes.
    own = [op for op in ops if type(op).__module__.startswith("fused_vendor.ops.")]
    files = {
        file
        for op in own
        for each in op.implementations
        if each.backend in backends
        for file, _ in each.entries
    }
    parts = (
        (device.capability, device.shared_bytes, backends),
        (torch.__version__, torch.version.cuda, *map(_installed, ("triton", "pytorch-triton"))),
        _DRIVER.read_text().partition("\n")[0] if os.access(_DRIVER, os.R_OK) else None,
        any(map(shutil.which, (os.environ.get("CC") or "gcc", "clang"))),  # Triton needs one
        (torch_ops.source_version(), sources.source_version(files)),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
