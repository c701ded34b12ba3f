"""How an op is called in place of a library's product."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core.checks import DTYPES
from fused_vendor.integrations.verdicts import is_plain


def can_multiply(x: Any, weight: Tensor, width: int) -> bool:
    """If not, the library's own code takes the call, and raises its own error."""
    return is_plain(x) and x.dtype in DTYPES and x.device == weight.device and x.shape[-1:] == (width,)


def without_autocast(op: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Autocast does not reach grouped or scaled products, so it must not narrow ours."""
    kind = "cuda" if x.is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind) or torch.get_autocast_dtype(kind) == x.dtype:
        return op(x, *args, **kwargs)
    with torch.autocast(kind, enabled=False):
        return op(x, *args, **kwargs)
