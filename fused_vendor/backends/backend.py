"""What a back end says about itself, whatever the op. Each folder's `__init__.py` fills this in."""

from typing import Any

from fused_vendor import build
from fused_vendor.core.device import DeviceFacts, missing_gpu
from fused_vendor.core.op import Implementation
from fused_vendor.core.problems import MAX_EXTENT
from fused_vendor.core.reasons import Decline


class Backend:
    """The defaults describe C++ kernels for NVIDIA GPUs from Ampere on."""

    name: str
    device_kinds: tuple[str, ...] = ("cuda",)
    capabilities = "8.0 or later"  # what `has_capability` allows, in words
    is_automatic = True  # or else it runs only when it is named, and is never tuned

    # The rest is for building ahead of time.
    build_needs: tuple[str, ...] | None = ()  # libraries beyond the CUDA toolkit; None if it has no C++
    is_optional = False  # whether `build` goes on without it when those libraries are missing
    builds_every_config = False  # or else only the configuration for one typical call
    helper_builds: tuple[build.BuildSpec, ...] = ()  # kernels to build with those, which only odd calls use

    def implementations(self) -> dict[str, Implementation[Any]]:
        """By an op's name, the kernels that it adds to those which the op lists itself."""
        return {}

    def own_device(self) -> str | None:
        """The name of the device that it computes on, if that is not the tensors'."""
        return None

    def has_capability(self, capability: tuple[int, int]) -> bool:
        return capability >= (8, 0)

    def missing_tool(self) -> Decline | None:
        if (missing := build.missing_tool(self.build_needs or ())) and not build.has_prebuilt():
            return Decline(*missing.args)
        return None

    def runs_on_cpu_if_named(self) -> bool:
        return False

    def unsupported_device(self, device: DeviceFacts) -> Decline | None:
        if device.kind not in self.device_kinds:
            return Decline("unsupported_device", f"{self.name} has no kernels for {device.kind} devices")
        if device.kind == "cuda" and not self.has_capability(device.capability):
            found = "{}.{}".format(*device.capability)
            message = f"{self.name} needs compute capability {self.capabilities}, got {found}"
            return Decline("unsupported_architecture", message)
        return None

    def obstacle(self, device: DeviceFacts, *, named: bool = False) -> Decline | None:
        """What keeps it from running anything on `device`. `named` means that the caller asked for it."""
        if device.kind == "cpu" and not (named and self.runs_on_cpu_if_named()):
            return Decline(*(missing_gpu() or ("tensor_not_on_cuda", "the tensors are on the CPU")))
        return self.unsupported_device(device) or self.missing_tool()


def decline_extents(*extents: int) -> Decline | None:
    if max(extents) > MAX_EXTENT:
        return Decline("too_large", f"the numbers of rows and of columns must each be at most {MAX_EXTENT}")
    return None
