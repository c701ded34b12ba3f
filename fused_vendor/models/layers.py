"""Other libraries' quantised linear layers. Their code does not trace to calls that the patterns know."""

from typing import Any

from torch import nn

from fused_vendor.integrations import run_quantized_linear
from fused_vendor.models.blocks import BlockFusion, wants_plain_calls
from fused_vendor.models.patching import Forward


class LinearFusion(BlockFusion):
    """A quantised layer runs on the op anywhere. Any other is a block like the rest."""

    def replacement(self, cls: Any) -> Forward:
        as_block = super().replacement(cls)

        def forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_usual = len(args) == 1 and not (kwargs or layer.training) and hasattr(type(layer), "_fusion")
            result = run_quantized_linear(layer, args[0]) if is_usual and not wants_plain_calls() else None
            return as_block(layer, *args, **kwargs) if result is None else result

        return forward


class NormFusion(BlockFusion):
    """What pickles of release 0.1.0 call a block that is one norm."""


class PatchFusion(BlockFusion):
    """And one that is a patch embedding."""
