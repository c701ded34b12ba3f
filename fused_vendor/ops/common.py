"""Pieces that several ops share."""

from collections.abc import Sequence
from typing import Any

import torch

from fused_vendor.core.layouts import row_levels
from fused_vendor.core.op import Op, P, Rewrite, Tensors
from fused_vendor.runtime import dispatch, torch_ops


class PrivateOp(Op[P]):
    """An op that only this package calls. It has no public function, and no list of ops shows it."""

    def __init__(self) -> None:
        self.function = self.call
        torch_ops.define(self)

    def call(self, *arguments: Any, backend: str = "auto", config: str | None = None) -> Any:
        """From its tensors and then its options."""
        count = len(self.tensor_names)
        return dispatch.call(self, arguments[:count], arguments[count:], backend, config)


def dense_copies(tensors: Tensors, limits: dict[int, tuple[Sequence[int], int]]) -> dict[int, Rewrite]:
    """Rewrites for the tensors that exceed their limit: a (shape to broadcast to, most row levels)."""

    def densify(shape: Sequence[int]) -> Rewrite:
        return lambda tensor: tensor.expand(shape).contiguous()

    return {
        position: densify(shape)
        for position, (shape, most) in limits.items()
        if tensors[position] is not None and len(row_levels(tensors[position], shape)) > most
    }


def contiguous_rows(tensors: Tensors, first: int) -> dict[int, Rewrite]:
    """Rewrites for the small tensors from that position on, where kernels take no stride along a row."""
    return {
        position: torch.Tensor.contiguous
        for position, tensor in enumerate(tensors)
        if position >= first and tensor is not None and tensor.stride(-1) != 1 and tensor.shape[-1] > 1
    }


def residual_rewrite(tensors: Tensors, position: int) -> dict[int, Rewrite]:
    """Kernels take the residual in the result's dtype, which a tensor with no dimensions does not set."""
    residual, dtype = tensors[position], tensors[0].dtype
    if residual is not None and residual.dim() == 0 and residual.dtype != dtype:
        return {position: lambda tensor: tensor.to(dtype)}
    return {}


def widened(x: torch.Tensor) -> torch.Tensor:
    """In fp32 at least."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rounded(result: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return result if dtype is None else result.to(dtype)


def add_residual(result: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    """Also makes the result contiguous, as a kernel's is."""
    if residual is None:
        return result.contiguous()
    # Between two tensors with no dimensions, torch would take the wider dtype.
    return (result + residual).to(result.dtype) if result.dim() == 0 else (result + residual).contiguous()
