"""nn.TransformerEncoderLayer, whose own fast path never calls its children."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_vendor.core.torch_private import has_global_hooks, is_autocasting
from fused_vendor.models import kinds
from fused_vendor.models.deferred import activation_of_call
from fused_vendor.models.guards import (
    approximation_of,
    can_be_bypassed,
    can_multiply,
    gains_from_fusing,
    is_plain,
)
from fused_vendor.models.patching import Forward
from fused_vendor.ops.linear import linear
from fused_vendor.ops.mlp import mlp

BYPASSED = {
    "self_attn": nn.MultiheadAttention,
    **dict.fromkeys(("linear1", "linear2"), nn.Linear),
    **dict.fromkeys(("dropout", "dropout1", "dropout2"), nn.Dropout),
}


def activation_of_layer(layer: Any) -> str | None:
    if isinstance(layer.activation, nn.Module):
        return kinds.activation_of(layer.activation)
    return activation_of_call(layer.activation, {})


def has_plain_attention(layer: Any) -> bool:
    attention = layer.self_attn
    return attention._qkv_same_embed_dim and attention.bias_k is None and not attention.add_zero_attn


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
    return mask.to(dtype)


def _attend(
    attention: Any, x: Tensor, residual: Tensor, mask: Tensor | None, padding: Tensor | None
) -> Tensor:
    heads = attention.num_heads
    packed = linear(x, attention.in_proj_weight, attention.in_proj_bias).unflatten(-1, (3, heads, -1))
    q, k, v = packed.permute((2, 0, 3, 1, 4) if attention.batch_first else (2, 1, 3, 0, 4)).unbind(0)
    if mask is not None:
        mask = _additive(mask, q.dtype)
        mask = mask.unflatten(0, (-1, heads)) if mask.dim() == 3 else mask
    if padding is not None:
        padding = _additive(padding, q.dtype)[:, None, None, :]
        mask = padding if mask is None else mask + padding
    mixed = F.scaled_dot_product_attention(q, k, v, mask)
    mixed = mixed.permute((0, 2, 1, 3) if attention.batch_first else (2, 0, 1, 3)).flatten(-2)
    return linear(mixed, attention.out_proj.weight, attention.out_proj.bias, residual=residual)


@dataclass(frozen=True)
class EncoderLayerFusion:
    activation: str
    activation_key: Any  # the layer's function, or the class of its module
    approximation: str | None

    path = ("linear1",)

    @property
    def description(self) -> str:
        return f"linear1 with {self.activation}; self_attn.out_proj, linear2 with residual"

    def _applies(self, layer: Any, x: Any) -> bool:
        is_faster = gains_from_fusing(x) and not is_autocasting()
        if not is_faster or has_global_hooks():
            return False
        if not all([can_be_bypassed(getattr(layer, name), cls) for name, cls in BYPASSED.items()]):
            return False
        function, key = layer.activation, self.activation_key
        if isinstance(function, nn.Module):
            is_same = can_be_bypassed(function, key) and approximation_of(function) == self.approximation
        else:
            is_same = function is key
        weights = (layer.self_attn.out_proj.weight, layer.linear1.weight, layer.linear2.weight)
        are_plain = all([is_plain(each) for each in weights])
        return is_same and are_plain and can_multiply(x, layer.self_attn.in_proj_weight) and x.dim() == 3

    def replacement(self, original: Forward) -> Forward:
        def forward(
            layer: Any,
            src: Tensor,
            src_mask: Tensor | None = None,
            src_key_padding_mask: Tensor | None = None,
            is_causal: bool = False,
        ) -> Tensor:
            # is_causal is only a hint about the mask, and an error without one.
            if not self._applies(layer, src) or (is_causal and src_mask is None):
                return original(layer, src, src_mask, src_key_padding_mask, is_causal)
            up, down, pre_norm = layer.linear1, layer.linear2, layer.norm_first
            normed = layer.norm1(src) if pre_norm else src
            x = _attend(layer.self_attn, normed, src, src_mask, src_key_padding_mask)
            x = x if pre_norm else layer.norm1(x)
            normed = layer.norm2(x) if pre_norm else x
            x = mlp(
                normed, up.weight, down.weight, up.bias, down.bias, activation=self.activation, residual=x
            )
            return x if pre_norm else layer.norm2(x)

        return forward
