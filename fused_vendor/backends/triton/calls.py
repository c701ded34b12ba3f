"""One launch of a Triton kernel, as data that compiles with no GPU.

Triton's JIT would inspect every argument on every call, and recompile when, say, a row count stops being a
multiple of 16. Here each argument states what the compiler may assume about it.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Layout, Output, Strided
from fused_vendor.core.problems.rows import RowOperand

_TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.uint8: "u8",
    torch.bool: "u1",
    torch.int32: "i32",
    torch.int64: "i64",
}


@dataclass(frozen=True)
class Pointer:
    dtype: torch.dtype
    alignment: int = 16

    @classmethod
    def to(
        cls, layout: Layout | RowOperand | Strided | Output | None, device: DeviceFacts | None = None
    ) -> Pointer | None:
        """Triton refuses the FP8 type on a `device` that lacks it, so there kernels get its bytes."""
        if layout is None:
            return None
        is_lacking = device and layout.dtype == torch.float8_e4m3fn and not device.has_fp8
        return cls(torch.uint8 if is_lacking else layout.dtype, layout.alignment)


@dataclass(frozen=True)
class Descriptor:
    """A tensor that the kernel moves by TMA, in blocks of one shape."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # the last is 1
    block: tuple[int, ...]


@dataclass(frozen=True)
class Integer:
    """An integer that is passed at run time. A plain int is compiled in."""

    value: int
    multiple_of: int = 1
    bits: int = 64

    @classmethod
    def aligned(cls, value: int, bits: int = 64) -> Integer:
        return cls(value, math.gcd(value, 16), bits)


def extent(size: int) -> Integer:
    """A size that is passed at run time. The compiler learns which power of two, up to 16, divides it."""
    return Integer.aligned(size, bits=32)


def entries_in(module: str, *kernels: str) -> tuple[tuple[str, str], ...]:
    return tuple((f"triton_kernels/{module}.py", kernel) for kernel in kernels)


def stride_arguments(*strides: int) -> tuple[Any, ...]:
    """A unit stride is compiled in, which allows vector loads."""
    return tuple(1 if stride == 1 else Integer.aligned(stride) for stride in strides)


def dependent_launch(device: DeviceFacts) -> dict[str, bool]:
    """The option that lets a kernel start before the previous one ends, on GPUs that have it."""
    return {"launch_pdl": True} if device.kind == "cuda" and device.capability >= (9, 0) else {}


@dataclass(frozen=True)
class KernelCall:
    """`scalars` go to the kernel's parameters by name, and `tensors` to the rest, in order: its inputs, then
    its outputs. A float is passed at run time.
    """

    module: str  # in triton_kernels/
    kernel: str
    programs: int
    tensors: Sequence[Pointer | Descriptor | None]
    outputs: Sequence[Output]
    scalars: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    varying: tuple[str, ...] = ()  # the scalars that get other values when the launch is resized

    def function(self) -> Any:
        return getattr(importlib.import_module(f"fused_vendor.triton_kernels.{self.module}"), self.kernel)

    def arguments(self) -> list[Any]:
        tensors = iter(self.tensors)
        return [
            self.scalars[name] if name in self.scalars else next(tensors)
            for name in self.function().arg_names
        ]

    def values(self, names: Iterable[str]) -> list[Any]:
        """Those scalars as plain numbers."""
        return [_value_of(self.scalars[name]) for name in names]

    def sizes(self) -> tuple[Any, ...]:
        """The programs, the `varying` scalars, each descriptor's shape and strides, and each output's."""
        extents = [(each.shape, each.strides) for each in self.tensors if isinstance(each, Descriptor)]
        outputs = [(tuple(each.shape), each.strides, each.dtype) for each in self.outputs]
        return self.programs, self.values(self.varying), extents, outputs

    def signature(self) -> tuple[dict[str, Any], dict[Any, Any], dict[Any, Any]]:
        """For the compiler: the arguments' types, the constants, and what each number is a multiple of."""
        arguments = self.arguments()
        constants, attributes = {}, {}
        for path, leaf in _leaves(tuple(arguments)):
            if _type_of(leaf) == "constexpr":
                constants[path] = leaf
            elif (multiple := getattr(leaf, "alignment", getattr(leaf, "multiple_of", 1))) > 1:
                attributes[path] = [["tt.divisibility", multiple]]
        types = dict(zip(self.function().arg_names, map(_type_of, arguments), strict=True))
        return types, constants, attributes


Caller = Callable[..., KernelCall]


def caller(module: str, kernel: str, programs: int, device: DeviceFacts, **options: Any) -> Caller:
    """As Triton's `kernel[grid]`, a function of the kernel's arguments. Layouts become pointers."""

    def call(*inputs: Any, outputs: Sequence[Output], varying: tuple[str, ...] = (), **scalars: Any) -> Any:
        tensors = [t if isinstance(t, Descriptor) else Pointer.to(t, device) for t in (*inputs, *outputs)]
        return KernelCall(module, kernel, programs, tensors, outputs, scalars, options, varying)

    return call


def _leaves(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(value, tuple):
        for i, item in enumerate(value):
            yield from _leaves(item, (*path, i))
    else:
        yield path, value


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_type_of, value))
    if isinstance(value, Pointer):
        return f"*{_TYPE_NAMES[value.dtype]}"
    if isinstance(value, Descriptor):
        return f"tensordesc<{_TYPE_NAMES[value.dtype]}{list(value.block)}>"
    if isinstance(value, Integer):
        return f"i{value.bits}"
    return "fp32" if isinstance(value, float) else "constexpr"


def _value_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_value_of, value))
    return value.value if isinstance(value, Integer) else value
