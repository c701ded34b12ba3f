"""FP8: one float8_e4m3fn for each value. Tensor cores multiply it only by itself, so x is rounded too."""

import torch
from torch import Tensor

from fused_vendor.core.formats.base import Format
from fused_vendor.core.schemes import SPAN, largest, spread

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# That of a row of zeros. It is float32's smallest normal number, so its reciprocal is finite.
LEAST_SCALE = 2.0**-126


class Fp8(Format):
    name = "fp8"
    bits = 8
    storage = FP8
    quantizes_x = True

    def codes(self, data: Tensor) -> Tensor:
        return data

    def quantize(self, tensor: Tensor, scheme: str, group_size: int = SPAN) -> tuple[Tensor, Tensor]:
        """Float32 scales take the largest magnitude under each of them to 448.

        NaN leaves its neighbours alone. An infinity makes its scale infinite and itself NaN, so that no
        overflow in x is hidden.
        """
        values = tensor.detach().float()
        most = largest(values.abs().nan_to_num(0.0, torch.inf), scheme, group_size)
        # Products and no quotients: torch divides by a number in one way on a CPU, and in another on a GPU.
        scale = (most * (1 / FP8_MAX)).clamp(min=LEAST_SCALE)
        scaled = values * spread(scale.reciprocal(), tensor.shape, group_size)
        # The tensor cores read FP8 only along K, so the data is stored so, however `tensor` was.
        return scaled.clamp(-FP8_MAX, FP8_MAX).contiguous().to(FP8), scale.contiguous()


FORMAT = Fp8()
