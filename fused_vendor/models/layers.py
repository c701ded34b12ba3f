"""Fusions of a single layer."""

from dataclasses import dataclass
from typing import Any

import torch

from fused_vendor.core.checks import DTYPES
from fused_vendor.core.torch_private import is_autocasting
from fused_vendor.models.guards import can_multiply, is_plain, linear_operands
from fused_vendor.models.patching import Forward
from fused_vendor.ops.linear import linear
from fused_vendor.ops.norm import layer_norm, rms_norm


@dataclass(frozen=True)
class LinearFusion:
    transposed: bool

    description = "linear"

    def replacement(self, original: Forward) -> Forward:
        transposed = self.transposed

        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            is_usual = not (module.training or kwargs) and len(args) == 1
            if is_usual and (operands := linear_operands(module, args[0], transposed)):
                return linear(args[0], *operands)
            return original(module, *args, **kwargs)

        return forward


def cuts_into_patches(conv: Any) -> bool:
    """Whether a convolution's windows lie side by side."""
    is_plain_window = conv.padding == (0, 0) and conv.dilation == (1, 1) and conv.groups == 1
    return is_plain_window and conv.stride == conv.kernel_size


@dataclass(frozen=True)
class PatchFusion:
    """cuDNN pads the three channels of an image, and takes ten times as long. The result is channels-last."""

    description = "patch embedding as linear"

    def replacement(self, original: Forward) -> Forward:
        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            weight = module.weight
            if module.training or kwargs or len(args) != 1 or not can_multiply(x := args[0], weight):
                return original(module, *args, **kwargs)
            height, width = module.kernel_size
            fits = x.dim() == 4 and x.shape[1] == weight.shape[1]
            if not (fits and x.shape[2] >= height and x.shape[3] >= width and cuts_into_patches(module)):
                return original(module, x)
            down, across = x.shape[2] // height, x.shape[3] // width
            pixels = x[:, :, : down * height, : across * width].unflatten(3, (across, width))
            patches = pixels.unflatten(2, (down, height)).permute(0, 2, 4, 1, 3, 5).flatten(3)
            return linear(patches, weight.flatten(1), module.bias).permute(0, 3, 1, 2)

        return forward


def can_normalise(x: Any, weight: Any) -> bool:
    """Mixed dtypes promote differently from one library to the next, and so does autocast."""
    if not (is_plain(x) and x.dtype in DTYPES):
        return False
    if weight is not None and not (is_plain(weight) and weight.dtype == x.dtype):
        return False
    return x.dtype == torch.float32 or not is_autocasting()


@dataclass(frozen=True)
class NormFusion:
    centred: bool
    eps_name: str

    @property
    def description(self) -> str:
        return "layer_norm" if self.centred else "rms_norm"

    def replacement(self, original: Forward) -> Forward:
        centred, eps_name = self.centred, self.eps_name

        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            weight, eps = getattr(module, "weight", None), getattr(module, eps_name)
            if module.training or kwargs or len(args) != 1 or not can_normalise(args[0], weight):
                return original(module, *args, **kwargs)
            if centred:
                return layer_norm(args[0], weight, getattr(module, "bias", None), eps)
            return rms_norm(args[0], weight, eps)

        return forward
