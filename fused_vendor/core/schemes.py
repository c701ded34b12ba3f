"""A scheme says which values of a quantised tensor share a scale, and the scale's shape says which it is.

Where two schemes give the same shape, as "row" and "group" do for a K of one group, they also mean the same
values. `span` is the size of a group, and the width of a block.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

SCHEMES = ("tensor", "row", "group", "block")
# The rows of one block, and the usual span.
SPAN = 128


def spans(size: int, span: int = SPAN) -> int:
    return (size + span - 1) // span


def scale_shape(shape: Sequence[int], scheme: str, span: int = SPAN) -> tuple[int, ...]:
    """As `quantize` makes it. A vector counts as one row, whose block is its group."""
    if scheme == "tensor":
        return (*shape[:-2],)
    if scheme == "block" and len(shape) > 1:
        return (*shape[:-2], spans(shape[-2]), spans(shape[-1], span))
    return (*shape[:-1], 1 if scheme == "row" else spans(shape[-1], span))


def along_k(scale: Tensor) -> str:
    """The scheme that is as fine along K as this scale is. A 16-bit x takes that of its weight's scale."""
    return "group" if scale.dim() and scale.shape[-1] != 1 else "row"


def spread(scale: Tensor, shape: Sequence[int], span: int = SPAN) -> Tensor:
    """The scale in a form that broadcasts to values of this shape."""
    scale = along_rows(scale, shape)
    return scale if scale.dim() == 0 else _repeated(scale, -1, shape[-1], span)


def along_rows(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """The scale in a form whose leading dimensions broadcast to the values'. Only a block's is copied."""
    if scale.dim() < len(shape):
        return scale[..., None, None] if scale.dim() else scale
    return _repeated(scale, -2, shape[-2], SPAN) if len(shape) > 1 else scale


def _repeated(scale: Tensor, dim: int, size: int, span: int) -> Tensor:
    if scale.shape[dim] == size or scale.shape[dim] == 1:
        return scale
    return scale.index_select(dim, torch.arange(size, device=scale.device) // span)


def largest(magnitudes: Tensor, scheme: str, span: int = SPAN) -> Tensor:
    """Of those under each scale, in the scale's shape. None may be negative."""
    if magnitudes.numel() == 0:
        return magnitudes.new_zeros(scale_shape(magnitudes.shape, scheme, span))
    if scheme == "tensor":
        return magnitudes.amax((-2, -1) if magnitudes.dim() > 1 else -1)
    if scheme == "row":
        return magnitudes.amax(-1, keepdim=True)
    groups = _largest_of_spans(magnitudes, span)
    return _largest_of_spans(groups.mT, SPAN).mT if scheme == "block" and groups.dim() > 1 else groups


def _largest_of_spans(magnitudes: Tensor, span: int) -> Tensor:
    count = spans(magnitudes.shape[-1], span)
    return F.pad(magnitudes, (0, count * span - magnitudes.shape[-1])).unflatten(-1, (count, span)).amax(-1)
