"""The order in which the 4-bit formats pack their codes.

Each row is packed by itself, so rows can be sliced and stacked. Every 32 columns make a *chunk* of four int32
words, in which column 8j + 2t + h is nibble j + 4h of word t, counted from the low end.

That is the order in which a tensor core takes its left operand. There lane t of a row's four holds columns 2t
and 2t + 1 of every 8, as the halves of one register. So `ldmatrix` hands each lane just its own word of a
chunk, `word >> 4j & 0x000f000f` is its register j, and x keeps its order. A chunk lies within one group.
A lane keeps its rows all along K, so the scales and zero points are stored row by row too.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.core.formats.base import Format

CHUNK = 32


def pack(codes: Tensor) -> Tensor:
    """From integers of 0 to 15, whose last size is a multiple of CHUNK."""
    chunks = codes.unflatten(-1, (codes.shape[-1] // CHUNK, 4, 4, 2))
    words = codes.new_zeros((*chunks.shape[:-3], 4), dtype=torch.int32)
    for nibble in range(8):
        words |= chunks[..., nibble % 4, :, nibble // 4].int() << 4 * nibble
    return words.flatten(-2)


class FourBitFormat(Format):
    bits = 4
    storage = torch.int32
    multiple = CHUNK
    layout = 1

    def codes(self, data: Tensor) -> Tensor:
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=data.device).view(2, 1, 4).permute(2, 1, 0)
        return (data.unflatten(-1, (data.shape[-1] // 4, 1, 4, 1)) >> shifts & 15).flatten(-4)

    def product(self, x: Tensor, x_scale: Tensor | None, *weight: Any) -> Tensor:
        """The weight is what `dequantize` gives in x's dtype, which is what a tensor core can take."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        return F.linear(x.to(dtype), self.dequantize(dtype, *weight).to(x.dtype).to(dtype))
