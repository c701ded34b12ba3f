"""int4: codes from 0 to 15, as GPTQ, AWQ and compressed-tensors have them. With no zero points, 8 is zero."""

import torch
from torch import Tensor

from fused_vendor.core.formats.four_bit import FourBitFormat, pack
from fused_vendor.core.schemes import largest, spread

MIDDLE = 8


def _rounded_up(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A smaller one would put the largest value out of the codes' reach."""
    nearest = scale.to(dtype)
    return nearest.where(nearest >= scale, nearest.nextafter(torch.full_like(nearest, torch.inf)))


class Int4(FourBitFormat):
    name = "int4"
    schemes = ("row", "group")
    group_sizes = (128, 64, 32)
    zero_dtypes = (torch.uint8,)
    takes_order = True

    def zero_codes(self, zeros: Tensor | None) -> Tensor | int:
        return MIDDLE if zeros is None else zeros & 15

    def quantize(
        self, tensor: Tensor, scheme: str, group_size: int, symmetric: bool = True
    ) -> tuple[Tensor, ...]:
        """To the nearest code, with scales in the tensor's dtype. NaN makes all under its scale NaN."""
        if type(symmetric) is not bool:
            raise TypeError(f"symmetric must be True or False, got {symmetric!r}")
        values = tensor.float()
        above, below = [largest(each.relu(), scheme, group_size) for each in (values, -values)]
        least = torch.maximum(above / 7, below / 8) if symmetric else above / 15 + below / 15
        scale = _rounded_up(least, tensor.dtype)
        zeros = torch.full_like(below, MIDDLE) if symmetric else (below / scale).nan_to_num(0).round()
        steps, offsets = [spread(each.float(), values.shape, group_size) for each in (scale, zeros)]
        finite = (torch.finfo(tensor.dtype).max / steps).floor()  # the most steps that the dtype holds
        counts = (values / steps).round().clamp(-finite, finite).nan_to_num(0)
        parts = pack((counts + offsets).clamp(0, 15).to(torch.uint8)), scale.contiguous()
        return parts if symmetric else (*parts, zeros.byte().contiguous())


FORMAT = Int4()
