"""Decides, for one module, between a fusion, a reason to leave it alone, and nothing to say."""

import torch
from torch import nn

from fused_vendor.core.checks import DTYPES, dtype_name
from fused_vendor.core.fp8_formats import is_fp8_linear, read_layer, read_weight
from fused_vendor.models import discovery, encoder_layer, kinds
from fused_vendor.models.blocks import BlockFusion, role_of
from fused_vendor.models.families import Family, embeds_patches, family_of
from fused_vendor.models.guards import approximation_of, fp8_weight, is_plain
from fused_vendor.models.layers import LinearFusion, NormFusion, PatchFusion, cuts_into_patches
from fused_vendor.models.patching import Fusion
from fused_vendor.models.report import Skip

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# transformers leaves these on its layers for good, once hidden states or attentions have been asked for.
_RECORDING_HOOKS = "transformers.utils.output_capturing"
# Where modules keep the rate of a dropout that is a function call.
_RATES = ("dropout", "activation_dropout", "attention_dropout")


def _is_fp8(module: nn.Module) -> bool:
    """Whether it is a linear layer whose FP8 weight the ops take."""
    return (type(module) is nn.Linear or is_fp8_linear(module)) and fp8_weight(module) is not None


def _why_opaque(module: nn.Module) -> str | None:
    cls = type(module)
    if hasattr(module, "lora_A") or (cls.__name__.lower().startswith("lora") and hasattr(module, "weight")):
        return "it has a LoRA adapter"
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript"
    if _is_fp8(module):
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
    return _why_opaque(module) is not None or isinstance(module, nn.MultiheadAttention)


def _why_hooked(module: nn.Module) -> str | None:
    hooks = [hook for name in _HOOKS for hook in getattr(module, name).values()]
    if any(getattr(hook, "__module__", None) != _RECORDING_HOOKS for hook in hooks):
        return "it has hooks"
    return "its forward has been replaced" if "forward" in vars(module) else None


def _why_not(module: nn.Module) -> str | None:
    if reason := _why_opaque(module) or _why_hooked(module):
        return reason
    dtypes = {each.dtype for each in module.parameters(recurse=False)} - set(DTYPES)
    return f"its dtype is {dtype_name(dtypes.pop())}" if dtypes and not _is_fp8(module) else None


def _has_active_dropout(module: nn.Module) -> bool:
    rates = [kinds.drop_rate(module), *[vars(module).get(name) for name in _RATES]]
    return module.training and any(isinstance(rate, float) and rate > 0 for rate in rates)


def _describe(epilogues: dict[str, list[str]]) -> str:
    by_parts: dict[str, list[str]] = {}
    for path, parts in epilogues.items():
        by_parts.setdefault(" and ".join(parts), []).append(path)
    return "; ".join(f"{', '.join(paths)} with {parts}" for parts, paths in by_parts.items())


def _is_reachable(block: nn.Module, path: str) -> bool:
    """Whether a view can defer the linear layer at `path`."""
    module = block
    for name in path.split("."):
        child = module._modules.get(name)
        if child is None or _why_not(child) or not discovery.can_run_on_a_view(module):
            return False
        if vars(child).get("chunk_size_feed_forward"):
            return False  # a view would do all the chunks at once
        module = child
    return kinds.is_linear(module)


def _family_block(block: nn.Module, family: Family) -> Fusion | Skip:
    classes = {name: type(child).__name__ for name, child in block._modules.items()}
    scales = [name for name in family.layer_scales if classes.get(name, "").endswith("LayerScale")]
    after_down = ["output_scale", "residual"] if scales else ["residual"]
    epilogues = {path: after_down for path in family.down if _is_reachable(block, path)}
    for path in (path for path in family.up if _is_reachable(block, path)):
        holder, _, name = path.rpartition(".")
        owner = block.get_submodule(holder)
        activations = filter(None, map(kinds.activation_of, owner.children()))
        if parts := discovery.discover(owner).get(name) or [*activations][:1]:
            epilogues[path] = parts
        elif name == "weights_in":
            epilogues[path] = ["silu", "gating"]
    if not epilogues:
        return Skip("none of its projections is a plain linear layer")
    description = f"{family.pattern} block: {_describe(epilogues)}"
    return BlockFusion(role_of(block, dict.fromkeys(epilogues), scales), description)


def _encoder_layer(layer: nn.Module) -> Fusion | Skip:
    for name, cls in encoder_layer.BYPASSED.items():
        child = layer.get_submodule(name)
        if type(child) is not cls or _why_not(child) or _is_fp8(child):
            return Skip(f"its {name} is not a plain {cls.__name__}")
    if not (activation := encoder_layer.activation_of_layer(layer)):
        return Skip("its activation has no fused form")
    if not encoder_layer.has_plain_attention(layer):
        return Skip("its attention has extra keys")
    key = type(layer.activation) if isinstance(layer.activation, nn.Module) else layer.activation
    return encoder_layer.EncoderLayerFusion(activation, key, approximation_of(layer.activation))


def _looks_like_block(module: nn.Module) -> bool:
    """It has a norm, and two other children that hold linear layers of their own."""
    holders = [child for child in module.children() if any(map(kinds.is_linear, child.children()))]
    return len(holders) >= 2 and any(map(kinds.looks_like_norm, module.children()))


def _candidate(module: nn.Module, parent: nn.Module | None) -> Fusion | Skip | None:
    if type(module) is nn.Conv2d and parent is not None and embeds_patches(parent):
        return PatchFusion() if cuts_into_patches(module) else None
    if kinds.is_linear(module):
        return LinearFusion(kinds.stores_transposed(module))
    if isinstance(module, nn.Linear):
        return Skip("it is a subclass of Linear, which may compute something else")
    if kinds.looks_like_norm(module):
        if norm := kinds.norm_of(module):
            return NormFusion(*norm)
        return Skip("it is not a plain LayerNorm or RMSNorm over the last dimension")
    if type(module) is nn.TransformerEncoderLayer:
        return _encoder_layer(module)
    if family := family_of(module):
        return _family_block(module, family)
    found = discovery.discover(module)
    if epilogues := {name: parts for name, parts in found.items() if _is_reachable(module, name)}:
        last_steps = {name: parts[-1] for name, parts in epilogues.items()}
        return BlockFusion(role_of(module, last_steps), _describe(epilogues))
    if _looks_like_block(module):
        return Skip("the block is not recognised, so only its parts are fused")
    return None


def recognise(module: nn.Module, parent: nn.Module | None) -> Fusion | Skip | None:
    if reason := _why_opaque(module):
        return Skip(reason)
    outcome = _candidate(module, parent)
    if outcome is None:
        return Skip(reason) if (reason := _why_hooked(module)) else None
    if reason := _why_not(module):
        return Skip(reason)
    if not isinstance(outcome, Skip) and any(map(_has_active_dropout, module.modules())):
        return Skip("its dropout is active: call model.eval() first")
    return outcome
