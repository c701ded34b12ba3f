"""The back ends, and whether each is usable on a device, whatever the problem."""

from __future__ import annotations

import functools
import importlib.util
import os
from dataclasses import dataclass

import torch

from fused_vendor import build
from fused_vendor.core.device import DeviceFacts, facts_of, missing_gpu
from fused_vendor.core.problems import MAX_EXTENT
from fused_vendor.core.reasons import Decline

BACKENDS = ("native", "cutlass", "cublaslt", "triton", "torch")
BUILD_NEEDS = {"native": (), "cutlass": ("cutlass",), "cublaslt": ("cublaslt",)}


@dataclass(frozen=True)
class BackendStatus:
    """Whether a back end is usable and, if not, a reason code and a message."""

    usable: bool
    reason: str | None = None
    message: str | None = None

    def __bool__(self) -> bool:
        return self.usable


@functools.cache
def triton_is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def triton_is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def unsupported_device(backend: str, device: DeviceFacts) -> Decline | None:
    if device.kind not in (("cuda", "hip", "cpu") if backend == "triton" else ("cuda",)):
        return Decline("unsupported_device", f"{backend} has no kernels for {device.kind} devices")
    if device.kind == "cuda" and (
        device.capability < (8, 0) or (backend == "native" and not device.is_hopper)
    ):
        needed = "9.0" if backend == "native" else "8.0 or later"
        found = "{}.{}".format(*device.capability)
        return Decline(
            "unsupported_architecture", f"{backend} needs compute capability {needed}, got {found}"
        )
    return None


def obstacle(backend: str, device: DeviceFacts, *, named: bool = False) -> Decline | None:
    """What keeps `backend` from running anything on `device`."""
    if backend == "torch":
        return None
    # Triton's interpreter is for tests, so `auto` never takes it.
    interpreted = backend == "triton" and named and device.kind == "cpu" and triton_is_interpreted()
    if device.kind == "cpu" and not interpreted:
        return Decline(*(missing_gpu() or ("tensor_not_on_cuda", "the tensors are on the CPU")))
    if decline := unsupported_device(backend, device):
        return decline
    if backend == "triton":
        return None if triton_is_installed() else Decline("triton_not_installed", "Run: pip install triton")
    if (missing := build.missing_tool(BUILD_NEEDS[backend])) and not build.has_prebuilt():
        return Decline(missing.reason, missing.message)
    return None


def decline_extents(*extents: int) -> Decline | None:
    if max(extents) > MAX_EXTENT:
        return Decline("too_large", f"the numbers of rows and of columns must each be at most {MAX_EXTENT}")
    return None


def availability(device: torch.device | str | int | None = None) -> dict[str, BackendStatus]:
    """Each back end's state on `device`: by default the current GPU, or the CPU if there is none."""
    if device is None:
        device = "cpu" if missing_gpu() else "cuda"
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and missing_gpu():
        device = torch.device("cpu")
    elif device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    declines = {backend: obstacle(backend, facts_of(device)) for backend in BACKENDS}
    return {
        backend: BackendStatus(False, decline.reason, decline.message) if decline else BackendStatus(True)
        for backend, decline in declines.items()
    }
