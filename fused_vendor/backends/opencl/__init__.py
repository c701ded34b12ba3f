"""OpenCL kernels, for tensors on the CPU. pyopencl is imported only when this back end is asked for."""

from typing import Any

from fused_vendor.backends.backend import Backend
from fused_vendor.backends.opencl import driver
from fused_vendor.backends.opencl.gemm import OpenCLLinear, OpenCLMatmul
from fused_vendor.backends.opencl.rows import OpenCLBiasAct, OpenCLLayerNorm, OpenCLSoftmax
from fused_vendor.backends.opencl.windows import OpenCLConv, OpenCLPool
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.op import Implementation
from fused_vendor.core.reasons import Decline


class OpenCL(Backend):
    name = "opencl"
    device_kinds = ("cpu",)
    is_automatic = False
    build_needs = None

    def implementations(self) -> dict[str, Implementation[Any]]:
        return {
            "linear": OpenCLLinear(),
            **dict.fromkeys(("matmul", "bmm"), OpenCLMatmul()),
            **dict.fromkeys(("conv1d", "conv2d"), OpenCLConv()),
            **dict.fromkeys(("max_pool2d", "avg_pool2d"), OpenCLPool()),
            **dict.fromkeys(("masked_softmax", "log_softmax"), OpenCLSoftmax()),
            "bias_act": OpenCLBiasAct(),
            "layer_norm": OpenCLLayerNorm(),
        }

    def obstacle(self, device: DeviceFacts, *, named: bool = False) -> Decline | None:
        if device.kind != "cpu":
            return Decline(
                "unsupported_device", "opencl takes CPU tensors, and copies them to its own device"
            )
        return driver.obstacle()

    def own_device(self) -> str:
        return driver.device().limits.name
