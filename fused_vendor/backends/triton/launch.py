"""Compiles a Triton kernel for one problem and binds its scalar arguments."""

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
from fused_vendor.core.op import Implementation, Launch, P, Resize
from fused_vendor.core.reasons import Decline

Run = Callable[..., Any]

_compiling = threading.Lock()
_loaded: dict[tuple[str, int], Any] = {}


def _launcher(kernel: Any, device_index: int) -> Run:
    """As `kernel[grid]`, without the launch hooks, which cost the host more than the launch does."""
    import triton

    run, function, current_stream = kernel.run, kernel.function, torch_private.current_raw_stream
    settings: tuple[Any, ...] = (kernel.packed_metadata, None, None, None)
    # This release's launcher only adds scratch memory to a C function, whose arguments change in others.
    is_known = triton.__version__.startswith("3.6.") and type(run).__name__ == "CudaLauncher"
    if is_known and not (run.global_scratch_size or run.profile_scratch_size):
        run, settings = run.launch, (run.launch_cooperative_grid, run.launch_pdl, None, None, *settings)

    def launch(programs: int, arguments: Sequence[Any]) -> None:
        run(programs, 1, 1, current_stream(device_index), function, *settings, *arguments)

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
        return _launcher(_loaded[key], device.index)


def _addresses(tensors: Sequence[Any], _: Any = ()) -> list[Any]:
    """Given a tensor, Triton would ask the driver about its address."""
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def _with_descriptors(descriptors: dict[int, Descriptor], device_index: int) -> Callable[..., list[Any]]:
    from triton.tools.tensor_descriptor import TensorDescriptor

    fields: dict[int, dict[str, Any]] = {}

    def arguments_of(tensors: Sequence[Any], extents: Sequence[Any]) -> list[Any]:
        """A descriptor's own checks cost as much as a launch, and hold for every call of a plan."""
        ensure_context(device_index)  # Triton encodes descriptors before it sees to that itself
        arguments = _addresses(tensors)
        for i, (shape, strides) in zip(descriptors, extents, strict=False):
            if i not in fields:
                checked = TensorDescriptor(tensors[i], [*shape], [*strides], [*descriptors[i].block])
                fields[i] = vars(checked) | {"base": None}
            arguments[i] = descriptor = object.__new__(TensorDescriptor)
            descriptor.__dict__ = {**fields[i], "base": tensors[i], "shape": shape, "strides": strides}
        return arguments

    return arguments_of


def _allocator(device: DeviceFacts) -> Callable[..., torch.Tensor]:
    """It allocates on the current GPU, as Inductor's code does, in half the time of torch.empty."""
    return torch_private.empty_strided_cpu if device.kind == "cpu" else torch_private.empty_strided_cuda


def bind(call: KernelCall, device: DeviceFacts) -> functools.partial[Any]:
    """A callable that takes the kernel's input tensors, then optionally its outputs.

    Its `func` serves other sizes, and takes a call's `sizes()` before the tensors.
    """
    interpreted, function = device.kind == "cpu", call.function()
    descriptors = {i: each for i, each in enumerate(call.tensors) if isinstance(each, Descriptor)}
    arguments_of: Run = _with_descriptors(descriptors, device.index) if descriptors else _addresses
    launch: Run = (
        (lambda programs, given: function[(programs,)](*given)) if interpreted else _compile(call, device)
    )
    count, inputs = len(call.tensors), len(call.tensors) - len(call.outputs)
    fixed = [name for name in call.scalars if name not in call.varying]
    # Picks the kernel's arguments from the tensors followed by the scalars.
    names = [*[name for name in function.arg_names if name not in call.scalars], *call.varying, *fixed]
    arrange, scalars = operator.itemgetter(*map(names.index, function.arg_names)), call.values(fixed)
    index, current_device, allocate = device.index, torch_private.current_cuda_device, _allocator(device)

    def run(programs: int, varying: Any, extents: Any, outputs: Any, *tensors: Any) -> Any:
        if not interpreted and current_device() != index:
            with torch.cuda.device(index):
                return run(programs, varying, extents, outputs, *tensors)
        if len(tensors) < count:
            for output in outputs:
                tensors += (allocate(*output),)
        arguments = tensors if interpreted else arguments_of(tensors, extents)
        launch(programs, arrange([*arguments, *varying, *scalars]))
        return tensors[inputs] if count - inputs == 1 else tensors[inputs:]

    return functools.partial(run, *call.sizes())


def decline_erf(activation: str | None, dtype: torch.dtype) -> Decline | None:
    """Only fp32 needs Triton's own erf: 16-bit kernels use a polynomial."""
    needs_erf = activation == "gelu" and dtype == torch.float32
    if needs_erf and not hasattr(importlib.import_module("triton.language"), "erf"):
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

    def resizer(self, problem: P, config: str, runs: Sequence[functools.partial[Any]]) -> Resize | None:
        """As `Launch.resized`, from what `bind` returned for each kernel."""
        return None

    def prepare(self, problem: P, config: str) -> Launch:
        calls = self.kernel_calls(problem, config)
        runs = [bind(call, problem.device) for call in calls]
        kernel, resized = "+".join(call.kernel for call in calls), self.resizer(problem, config, runs)
        return Launch(self.join(problem, config, runs), kernel, len(calls), resized=resized)
