"""Makes vLLM's CUDA build take the CPU for an H100, and so build an H100's layers and graphs.

Its kernels cannot run, so the few that tiny models call get stand-ins in plain torch. Importing this changes
the whole process.
"""

import ctypes
import os
import subprocess
import tempfile

import torch

from fused_vendor.core.device import missing_gpu

OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
os.environ.update(OFFLINE, VLLM_PLUGINS="", VLLM_USE_DEEP_GEMM="0", VLLM_DISABLE_SHARED_EXPERTS_STREAM="1")


def load_empty_driver():
    """vLLM's libraries declare its operators, and do not load unless these names are there."""
    names = ("cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled")
    source = "".join(f"int {name}() {{ return 100; }}\n" for name in names)  # "no device"
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-shared", "-Wl,-soname,libcuda.so.1", "-o", f"{folder}/driver.so", "-xc", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(f"{folder}/driver.so", os.RTLD_GLOBAL)


assert missing_gpu()  # which is remembered
load_empty_driver()

from vllm import platforms  # noqa: E402
from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402
from vllm.utils import torch_utils  # noqa: E402


class PretendHopper(NonNvmlCudaPlatform):
    device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
    simple_compile_backend = "eager"

    get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
    get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100 80GB HBM3")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 80 * 2**30)
    num_compute_units = classmethod(lambda cls, device_id=0: 132)
    device_count = classmethod(lambda cls: 2)
    is_pin_memory_available = classmethod(lambda cls: False)
    is_arch_support_pdl = classmethod(lambda cls: False)

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"


platforms.current_platform = PretendHopper()
torch_utils.PIN_MEMORY = False  # it was read before the platform was ours
torch.accelerator.max_memory_allocated = lambda *_: 0
torch.accelerator.empty_cache = lambda: None
