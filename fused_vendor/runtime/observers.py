"""Finds out whether a part of torch must see a call. If none must, the call can skip torch's dispatcher."""

from typing import Literal

import torch
from torch.autograd import forward_ad

from fused_vendor.core.op import Tensors

_Tensor = torch.Tensor
_Parameter = torch.nn.Parameter
_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_is_autocasting = torch._C._is_any_autocast_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing


def observer_of(tensors: Tensors) -> Literal["tracer", "recorder", "autocast"] | None:
    """Under a tracer the tensors may hold no real values. A recorder, such as autograd, sees real ones."""
    if _is_compiling() or _dispatch_modes() or _is_transforming():
        return "tracer"
    is_recorded = _is_tracing() or forward_ad._current_level >= 0
    grad = _is_grad_enabled()
    for t in tensors:
        if t is not None:
            if type(t) is not _Tensor and type(t) is not _Parameter:
                return "tracer"
            if grad and t.requires_grad:
                is_recorded = True
    return "recorder" if is_recorded else "autocast" if _is_autocasting() else None
