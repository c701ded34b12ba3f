"""nn.TransformerEncoderLayer, spelled out: its fast path is one call, which no pattern can see into."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_vendor.integrations.verdicts import class_of
from fused_vendor.models.blocks import BlockFusion
from fused_vendor.models.patching import Forward

_TORCHS: dict[type, Forward] = {
    cls: cls.forward for cls in (nn.TransformerEncoderLayer, nn.MultiheadAttention)
}
_CHILDREN = {
    **dict.fromkeys(("linear1", "linear2"), nn.Linear),
    **dict.fromkeys(("norm1", "norm2"), nn.LayerNorm),
    **dict.fromkeys(("dropout", "dropout1", "dropout2"), nn.Dropout),
}
_FAST_ACTIVATIONS = {1: (F.relu, nn.ReLU), 2: (F.gelu, nn.GELU)}


def _both_paths_agree(layer: Any) -> bool:
    """The fast one reads the children's weights, and an activation that was noted when the layer was made."""
    if not (layer.self_attn.batch_first and layer.activation_relu_or_gelu):
        return True
    if torch.is_autocast_enabled("cpu"):  # which does not turn it off, and narrows its result
        return False
    function, cls = _FAST_ACTIVATIONS[layer.activation_relu_or_gelu]
    is_as_noted = type(layer.activation) is cls and getattr(layer.activation, "approximate", "none") == "none"
    children = [(getattr(layer, name), cls) for name, cls in _CHILDREN.items()]
    are_torchs = all([class_of(each) is cls and not each.training for each, cls in children])
    return (layer.activation is function or is_as_noted) and are_torchs


def _is_plain(attention: Any) -> bool:
    if type(attention) is not nn.MultiheadAttention or attention.training or "forward" in attention.__dict__:
        return False
    if attention._forward_hooks or attention._forward_pre_hooks or attention.out_proj._forward_hooks:
        return False
    is_torchs = nn.MultiheadAttention.forward is _TORCHS[nn.MultiheadAttention]
    is_torchs = is_torchs and type(attention.out_proj) is nn.modules.linear.NonDynamicallyQuantizableLinear
    return (
        is_torchs
        and attention._qkv_same_embed_dim
        and attention.bias_k is None
        and not attention.add_zero_attn
    )


def _fits(mask: Tensor | None, *shapes: tuple[int, ...]) -> bool:
    """SDPA would broadcast a mask that torch's layer refuses."""
    return mask is None or (
        (mask.dtype == torch.bool or mask.is_floating_point())
        and any([mask.shape == each for each in shapes])
    )


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
    return mask.to(dtype)


def _attend(attention: Any, x: Tensor, mask: Tensor | None, padding: Tensor | None) -> Tensor:
    heads = attention.num_heads
    packed = F.linear(x, attention.in_proj_weight, attention.in_proj_bias).unflatten(-1, (3, heads, -1))
    q, k, v = packed.permute((2, 0, 3, 1, 4) if attention.batch_first else (2, 1, 3, 0, 4)).unbind(0)
    if mask is not None:
        mask = _additive(mask, q.dtype)
        mask = mask.unflatten(0, (-1, heads)) if mask.dim() == 3 else mask
    if padding is not None:
        padding = _additive(padding, q.dtype)[:, None, None, :]
        mask = padding if mask is None else mask + padding
    mixed = F.scaled_dot_product_attention(q, k, v, mask)
    mixed = mixed.permute((0, 2, 1, 3) if attention.batch_first else (2, 0, 1, 3)).flatten(-2)
    return attention.out_proj(mixed)


def _can_spell_out(layer: Any, src: Tensor, mask: Tensor | None, padding: Tensor | None) -> bool:
    if src.is_nested or src.dim() != 3 or not (_is_plain(layer.self_attn) and _both_paths_agree(layer)):
        return False
    batch, length = (
        (src.shape[0], src.shape[1]) if layer.self_attn.batch_first else (src.shape[1], src.shape[0])
    )
    stacked = (batch * layer.self_attn.num_heads, length, length)
    return _fits(mask, (length, length), stacked) and _fits(padding, (batch, length))


def _forward(
    layer: Any,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    masks = src_mask, src_key_padding_mask
    # is_causal is only a hint about the mask, and an error without one.
    if not _can_spell_out(layer, src, *masks) or (is_causal and src_mask is None):
        return _TORCHS[nn.TransformerEncoderLayer](layer, src, *masks, is_causal)
    if layer.norm_first:
        x = src + layer.dropout1(_attend(layer.self_attn, layer.norm1(src), *masks))
        return x + layer._ff_block(layer.norm2(x))
    x = layer.norm1(src + layer.dropout1(_attend(layer.self_attn, src, *masks)))
    return layer.norm2(x + layer._ff_block(x))


class EncoderLayerFusion(BlockFusion):
    def traceable(self, cls: Any) -> Forward:
        return _forward if cls.forward is _TORCHS[nn.TransformerEncoderLayer] else cls.forward
