"""The OpenCL device of this process: finding it, compiling for it, and moving data."""

import contextlib
import ctypes
import functools
import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fused_vendor.build.sources import KERNEL_ROOT
from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.core.reasons import BackendError, Decline

GET_A_DRIVER = "Install your device's driver, or PoCL for the CPU, as with: apt install pocl-opencl-icd"
LESS_MEMORY = "Split the call into smaller ones, or choose another device with PYOPENCL_CTX."

Defines = tuple[tuple[str, int], ...]
_opening = threading.Lock()


@dataclass(frozen=True)
class Limits:
    """What the choice of a configuration needs to know about the device."""

    name: str
    is_cpu: bool
    compute_units: int
    group_items: int  # the most work-items in a work-group
    local_bytes: int
    buffer_bytes: int
    memory_bytes: int


def source_of(file: str) -> str:
    """With its includes pasted in, since a driver's cache may miss a change to one."""
    text = (KERNEL_ROOT / file).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"', lambda match: source_of(f"cpp/{match[1]}"), text, flags=re.MULTILINE)


def _memory_of(tensor: Tensor) -> Any:
    """Of a flat tensor. Going through numpy would forbid resizing its storage ever after."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


@contextlib.contextmanager
def reporting_shortage(cl: Any, name: str) -> Iterator[None]:
    """Any command can be the one that runs out of memory, and drivers say so with three different codes."""
    try:
        yield
    except cl.Error as error:
        codes = (cl.status_code.OUT_OF_RESOURCES, cl.status_code.OUT_OF_HOST_MEMORY)
        if not (isinstance(error, cl.MemoryError) or getattr(error, "code", None) in codes):
            raise
        message = f"{name} has too little free memory ({error}). {LESS_MEMORY}"
        raise BackendError("out_of_device_memory", message) from error


class Device:
    """One context, and one queue that all threads share."""

    def __init__(self, cl: Any, chosen: Any) -> None:
        self.cl, self.process = cl, os.getpid()
        self.context = cl.Context([chosen])
        self.queue = cl.CommandQueue(self.context)
        self.limits = Limits(
            f"{chosen.name.strip()} ({chosen.platform.name.strip()} {chosen.driver_version.strip()})",
            bool(chosen.type & cl.device_type.CPU),
            chosen.max_compute_units,
            min(chosen.max_work_group_size, chosen.max_work_item_sizes[0]),
            chosen.local_mem_size,
            chosen.max_mem_alloc_size,
            chosen.global_mem_size,
        )
        self._kernels: dict[tuple[str, str, Defines], Any] = {}
        self._typed: set[Any] = set()
        self._compiling, self._launching = threading.Lock(), threading.Lock()

    def kernel(self, file: str, name: str, defines: Defines) -> Any:
        with self._compiling:
            if (file, name, defines) not in self._kernels:
                self._kernels[file, name, defines] = self._compile(source_of(file), name, defines)
            return self._kernels[file, name, defines]

    def _compile(self, source: str, name: str, defines: Defines) -> Any:
        defines = (*defines, ("IS_CPU", int(self.limits.is_cpu)), ("ACTIVATION_COUNT", len(ACTIVATIONS)))
        options = ["-cl-std=CL1.2", "-w", *[f"-D{macro}={value}" for macro, value in defines]]
        try:
            with reporting_shortage(self.cl, self.limits.name), warnings.catch_warnings():
                # Some drivers write a log for every build.
                warnings.simplefilter("ignore", self.cl.CompilerWarning)
                return self.cl.Kernel(self.cl.Program(self.context, source).build(options), name)
        except self.cl.Error as error:
            raise BackendError(
                "build_failed", f"{self.limits.name} cannot compile {name}: {error}"
            ) from error

    def allocate(self, size: int) -> Any:
        return self.cl.Buffer(self.context, self.cl.mem_flags.READ_WRITE, size)

    def write(self, buffer: Any, flat: Tensor) -> None:
        self.cl.enqueue_copy(self.queue, buffer, _memory_of(flat))

    def read(self, buffer: Any, flat: Tensor) -> None:
        """Waits for the kernels before it."""
        self.cl.enqueue_copy(self.queue, _memory_of(flat), buffer)

    def launch(self, kernel: Any, groups: int, items: int, arguments: Sequence[Any]) -> None:
        with self._launching:  # a kernel holds its arguments until it is enqueued
            if kernel not in self._typed:
                # Left to find out a scalar's type, pyopencl takes 10 µs for each, on every launch.
                types = [f"V{len(each)}" if isinstance(each, bytes) else None for each in arguments]
                kernel.set_scalar_arg_dtypes(types)
                self._typed.add(kernel)
            kernel(self.queue, (groups * items,), (items,), *arguments)


@functools.cache
def _opened() -> Device:
    try:
        import pyopencl as cl
    except ImportError as error:
        message = f"pyopencl cannot be imported ({error}). Run: pip install pyopencl"
        raise BackendError("pyopencl_not_installed", message) from error
    try:
        with reporting_shortage(cl, "OpenCL"):
            platforms = cl.get_platforms()
    except cl.Error as error:
        message = f"no OpenCL platform was found. {GET_A_DRIVER}"
        raise BackendError("opencl_platform_not_found", message) from error
    try:
        with reporting_shortage(cl, "OpenCL"):
            return Device(cl, cl.choose_devices(interactive=False)[0])
    except BackendError:
        raise
    except (RuntimeError, cl.Error) as error:
        with reporting_shortage(cl, "OpenCL"):
            found = [
                f"{p}:{d} for {each.name.strip()}"
                for p, platform in enumerate(platforms)
                for d, each in enumerate(platform.get_devices())
            ]
        advice = f"Set it to {', or '.join(found)}" if found else GET_A_DRIVER
        message = f"no OpenCL device opens with PYOPENCL_CTX={os.environ.get('PYOPENCL_CTX', '')} ({error})"
        raise BackendError("opencl_device_not_found", f"{message}. {advice}") from error


def device() -> Device:
    """The one that PYOPENCL_CTX names when this is first called, or else the first."""
    with _opening:
        opened = _opened()
    if opened.process != os.getpid():  # the driver's threads are gone, so a call would hang
        message = (
            "OpenCL does not survive a fork. Start processes with 'spawn', or fork before its first use."
        )
        raise BackendError("opencl_forked", message)
    return opened


def obstacle() -> Decline | None:
    try:
        device()
    except BackendError as error:
        return Decline(*error.args)
    return None
