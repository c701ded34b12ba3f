"""Finds out whether a part of torch must see a call. If none must, the call can skip torch's dispatcher."""

from typing import Any, Literal

import torch

from fused_vendor.core.op import Tensors
from fused_vendor.core.torch_private import (
    dispatch_mode_count,
    is_autocasting,
    is_forward_ad,
    is_jit_tracing,
    is_transforming,
)

_Tensor = torch.Tensor
_Parameter = torch.nn.Parameter
_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
# Other libraries' subclasses of Tensor that are known to change no operation.
inert_subclasses: list[type] = []


def without_inert_classes(tensors: Tensors) -> Tensors:
    """The same tensors, with each of those subclasses as a plain view."""
    inert: Any = (*inert_subclasses,)
    return tuple([t.as_subclass(_Tensor) if isinstance(t, inert) else t for t in tensors])


def observer_of(tensors: Tensors) -> Literal["tracer", "recorder", "autocast"] | None:
    """Under a tracer the tensors may hold no real values. A recorder, such as autograd, sees real ones."""
    if _is_compiling() or dispatch_mode_count() or is_transforming():
        return "tracer"
    is_recorded = is_jit_tracing() or is_forward_ad()
    grad = _is_grad_enabled()
    for t in tensors:
        if t is not None:
            if type(t) is not _Tensor and type(t) is not _Parameter:
                return "tracer"
            if grad and t.requires_grad:
                is_recorded = True
    return "recorder" if is_recorded else "autocast" if is_autocasting() else None
