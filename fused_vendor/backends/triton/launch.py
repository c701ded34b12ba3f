"""Compiles a Triton kernel for one problem and binds its scalar arguments.

Triton's JIT would inspect every argument on every call, and recompile when, say, a row count stops being a
multiple of 16. Here each argument states what the compiler may assume about it.
"""

from __future__ import annotations

import functools
import importlib
import math
import operator
import subprocess
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fused_vendor.build import BuildError
from fused_vendor.device import DeviceFacts
from fused_vendor.layouts import Layout
from fused_vendor.problems.rows import RowOperand
from fused_vendor.registry import Decline, Implementation, Launch, P

_TYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.bool: "u1"}
_compiling = threading.Lock()
_compiled: dict[tuple[str, int], Any] = {}


@dataclass(frozen=True)
class Pointer:
    dtype: torch.dtype
    alignment: int = 16

    @classmethod
    def to(cls, layout: Layout | RowOperand | None) -> Pointer | None:
        return None if layout is None else cls(layout.dtype, layout.alignment)


@dataclass(frozen=True)
class Descriptor:
    """A row-major matrix that the kernel moves by TMA, in blocks of one shape."""

    dtype: torch.dtype
    shape: tuple[int, int]
    row_stride: int
    block: tuple[int, int]


@dataclass(frozen=True)
class Integer:
    """An integer that is passed at run time. A plain int is compiled in."""

    value: int
    multiple_of: int = 1
    bits: int = 64

    @classmethod
    def aligned(cls, value: int, bits: int = 64) -> Integer:
        return cls(value, math.gcd(value, 16), bits)


@dataclass(frozen=True)
class KernelCall:
    """`scalars` go to the kernel's parameters by name, and `tensors` to the rest, in order: the op's own,
    then its outputs. A float is passed at run time.
    """

    module: str  # in triton_kernels/
    kernel: str
    programs: int
    tensors: Sequence[Pointer | Descriptor | None]
    outputs: Sequence[tuple[Sequence[int], torch.dtype]]
    scalars: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)

    def function(self) -> Any:
        return getattr(importlib.import_module(f"fused_vendor.triton_kernels.{self.module}"), self.kernel)

    def arguments(self) -> list[Any]:
        tensors = iter(self.tensors)
        return [
            self.scalars[name] if name in self.scalars else next(tensors)
            for name in self.function().arg_names
        ]

    def tensor_positions(self) -> list[int]:
        return [i for i, name in enumerate(self.function().arg_names) if name not in self.scalars]

    def source(self) -> Any:
        from triton.compiler import ASTSource

        arguments = self.arguments()
        constants, attributes = {}, {}
        for path, leaf in _leaves(tuple(arguments)):
            if _type_of(leaf) == "constexpr":
                constants[path] = leaf
            elif (multiple := getattr(leaf, "alignment", getattr(leaf, "multiple_of", 1))) > 1:
                attributes[path] = [["tt.divisibility", multiple]]
        signature = dict(zip(self.function().arg_names, map(_type_of, arguments), strict=True))
        return ASTSource(self.function(), signature, constants, attributes)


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


def _launcher(kernel: Any, programs: int, device_index: int) -> Callable[..., Any]:
    """As `kernel[grid]`, without the launch hooks, which cost the host more than the launch does."""
    run = kernel.run  # this loads the kernel
    function, metadata, current_stream = (
        kernel.function,
        kernel.packed_metadata,
        torch._C._cuda_getCurrentRawStream,
    )

    def launch(*arguments: Any) -> None:
        run(programs, 1, 1, current_stream(device_index), function, metadata, None, None, None, *arguments)

    return launch


def _compile(call: KernelCall, device: DeviceFacts) -> Callable[..., Any]:
    import triton

    with _compiling, torch.cuda.device(device.index):
        try:
            source = call.source()
            key = (f"{source.hash()}{source.constants}{call.options}", device.index)
            if key not in _compiled:
                _compiled[key] = triton.compile(source, options=call.options)
            return _launcher(_compiled[key], call.programs, device.index)
        except (triton.TritonError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
            raise BuildError("build_failed", f"Triton cannot build {call.kernel}: {error}") from error


def _with_descriptors(launch: Callable[..., Any], call: KernelCall) -> Callable[..., Any]:
    from triton.tools.tensor_descriptor import TensorDescriptor

    descriptors = {i: each for i, each in enumerate(call.arguments()) if isinstance(each, Descriptor)}

    def wrapped(*values: Any) -> None:
        arguments = list(values)
        for i, each in descriptors.items():
            arguments[i] = TensorDescriptor(values[i], [*each.shape], [each.row_stride, 1], [*each.block])
        launch(*arguments)

    return wrapped


def bind(call: KernelCall, device: DeviceFacts) -> Callable[..., Any]:
    """A callable that takes the op's tensors, then optionally its output."""
    interpreted = device.kind == "cpu"
    launch = call.function()[(call.programs,)] if interpreted else _compile(call, device)
    if any(isinstance(each, Descriptor) for each in call.tensors):
        launch = _with_descriptors(launch, call)
    count, inputs = len(call.tensors), len(call.tensors) - len(call.outputs)
    scalars = _value_of(tuple(call.arguments()))
    positions = call.tensor_positions()
    # Picks the kernel's arguments from the tensors followed by the scalars.
    arrange = operator.itemgetter(
        *[positions.index(i) if i in positions else count + i for i in range(len(scalars))]
    )
    allocators = [
        functools.partial(torch.empty, tuple(shape), dtype=dtype, device=device.torch_device)
        for shape, dtype in call.outputs
    ]
    index = device.index

    def run(*tensors: Any) -> Any:
        if len(tensors) < count:
            tensors += tuple([allocate() for allocate in allocators])
        if interpreted or torch._C._cuda_getDevice() == index:
            launch(*arrange(tensors + scalars))
        else:
            with torch.cuda.device(index):
                launch(*arrange(tensors + scalars))
        return tensors[inputs] if count - inputs == 1 else tensors[inputs:]

    return run


def decline_erf(activation: str | None, dtype: torch.dtype) -> Decline | None:
    """Only fp32 needs Triton's own erf: 16-bit kernels use a polynomial."""
    if (
        activation == "gelu"
        and dtype == torch.float32
        and not hasattr(importlib.import_module("triton.language"), "erf")
    ):
        return Decline("triton_erf_unavailable", "the installed Triton has no erf")
    return None


class TritonImplementation(Implementation[P]):
    backend = "triton"

    @abstractmethod
    def kernel_call(self, problem: P, config: str) -> KernelCall: ...

    def prepare(self, problem: P, config: str) -> Launch:
        call = self.kernel_call(problem, config)
        return Launch(bind(call, problem.device), call.kernel)
