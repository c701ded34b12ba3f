"""MXFP4: each code is a sign, two bits of exponent and one of mantissa. Every 32 share a power of two.

A scale is a byte s that stands for 2^(s - 127), or for NaN if it is 255.
"""

import torch
from torch import Tensor

from fused_vendor.core.formats.four_bit import FourBitFormat, pack
from fused_vendor.core.schemes import largest, spread

NAN = 255
MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between the magnitudes of neighbouring codes


class Mxfp4(FourBitFormat):
    name = "mxfp4"
    schemes = ("group",)
    group_sizes = (32,)
    scale_dtypes = (torch.uint8,)

    def codes(self, data: Tensor) -> Tensor:
        """As the numbers that they stand for: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and then their negatives."""
        codes = super().codes(data)
        exponent, mantissa = codes >> 1 & 3, codes & 1
        halves = torch.where(exponent == 0, mantissa, (2 + mantissa) << exponent >> 1)
        return halves * (0.5 - (codes >> 3))

    def factors(self, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """From their bits, since exp2 need not be exact. The smallest is subnormal in float32."""
        powers = (scale.int() << 23).clamp(min=1 << 22).view(torch.float32)
        return powers.masked_fill(scale == NAN, torch.nan).to(dtype)

    def quantize(self, tensor: Tensor, scheme: str, group_size: int) -> tuple[Tensor, Tensor]:
        """A group's largest magnitude is scaled to between 4 and 8. Ties go to even, and beyond 6 is 6."""
        values = tensor.float()
        most = largest(values.abs(), scheme, group_size)
        scale = ((most.view(torch.int32) >> 23) - 2).clamp(min=0).masked_fill(most.isnan(), NAN).byte()
        sizes = values.abs() / spread(self.factors(scale, torch.float32), values.shape, group_size)
        codes = values.signbit().byte() << 3
        for below, middle in enumerate(MIDPOINTS):
            codes += sizes >= middle if below % 2 else sizes > middle
        return pack(codes), scale.contiguous()


FORMAT = Mxfp4()
