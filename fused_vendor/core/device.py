"""What the choice of a kernel needs to know about a device."""

import ctypes
import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class DeviceFacts:
    kind: str  # "cuda" for NVIDIA GPUs, "hip" for AMD's, else torch's device type
    index: int = -1
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    sm_count: int = 0  # how many processors (SMs) the GPU has
    l2_bytes: int = 0
    shared_bytes: int = 0  # the most that one block can have

    @property
    def is_hopper(self) -> bool:
        return self.kind == "cuda" and self.capability == (9, 0)

    @property
    def is_ampere_or_later(self) -> bool:
        return self.kind == "cuda" and self.capability >= (8, 0)

    @property
    def has_fp8(self) -> bool:
        """Whether its tensor cores multiply float8_e4m3fn."""
        return self.kind == "cuda" and self.capability >= (8, 9)

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cuda", self.index) if self.kind in ("cuda", "hip") else torch.device(self.kind)


# For building ahead of time, where the GPU may be absent.
KNOWN_GPUS = {
    "sm_90": DeviceFacts("cuda", 0, "NVIDIA H100 80GB HBM3", (9, 0), 132, 50 * 2**20, 227 * 1024),
    "sm_80": DeviceFacts("cuda", 0, "NVIDIA A100-SXM4-80GB", (8, 0), 108, 40 * 2**20, 163 * 1024),
}


@functools.cache
def facts_of(device: torch.device) -> DeviceFacts:
    """`device` must name its index, as a tensor's does."""
    if device.type != "cuda":
        return DeviceFacts(device.type, name=device.type)
    properties = torch.cuda.get_device_properties(device)
    return DeviceFacts(
        kind="hip" if torch.version.hip else "cuda",
        index=device.index,
        name=properties.name,
        capability=(properties.major, properties.minor),
        sm_count=properties.multi_processor_count,
        l2_bytes=properties.L2_cache_size,
        shared_bytes=getattr(properties, "shared_memory_per_block_optin", 64 * 1024),
    )


@functools.cache
def missing_gpu() -> tuple[str, str] | None:
    """A reason code and a message if this machine has no usable GPU. It does not start CUDA."""
    if not torch.backends.cuda.is_built():
        return "cuda_unavailable", f"torch {torch.__version__} was built without CUDA"
    if not torch.version.hip:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            return "cuda_unavailable", "no NVIDIA driver is installed"
    if torch.cuda.device_count() == 0:
        return "cuda_device_not_found", "no GPU is visible"
    return None
