"""Checks that a fused module makes on every call, since a model can be changed after `optimize`."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fused_vendor.build import loader
from fused_vendor.core.checks import DTYPES
from fused_vendor.core.quantized import Quantized
from fused_vendor.core.torch_private import TRACING_TENSOR_TYPES, is_jit_tracing
from fused_vendor.integrations.linears import read_linear

# Any other subclass, such as a quantised weight, has its own idea of what a matmul is.
_PLAIN_TYPES = (Tensor, nn.Parameter, *TRACING_TENSOR_TYPES)
Settings = tuple[tuple[str, Any], ...]
FORCED = False  # the tests set it, to run the fused code on any device
not_hoppers = {-1}  # by index: the CPU, and the other GPUs that have been met
_is_compiling, _is_dynamo = torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling


def is_plain(tensor: Any) -> bool:
    return type(tensor) in _PLAIN_TYPES and tensor.layout == torch.strided and not tensor.is_nested


def is_autocast(x: Tensor) -> bool:
    kind = x.device.type
    return kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind)


def _is_hopper(index: int) -> bool:
    return index >= 0 and torch.version.hip is None and torch.cuda.get_device_capability(index) == (9, 0)


@functools.cache
def _is_hopper_cached(index: int) -> bool:
    if not (is_hopper := _is_hopper(index)):
        not_hoppers.add(index)
    return is_hopper


def are_usual(*tensors: Any) -> bool:
    """Whether they are plain, of one 16-bit dtype and on one Hopper GPU, and no part of torch is watching.

    All but the first may be None. This is the common case in one quick call. False only means that the
    slower checks must decide.
    """
    binding = None if _is_dynamo() else loader.loaded_binding
    if binding is None or (index := binding.device_of_16_bit(tensors)) is None:
        return False
    return FORCED or _is_hopper_cached(index)


def gains_from_fusing(tensor: Any) -> bool:
    """Whether our ops are known to beat the model's own code, judging by one of its inputs or weights."""
    if type(tensor) not in _PLAIN_TYPES:
        return isinstance(tensor, Tensor)  # it may be an FP8 weight
    itemsize = tensor.dtype.itemsize
    runs_anywhere = FORCED or itemsize == 1
    if not (runs_anywhere or (tensor.is_cuda and (itemsize == 2 or torch.is_autocast_enabled("cuda")))):
        return False
    if are_usual(tensor):
        return True
    is_compiling = _is_compiling()
    if not (runs_anywhere or (_is_hopper if is_compiling else _is_hopper_cached)(tensor.device.index)):
        return False
    return not ((is_compiling or is_jit_tracing()) and torch.onnx.is_in_onnx_export())


def approximation_of(module: object) -> str | None:
    """The one setting by which activations of one class differ."""
    return getattr(module, "approximate", None)


def settings_of(module: nn.Module, kinds: tuple[type, ...] = (bool,)) -> Settings:
    """Its public attributes of those types, on which a trace of it may have depended."""
    found = [(name, value) for name, value in vars(module).items() if type(value) in kinds]
    return (*[each for each in found if each[0] != "training" and not each[0].startswith("_")],)


def still_has(module: nn.Module, settings: Settings) -> bool:
    return not settings or all([getattr(module, name, None) == value for name, value in settings])


def can_multiply(x: Any, weight: Any) -> bool:
    if x is not None and are_usual(weight, x):
        return True
    if not (gains_from_fusing(weight) and is_plain(x) and is_plain(weight)):
        return False
    return x.dtype in DTYPES and weight.dtype in DTYPES and (x.dtype == weight.dtype or is_autocast(x))


def fp8_weight(module: nn.Module) -> Quantized | None:
    return reading[0] if isinstance(reading := read_linear(module), tuple) else None


def weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """nn.Module finds its parameters slowly, so it is asked only if they are missing or hidden."""
    cls, own, parameters = type(layer), layer.__dict__, layer._parameters
    is_hidden = "weight" in own or "bias" in own or hasattr(cls, "weight") or hasattr(cls, "bias")
    if is_hidden or "weight" not in parameters or "bias" not in parameters:
        return layer.weight, layer.bias
    return parameters["weight"], parameters["bias"]


def linear_operands(module: Any, x: Any, transposed: bool) -> tuple[Tensor | Quantized, Tensor | None] | None:
    """A linear layer's weight, as [N, K], and its bias. None if the ops cannot stand in for it on this x."""
    weight, bias = weight_and_bias(module)
    # Casting a module widens its FP8 data, which still needs its scale.
    if can_multiply(x, weight) and "weight_scale" not in module._parameters:
        return weight.t() if transposed else weight, bias
    if transposed or not (is_plain(x) and x.dtype in DTYPES) or (quantized := fp8_weight(module)) is None:
        return None
    if is_autocast(x) and x.dtype != torch.get_autocast_dtype(x.device.type):
        return None  # FP8 layers keep x's dtype
    return quantized, None if bias is None else bias.to(x.dtype)


def has_another_forward(module: nn.Module) -> bool:
    """accelerate removes its hooks by storing the class's own method on the instance."""
    stored = module.__dict__.get("forward")
    if stored is None:
        return False
    return not (
        inspect.ismethod(stored) and stored.__self__ is module and stored.__func__ is type(module).forward
    )


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling it would run more than its class's `forward`."""
    own = module.__dict__  # modules of many classes come here, which makes their attributes slow to find
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or ("forward" in own and has_another_forward(module))
    )


def can_be_bypassed(module: nn.Module, expected: type[nn.Module]) -> bool:
    """Whether calling `module` would only run the `forward` of `expected`, in eval mode."""
    cls: Any = type(module)
    is_fused = cls is not expected and getattr(cls, "_fused_class", None) is cls  # and no subclass of that
    is_expected = (cls._unfused_class if is_fused else cls) is expected
    return is_expected and not (module.training or is_intercepted(module))
