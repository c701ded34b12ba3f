"""Fusions of a single layer."""

from dataclasses import dataclass
from typing import Any

import torch

from fused_vendor.core.checks import DTYPES
from fused_vendor.core.torch_private import is_autocasting
from fused_vendor.models.guards import (
    Settings,
    are_usual,
    can_multiply,
    gains_from_fusing,
    is_plain,
    linear_operands,
    still_has,
)
from fused_vendor.models.patching import Forward
from fused_vendor.ops.linear import linear
from fused_vendor.ops.norm import layer_norm, rms_norm


@dataclass(frozen=True)
class LinearFusion:
    transposed: bool

    description = "linear"
    path = ()

    def replacement(self, original: Forward) -> Forward:
        transposed = self.transposed

        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            is_usual = len(args) == 1 and not kwargs and gains_from_fusing(module._parameters.get("weight"))
            if is_usual and (operands := linear_operands(module, args[0], transposed)):
                return linear(args[0], *operands)
            return original(module, *args, **kwargs)

        return forward


def cuts_into_patches(conv: Any) -> bool:
    """Whether a convolution's windows lie side by side."""
    is_plain_window = conv.padding in ((0, 0), "valid") and conv.dilation == (1, 1) and conv.groups == 1
    return is_plain_window and conv.stride == conv.kernel_size


@dataclass(frozen=True)
class PatchFusion:
    """cuDNN pads the three channels of an image, and takes ten times as long. The result is channels-last."""

    description = "patch embedding as linear"
    path = ()

    def replacement(self, original: Forward) -> Forward:
        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            weight = module.weight
            if kwargs or len(args) != 1 or not can_multiply(x := args[0], weight):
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


def can_normalise(x: Any, *vectors: Any) -> bool:
    """Mixed dtypes promote differently from one library to the next, and so does autocast."""
    if not (gains_from_fusing(x) and is_plain(x) and x.dtype in DTYPES):
        return False
    if not all([each is None or (is_plain(each) and each.dtype == x.dtype) for each in vectors]):
        return False
    return x.dtype == torch.float32 or not is_autocasting()


@dataclass(frozen=True)
class NormFusion:
    centred: bool
    eps_name: str | None  # the attribute that holds it, unless the code has the number `eps`
    eps: float | None = None
    weight_name: str = "weight"
    bias_name: str = "bias"
    adds_one: bool = False  # to the weight, as Gemma does
    channels_first: bool = False  # whether it normalises the second dimension of four
    width: int | None = None  # where the module fixes it
    settings: Settings = ()

    path = ()

    @property
    def description(self) -> str:
        return "layer_norm" if self.centred else "rms_norm"

    def _is_as_traced(self, module: Any, x: Any) -> bool:
        if not (x.dim() == 4 if self.channels_first else 0 < x.dim() <= 5):
            return False
        fits = self.width is None or x.shape[1 if self.channels_first else -1] == self.width
        return fits and still_has(module, self.settings)

    def _apply(self, module: Any, x: Any, weight: Any, bias: Any) -> Any:
        eps = self.eps if self.eps_name is None else getattr(module, self.eps_name)
        eps = None if eps is None else float(eps)
        weight = weight.float() + 1 if self.adds_one else weight
        if self.channels_first:
            x = x.permute(0, 2, 3, 1)
        result = layer_norm(x, weight, bias, eps) if self.centred else rms_norm(x, weight, eps)  # type: ignore[arg-type]
        return result.permute(0, 3, 1, 2) if self.channels_first else result

    def replacement(self, original: Forward) -> Forward:
        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and not kwargs and isinstance(x := args[0], torch.Tensor):
                weight = getattr(module, self.weight_name, None) if self.weight_name else None
                bias = getattr(module, self.bias_name, None) if self.centred and self.bias_name else None
                fits = are_usual(x, weight, bias) or can_normalise(x, weight, bias)
                if fits and self._is_as_traced(module, x):
                    return self._apply(module, x, weight, bias)
            return original(module, *args, **kwargs)

        return forward
