"""Why a module must be left as it is, or must really be called."""

import inspect

import torch
from torch import nn

from fused_vendor.core.checks import DTYPES, dtype_name
from fused_vendor.core.fp8_formats import is_fp8_experts, is_fp8_linear, read_layer, read_weight
from fused_vendor.models.guards import fp8_weight, has_another_forward, is_plain

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# transformers leaves these on its layers for good, once hidden states or attentions have been asked for.
_RECORDING_HOOKS = "transformers.utils.output_capturing"


def is_fp8(module: nn.Module) -> bool:
    """Whether it is a linear layer whose FP8 weight the ops take, or FP8 experts, which are judged later."""
    if is_fp8_experts(module):
        return True
    return (type(module) is nn.Linear or is_fp8_linear(module)) and fp8_weight(module) is not None


def why_opaque(module: nn.Module) -> str | None:
    cls = type(module)
    if hasattr(module, "lora_A") or (cls.__name__.lower().startswith("lora") and hasattr(module, "weight")):
        return "it has a LoRA adapter"
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript"
    if is_fp8(module):
        return None
    if isinstance(reason := read_layer(module), str):
        return f"it is quantised, and {reason}"
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    weight = vars(module).get("_parameters", {}).get("weight")
    is_packed = hasattr(module, "in_features") and any(
        each.dtype.itemsize == 1 or each.dtype == torch.int32 for each in tensors
    )
    is_special = weight is not None and not is_plain(weight) and not nn.parameter.is_lazy(weight)
    has_fp8 = any(read_weight(each) or (each.is_floating_point() and each.itemsize == 1) for each in tensors)
    if ".quantized." in cls.__module__ or is_packed or is_special or has_fp8:
        return "its weights are quantised, sharded or otherwise not plain tensors"
    return None


def is_opaque(module: nn.Module) -> bool:
    """Whether nothing inside it should be touched either."""
    return why_opaque(module) is not None or isinstance(module, nn.MultiheadAttention)


def why_hooked(module: nn.Module) -> str | None:
    hooks = [hook for name in _HOOKS for hook in getattr(module, name).values()]
    if any(getattr(hook, "__module__", None) != _RECORDING_HOOKS for hook in hooks) or "_hf_hook" in vars(
        module
    ):
        return "it has hooks"
    return "its forward has been replaced" if has_another_forward(module) else None


def why_not_patched(module: nn.Module) -> str | None:
    """accelerate's hooks replace `forward` too, but then call the class's."""
    if has_another_forward(module) and "_hf_hook" not in vars(module):
        return "its forward has been replaced"
    methods = [name for name in vars(module) if inspect.isfunction(getattr(type(module), name, None))]
    if replaced := [name for name in methods if not hasattr(nn.Module, name)]:
        return f"its {replaced[0]} has been replaced"  # a view would run the class's
    dtypes = {each.dtype for each in module.parameters(recurse=False)} - set(DTYPES)
    return f"its dtype is {dtype_name(dtypes.pop())}" if dtypes and not is_fp8(module) else None


def why_not(module: nn.Module) -> str | None:
    """Why a view cannot compute it without calling it."""
    return why_opaque(module) or why_hooked(module) or why_not_patched(module)
