"""The list of back ends, and whether each is usable on a device, whatever the problem."""

from dataclasses import dataclass

import torch

from fused_vendor.backends.cublaslt import CublasLt
from fused_vendor.backends.cutlass import Cutlass
from fused_vendor.backends.native import Native
from fused_vendor.backends.opencl import OpenCL
from fused_vendor.backends.triton import Triton
from fused_vendor.core.device import facts_of, missing_gpu

# To add a back end, name it here. Tables and flags list them in this order.
KERNEL_BACKENDS = {each.name: each for each in (Native(), Cutlass(), CublasLt(), Triton(), OpenCL())}
CPP_BACKENDS = tuple(name for name, each in KERNEL_BACKENDS.items() if each.build_needs is not None)
AUTOMATIC_BACKENDS = tuple(name for name, each in KERNEL_BACKENDS.items() if each.is_automatic)
BACKENDS = (*KERNEL_BACKENDS, "torch")  # plain torch has no kernels of ours, and runs anything anywhere


@dataclass(frozen=True)
class BackendStatus:
    """Whether a back end is usable and, if not, a reason code and a message."""

    usable: bool
    reason: str | None = None
    message: str | None = None

    def __bool__(self) -> bool:
        return self.usable


def availability(device: torch.device | str | int | None = None) -> dict[str, BackendStatus]:
    """Each back end's state on `device`. By default that is the current GPU, if there is one.

    With no device given, a back end that takes only CPU tensors is judged on those.
    """
    is_default = device is None
    if device is None:
        device = "cpu" if missing_gpu() else "cuda"
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and missing_gpu():
        device = torch.device("cpu")
    elif device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    statuses = dict.fromkeys(BACKENDS, BackendStatus(True))
    for name, backend in KERNEL_BACKENDS.items():
        on_cpu = is_default and backend.device_kinds == ("cpu",)
        if decline := backend.obstacle(facts_of(torch.device("cpu") if on_cpu else device)):
            statuses[name] = BackendStatus(False, decline.reason, decline.message)
    return statuses
