"""Other libraries' FP8 products, each with its quantising of x and the epilogue under torch.compile."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core.formats.fp8 import FP8, FP8_MAX
from fused_vendor.core.schemes import SPAN, along_k

from .peers import Function, Unavailable, installed_module


def _quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    """By row, as torchao does it."""
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    return (x / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale


def _scaled_mm(x: Tensor, _: None, weight: Tensor, weight_scale: Tensor) -> Tensor:
    data, scale = _quantized(x)
    return torch._scaled_mm(data, weight.T, scale, weight_scale.T, out_dtype=x.dtype, use_fast_accum=True)


@torch.library.custom_op("fused_vendor_benchmarks::deep_gemm", mutates_args=())
def _deep_gemm_product(x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    out = x.new_empty(len(x), len(weight), dtype=torch.bfloat16)
    installed_module("deep_gemm").fp8_gemm_nt((x, x_scale), (weight, weight_scale), out)
    return out


_deep_gemm_product.register_fake(
    lambda x, _, weight, __: x.new_empty(len(x), len(weight), dtype=torch.bfloat16)
)


def _deep_gemm(x: Tensor, _: None, weight: Tensor, weight_scale: Tensor) -> Tensor:
    data, scale = _quantized(x.unflatten(-1, (-1, SPAN)))
    return _deep_gemm_product(data.flatten(-2), scale.squeeze(-1), weight, weight_scale)


def _compiled(product: Callable[..., Tensor], scheme: str, op: Any, *arguments: Any) -> Function:
    if along_k(arguments[op.parts_at + 1]) != scheme or arguments[0].dtype != torch.bfloat16:
        raise Unavailable(f"this benchmark calls it only in bfloat16, with x quantised by {scheme}")
    if product is _deep_gemm:
        installed_module("deep_gemm")
    return torch.compile(functools.partial(op.formula, product), dynamic=False, fullgraph=True)


FINDERS = {
    "_scaled_mm compiled": functools.partial(_compiled, _scaled_mm, "row"),
    "DeepGEMM compiled": functools.partial(_compiled, _deep_gemm, "group"),
}
