"""The backward kernels, as torch operators so that a compiled backward pass can hold them."""

import functools
import math
import os
import shutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.triton import Triton
from fused_vendor.backends.triton.calls import Integer, KernelCall, Pointer
from fused_vendor.backends.triton.launch import Run, bind, decline_erf
from fused_vendor.core.device import facts_of
from fused_vendor.core.layouts import alignment_of
from fused_vendor.core.problems import MAX_EXTENT, power_of_two_at_least

# The norm's kernel holds five such rows in registers.
MAX_WIDTH = 8192
PROGRAMS_PER_SM = 4


@functools.cache
def _has_c_compiler() -> bool:
    """Triton builds its launchers with one."""
    return any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]))


def can_run(x: Tensor, backend: str, activation: str | None = None) -> bool:
    """Otherwise the op's reference is differentiated."""
    if backend == "torch" or (backend == "auto" and not _has_c_compiler()):
        return False
    if x.numel() == 0 or x.shape[-1] > MAX_WIDTH or x.numel() // x.shape[-1] > MAX_EXTENT:
        return False
    obstacle = Triton().obstacle(facts_of(x.device), named=backend == "triton")
    return not (obstacle or decline_erf(activation, torch.float32))


def kernel_call(
    kernel: str, programs: int, pointers: Sequence[Pointer | None], rows: int, width: int, **scalars: Any
) -> KernelCall:
    scalars |= {"rows": Integer(rows, bits=32), "width": Integer.aligned(width, bits=32)}
    warps = min(16, max(1, scalars["COLS"] // 256))
    return KernelCall("gradients", kernel, programs, pointers, (), scalars, {"num_warps": warps})


@functools.lru_cache(256)
def _bound(device: torch.device, *arguments: Any, **scalars: Any) -> Run:
    return bind(kernel_call(*arguments, **scalars), facts_of(device))


def _launch(kernel: str, programs: int, grad: Tensor, *others: Tensor | None, **scalars: Any) -> None:
    dense = [None if each is None else each.resolve_neg().contiguous() for each in (grad, *others)]
    pointers = tuple(None if each is None else Pointer(each.dtype, alignment_of(each)) for each in dense)
    width = grad.shape[-1]
    _bound(grad.device, kernel, programs, pointers, grad.numel() // width, width, **scalars)(*dense)


def _parts(x: Tensor) -> Tensor:
    """A row of sums for each program. Adding those up afterwards keeps the order fixed."""
    programs = min(x.numel() // x.shape[-1], PROGRAMS_PER_SM * max(1, facts_of(x.device).sm_count))
    return x.new_empty((programs, x.shape[-1]), dtype=torch.float32)


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _vector(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[-1:], dtype=torch.float32)


@torch.library.custom_op("fused_vendor::bias_act_backward", mutates_args=())
def bias_act(grad: Tensor, x: Tensor, bias: Tensor | None, activation: str | None) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the bias."""
    width, x_grad, parts = x.shape[-1], _like(x), _parts(x)
    cols = min(1024, power_of_two_at_least(width))
    programs = math.ceil(width / cols) * len(parts)
    _launch("bias_act_backward", programs, grad, x, bias, x_grad, parts, ACTIVATION=activation, COLS=cols)
    return x_grad, parts.sum(0)


@torch.library.custom_op("fused_vendor::norm_backward", mutates_args=())
def norm(
    grad: Tensor,
    sum_grad: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str | None,
    centred: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of what was normalised, of the weight and of the bias."""
    cols, x_grad, parts = power_of_two_at_least(x.shape[-1]), _like(x), (_parts(x), _parts(x))
    tensors = (grad, sum_grad, x, weight, bias, x_grad, *parts)
    constants: dict[str, Any] = {"CENTRED": centred, "ACTIVATION": activation, "COLS": cols}
    _launch("norm_backward", len(parts[0]), *tensors, eps=float(eps), **constants)
    return x_grad, parts[0].sum(0), parts[1].sum(0)


@torch.library.custom_op("fused_vendor::softmax_backward", mutates_args=())
def softmax(grad: Tensor, result: Tensor, scale: float, log: bool) -> Tensor:
    width, x_grad = result.shape[-1], _like(result)
    rows, cols = result.numel() // width, power_of_two_at_least(width)
    _launch("softmax_backward", rows, grad, result, x_grad, scale=float(scale), LOG=log, COLS=cols)
    return x_grad


bias_act.register_fake(lambda grad, x, *_: (_like(x), _vector(x)))
norm.register_fake(lambda grad, sum_grad, x, *_: (_like(x), _vector(x), _vector(x)))
softmax.register_fake(lambda grad, result, *_: _like(result))
