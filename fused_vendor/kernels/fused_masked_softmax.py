"""Softmax with a boolean mask in one kernel."""

import torch
from torch import Tensor

from fused_vendor import KernelRunResult, explain, masked_softmax
from fused_vendor.core import checks


def fused_masked_softmax(x: Tensor, mask: Tensor | None = None, *, backend: str = "auto") -> KernelRunResult:
    """Softmax over the last dimension. Positions where `mask` is False get exactly 0."""
    if mask is not None:
        checks.check_tensor("mask", mask, (torch.bool,))
    return explain(masked_softmax, x, mask, backend=backend)
