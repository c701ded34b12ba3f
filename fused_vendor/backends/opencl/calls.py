"""One launch as plain data, and what turns it into a function of tensors."""

import struct
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fused_vendor.backends.opencl import driver
from fused_vendor.backends.opencl.driver import Limits
from fused_vendor.backends.opencl.operands import Operand, layout_fields
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.layouts import Output
from fused_vendor.core.op import Implementation, Launch, P
from fused_vendor.core.reasons import Decline

DTYPES = (torch.float32, torch.float16)
# Kernels count in 32 bits, and may look one work-group past the end.
MAX_COUNT = 2**31 - 2**16

Scalar = int | float | tuple[int, ...]  # a tuple is a structure of integers


def entry(file: str, kernel: str) -> tuple[str, str]:
    return f"cpp/opencl/{file}.cl", kernel


@dataclass(frozen=True)
class KernelCall:
    """The kernel takes each operand as a buffer and its `Layout`, then `out` likewise, then the scalars."""

    entry: tuple[str, str]
    defines: dict[str, int]
    groups: int
    items: int  # in each work-group
    inputs: Sequence[Operand | None]
    out: Operand
    result: Output
    scalars: Sequence[Scalar]
    reach: int = 0  # the largest number that the kernel forms, if no argument shows it

    def arguments(self) -> list[Scalar]:
        return [*map(layout_fields, (*self.inputs, self.out)), *self.scalars]


def _encoded(scalar: Scalar) -> bytes:
    if isinstance(scalar, float):
        with np.errstate(over="ignore"):  # beyond fp32's range it is infinite, as in torch
            return np.float32(scalar).tobytes()
    fields = scalar if isinstance(scalar, tuple) else (scalar,)
    return struct.pack(f"{len(fields)}i", *fields)


class BoundKernel:
    """A compiled call. Its three steps are public, so that benchmarks can time them apart."""

    def __init__(self, call: KernelCall, positions: Sequence[int | None], out_position: int | None) -> None:
        self.call, self.positions, self.out_position = call, positions, out_position
        self.device = driver.device()
        self.kernel = self.device.kernel(*call.entry, tuple(call.defines.items()))
        self.arguments = [*map(_encoded, call.arguments())]

    def upload(self, tensors: Sequence[Tensor]) -> list[Any]:
        """A buffer for each input, and then one for the result."""
        buffers: list[Any] = []
        for operand, position in zip(self.call.inputs, self.positions, strict=True):
            if operand is None or position is None or operand.count == 0:
                buffers.append(None)
                continue
            tensor = tensors[position].detach()
            operand.pack(tensor, flat := operand.flat(tensor))
            buffers.append(self.device.allocate(operand.bytes))
            self.device.write(buffers[-1], flat)
        return [*buffers, self.device.allocate(self.call.out.bytes)]

    def enqueue(self, buffers: Sequence[Any]) -> None:
        operands = [each for pair in zip(buffers, self.arguments, strict=False) for each in pair]
        arguments = [*operands, *self.arguments[len(buffers) :]]
        self.device.launch(self.kernel, self.call.groups, self.call.items, arguments)

    def download(self, buffers: Sequence[Any], out: Tensor | None = None) -> Tensor:
        if out is None:
            result = self.call.result
            out = torch.empty_strided(result.shape, result.strides, dtype=result.dtype, device="cpu")
        self.device.read(buffers[-1], flat := self.call.out.flat(out.detach()))
        self.call.out.unpack(flat, out.detach())
        return out

    def __call__(self, *tensors: Tensor) -> Tensor:
        device = driver.device()
        with driver.reporting_shortage(device.cl, device.limits.name):
            buffers = self.upload(tensors)
            self.enqueue(buffers)
            has_out = self.out_position is not None and len(tensors) > self.out_position
            return self.download(buffers, tensors[-1] if has_out else None)


def _decline_size(call: KernelCall, limits: Limits) -> Decline | None:
    operands = [each for each in (*call.inputs, call.out) if each]
    numbers = [call.reach, *[each.count for each in operands]]
    for scalar in call.arguments():
        numbers += scalar if isinstance(scalar, tuple) else [scalar] if isinstance(scalar, int) else []
    if max(numbers) > MAX_COUNT:
        message = f"each tensor's number of elements, and each size, must be at most {MAX_COUNT}"
        return Decline("too_large", f"{message}, got {max(numbers)}")
    sizes = [each.bytes for each in operands]
    for what, needed, most in (
        ("in one buffer", max(sizes), limits.buffer_bytes),
        ("in all", sum(sizes), limits.memory_bytes),
    ):
        if needed > most:
            message = f"it needs {needed / 2**20:.1f} MiB {what}, and {limits.name} allows {most / 2**20:.1f}"
            return Decline("out_of_device_memory", f"{message}. {driver.LESS_MEMORY}")
    return None


class OpenCLImplementation(Implementation[P]):
    """Runs an op as one kernel, between a copy to the device and a copy back."""

    backend = "opencl"

    @abstractmethod
    def configs_on(self, problem: P, limits: Limits) -> Sequence[str]:
        """Those that fit the device, with the default first."""

    @abstractmethod
    def kernel_call(self, problem: P, config: str) -> KernelCall: ...

    def bind(self, problem: P, config: str) -> BoundKernel:
        call = self.kernel_call(problem, config)
        return BoundKernel(call, range(len(call.inputs)), None)

    def configs(self, problem: P) -> Sequence[str]:
        return self.configs_on(problem, driver.device().limits)

    def decline(self, problem: P) -> Decline | None:
        if problem.dtype not in DTYPES:
            return Decline(
                "unsupported_dtype", f"it takes float32 and float16, got {dtype_name(problem.dtype)}"
            )
        limits = driver.device().limits
        if not (configs := self.configs_on(problem, limits)):
            room = f"{limits.group_items} work-items and {limits.local_bytes} bytes of local memory"
            return Decline(
                "unsupported_architecture", f"no kernel fits {limits.name}'s work-groups of {room}"
            )
        return _decline_size(self.kernel_call(problem, configs[0]), limits)

    def prepare(self, problem: P, config: str) -> Launch:
        bound = self.bind(problem, config)
        note = f"the tensors are copied to {bound.device.limits.name}, and the result back"
        return Launch(bound, f"opencl_{bound.call.entry[1]}", note=note)
