"""Why a module that another library has made or changed must be left as it is."""

import torch
from torch import nn

from fused_vendor.integrations.linears import read_linear
from fused_vendor.integrations.packed import PackedLayer
from fused_vendor.integrations.transformers.experts import holds_experts, why_not_experts
from fused_vendor.integrations.verdicts import is_plain


def why_opaque(module: nn.Module) -> str | None:
    """Why neither it nor its children may be changed."""
    cls = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript"
    if isinstance(module, PackedLayer):  # its own code is a call of an op, which a trace shows
        return None
    if (reading := read_linear(module)) is not None:
        return f"it is quantised, and {reading}" if isinstance(reading, str) else None
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    is_packed = hasattr(module, "in_features") and any(
        each.dtype.itemsize == 1 or each.dtype == torch.int32 for each in tensors
    )
    weight = module._parameters.get("weight")
    is_special = weight is not None and not is_plain(weight) and not nn.parameter.is_lazy(weight)
    is_narrow = any(
        type(each).__module__.startswith("torchao.") or (each.is_floating_point() and each.itemsize == 1)
        for each in tensors
    )
    if not (".quantized." in cls.__module__ or is_packed or is_special or is_narrow):
        return None
    if holds_experts(module):
        return why_not_experts(module)
    return "its weights are quantised, sharded or otherwise not plain tensors"


def has_accelerates_hook(module: nn.Module) -> bool:
    """It replaces `forward` to move the arguments and load the weights, and then calls the class's."""
    return "_hf_hook" in vars(module)
