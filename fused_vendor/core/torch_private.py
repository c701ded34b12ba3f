"""The private names of torch's that the package uses, but for Dynamo's in dynamo_private/.

Most are plain aliases, since every call pays for them.
"""

import functools
import importlib
import sys
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace
from torch.nn.modules import module as torch_module
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_C: Any = torch._C

TRACING_TENSOR_TYPES = (FakeTensor, FunctionalTensor)
DISABLED_TORCH_FUNCTION = _C._disabled_torch_function_impl
FAKE_TENSOR_LOGGER = "torch._subclasses.fake_tensor"

share_storage = _C._is_alias_of

is_autocasting = _C._is_any_autocast_enabled
is_profiling = _C._autograd._profiler_enabled
is_jit_tracing = _C._is_tracing
is_transforming = _C._are_functorch_transforms_active
dispatch_mode_count = _C._len_torch_dispatch_stack
function_mode_count = _C._len_torch_function_stack

register_pytree_node = _pytree.register_pytree_node
GetAttrKey = _pytree.GetAttrKey
tree_leaves = _pytree.tree_leaves

disable_autocast = _C._DisableAutocast
disable_view_tracking = _C._AutoDispatchBelowADInplaceOrView

empty_strided_cpu = _C._dynamo.guards._empty_strided_cpu
empty_strided_cuda = _C._dynamo.guards._empty_strided_cuda

# A torch that was built without CUDA lacks these.
current_cuda_device: Any = getattr(_C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
is_stream_capturing: Any = getattr(_C, "_cuda_isCurrentStreamCapturing", None)


def has_function_mode() -> bool:
    """Not counting the one that only sets the default device."""
    count = function_mode_count()
    return count > 1 or (count == 1 and type(_C._get_function_stack_at(0)).__name__ != "DeviceContext")


def is_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_fx_tracing() -> bool:
    return not torch.compiler.is_dynamo_compiling() and _symbolic_trace.is_fx_symbolic_tracing()


def assume_constant_result(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True
    return function


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def inductor_backend(mode: str | None, options: dict[str, Any] | None) -> Any:
    """What `torch.compile` makes of these arguments. It takes a graph and its inputs, and has `reset`."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def keep_inductor_from_printing_inputs(namespace: str) -> None:
    """Inductor prints an unfamiliar op's inputs, and theirs, for a log line that may be off.

    It does so once for each path, and stops only at kernels of its own. Along a residual stream that only
    our ops touch, that takes exponential time.
    """
    if ir := sys.modules.get("torch._inductor.ir"):
        _print_by_name(ir.FallbackKernel, namespace)


@functools.cache
def _print_by_name(kernel_class: Any, namespace: str) -> None:
    in_full = kernel_class.__str__

    def text(call: Any) -> str:
        is_ours = getattr(call.op_overload, "namespace", None) == namespace
        return f"{call.op_overload} as {call.name}" if is_ours else in_full(call)

    kernel_class.__str__ = kernel_class.__repr__ = text


def schema_of(operator: Any) -> Any:
    return operator._schema


def put_before_dispatcher(overload: Any, wrap: Any) -> None:
    """Each call of an operator's overload then goes to `wrap(dispatched)`. Nothing may have hashed it yet."""
    overload._op = wrap(overload._op)


def is_part_of_a_transform(node: torch.fx.Node) -> bool:
    """Dynamo spells `vmap` and the rest of torch.func out as calls of functorch."""
    return "._functorch" in str(getattr(node.target, "__module__", ""))


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def key_compile_caches_on(name: str, digest: str) -> None:
    """AOTAutograd's and Inductor's caches hash this setting, which holds one entry for each library."""
    config = importlib.import_module("torch._inductor.config")
    if (entries := config.unsafe_marked_cacheable_functions).get(name) != digest:
        config.unsafe_marked_cacheable_functions = entries | {name: digest}  # type: ignore[attr-defined]


def inductor_setting(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module("torch._inductor.config"))


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)
