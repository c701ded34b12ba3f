"""Compiles a Triton kernel for one problem and binds its scalar arguments."""

from __future__ import annotations

import functools
import importlib
import operator
import subprocess
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fused_vendor.backends.triton.calls import Descriptor, KernelCall
from fused_vendor.build import BuildError
from fused_vendor.core import torch_private
from fused_vendor.core.contexts import ensure_context
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Output
from fused_vendor.core.op import Implementation, Launch, P
from fused_vendor.core.reasons import Decline

Run = Callable[..., Any]

_compiling = threading.Lock()
_loaded: dict[tuple[str, int], Any] = {}


def _launcher(kernel: Any, programs: int, device_index: int) -> Run:
    """As `kernel[grid]`, without the launch hooks, which cost the host more than the launch does."""
    run, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
    current_stream = torch_private.current_raw_stream

    def launch(*arguments: Any) -> None:
        run(programs, 1, 1, current_stream(device_index), function, metadata, None, None, None, *arguments)

    return launch


def _compile(call: KernelCall, device: DeviceFacts) -> Run:
    import triton

    from fused_vendor.backends.triton import compiler

    with _compiling, torch.cuda.device(device.index):
        key = (f"{compiler.source_of(call).hash()}{call.options}", device.index)
        if key not in _loaded:
            try:
                kernel = compiler.compile_kernel(call)
                # This loads it. Only the first try raises if it does not fit, so such a kernel is not kept.
                _ = kernel.run
            except (triton.TritonError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
                raise BuildError("build_failed", f"Triton cannot build {call.kernel}: {error}") from error
            _loaded[key] = kernel
        return _launcher(_loaded[key], call.programs, device.index)


def _addresses(tensors: Sequence[Any]) -> list[Any]:
    """Given a tensor, Triton would ask the driver about its address."""
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def _argument_maker(call: KernelCall, device: DeviceFacts) -> Callable[[Sequence[Any]], list[Any]]:
    interpreted = device.kind == "cpu"
    descriptors = {i: each for i, each in enumerate(call.tensors) if isinstance(each, Descriptor)}
    if interpreted or not descriptors:
        return list if interpreted else _addresses
    from triton.tools.tensor_descriptor import TensorDescriptor

    fields: dict[int, dict[str, Any]] = {}

    def with_descriptors(tensors: Sequence[Any]) -> list[Any]:
        """A descriptor's own checks cost as much as a launch, and hold for every call of a plan."""
        ensure_context(device.index)  # Triton encodes descriptors before it sees to that itself
        arguments = _addresses(tensors)
        for i, each in descriptors.items():
            if i not in fields:
                checked = TensorDescriptor(tensors[i], [*each.shape], [*each.strides, 1], [*each.block])
                fields[i] = vars(checked) | {"base": None}
            arguments[i] = descriptor = object.__new__(TensorDescriptor)
            vars(descriptor).update(fields[i], base=tensors[i])
        return arguments

    return with_descriptors


def _allocator(output: Output, device: DeviceFacts) -> Callable[[], torch.Tensor]:
    """It allocates on the current GPU, as Inductor's code does, in half the time of torch.empty."""
    allocate = torch_private.empty_strided_cpu if device.kind == "cpu" else torch_private.empty_strided_cuda
    return functools.partial(allocate, tuple(output.shape), output.strides, output.dtype)


def bind(call: KernelCall, device: DeviceFacts) -> Run:
    """A callable that takes the kernel's input tensors, then optionally its outputs."""
    interpreted = device.kind == "cpu"
    launch = call.function()[(call.programs,)] if interpreted else _compile(call, device)
    count, inputs = len(call.tensors), len(call.tensors) - len(call.outputs)
    scalars, positions = call.values(), call.tensor_positions()
    # Picks the kernel's arguments from the tensors followed by the scalars.
    arrange = operator.itemgetter(
        *[positions.index(i) if i in positions else count + i for i in range(len(scalars))]
    )
    arguments_of = _argument_maker(call, device)
    allocators = [_allocator(output, device) for output in call.outputs]
    index, current_device = device.index, torch_private.current_cuda_device

    def run(*tensors: Any) -> Any:
        if not interpreted and current_device() != index:
            with torch.cuda.device(index):
                return run(*tensors)
        if len(tensors) < count:
            tensors += tuple([allocate() for allocate in allocators])
        launch(*arrange(arguments_of(tensors) + scalars))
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


def activation_constants(activation: str | None, dtype: torch.dtype, device: DeviceFacts) -> dict[str, Any]:
    """What `activate` in triton_kernels/activations.py takes."""
    return {"ACTIVATION": activation, "PRECISE": dtype == torch.float32, "PTX": device.kind == "cuda"}


class TritonImplementation(Implementation[P]):
    backend = "triton"

    @abstractmethod
    def kernel_calls(self, problem: P, config: str) -> Sequence[KernelCall]:
        """In the order of their launches."""

    def join(self, problem: P, config: str, runs: Sequence[Run]) -> Run:
        """Makes one function of the op's tensors from those that run each kernel."""
        (run,) = runs
        return run

    def prepare(self, problem: P, config: str) -> Launch:
        calls = self.kernel_calls(problem, config)
        run = self.join(problem, config, [bind(call, problem.device) for call in calls])
        return Launch(run, "+".join(call.kernel for call in calls), len(calls))
