"""Why a module must be left as it is, or must really be called."""

import inspect

from torch import nn

from fused_vendor.core.checks import DTYPES, dtype_name
from fused_vendor.integrations import takes_quantized_linear, why_opaque
from fused_vendor.models.guards import has_another_forward

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# transformers leaves these on its layers for good, once hidden states or attentions have been asked for.
_RECORDING_HOOKS = "transformers.utils.output_capturing"


def is_fp8(module: nn.Module) -> bool:
    """Whether it is a linear layer whose FP8 weight the ops take, or FP8 experts, which are judged later."""
    return type(module).__name__ == "FP8Experts" or takes_quantized_linear(module)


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
