"""vLLM's Marlin and Machete, and Humming, as peers of `linear` on int4 weights with no epilogue.

Each repacks a weight when it first meets it, as it would while loading, so that is not timed.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_vendor.core.formats.int4 import FORMAT

from .peers import Function, Unavailable, installed_module


def _words(codes: Tensor) -> Tensor:
    """Eight neighbours along the last dimension in each."""
    shifts = torch.arange(0, 32, 4, device=codes.device)
    return (codes.unflatten(-1, (-1, 8)).long() << shifts).sum(-1).int()


class Gptq(NamedTuple):
    """The form that all three start from, but with zero points that are not packed."""

    words: Tensor  # [K / 8, N]
    scales: Tensor  # [K / group, N]
    zeros: Tensor | None
    n: int
    k: int
    group: int

    @classmethod
    def of(cls, data: Tensor, scale: Tensor, zeros: Tensor | None) -> Gptq:
        n, k = FORMAT.shape_of(data)
        words, points = (
            _words(FORMAT.codes(data)).T.contiguous(),
            None if zeros is None else zeros.T.int().contiguous(),
        )
        return cls(words, scale.T.contiguous(), points, n, k, FORMAT.group_size(k, scale))

    @property
    def vllm_type(self) -> Any:
        types = installed_module("vllm.scalar_type").scalar_types
        return types.uint4b8 if self.zeros is None else types.uint4


def _with_known(function: Function, **arguments: Any) -> Function:
    """Later releases of vLLM dropped the arguments for `desc_act`."""
    known = inspect.signature(function).parameters
    return functools.partial(function, **{name: each for name, each in arguments.items() if name in known})


def _marlin(weight: Gptq) -> Callable[[Tensor], Tensor]:
    ops = installed_module("vllm._custom_ops")
    marlin = installed_module("vllm.model_executor.layers.quantization.utils.marlin_utils")
    words, scales, zeros, n, k, group = weight
    unused = words.new_empty(0)
    return _with_known(
        marlin.apply_gptq_marlin_linear,
        weight=_with_known(ops.gptq_marlin_repack, perm=unused, size_k=k, size_n=n, num_bits=4)(words),
        weight_scale=marlin.marlin_permute_scales(scales, k, n, group),
        weight_zp=unused if zeros is None else marlin.marlin_zero_points(zeros, len(zeros), n, 4),
        g_idx=unused,
        g_idx_sort_indices=unused,
        is_k_full=True,
        workspace=marlin.marlin_make_workspace_new(words.device),
        wtype=weight.vllm_type,
        output_size_per_partition=n,
        input_size_per_partition=k,
    )


def _machete(weight: Gptq) -> Callable[[Tensor], Tensor]:
    ops, dtype = installed_module("vllm._custom_ops"), weight.scales.dtype
    if weight.group < 64:
        raise Unavailable("it takes groups of 64 or 128")
    by_column = weight.words.T.contiguous().T
    return functools.partial(
        ops.machete_mm,
        b_q=ops.machete_prepack_B(by_column, a_type=dtype, b_type=weight.vllm_type, group_scales_type=dtype),
        b_type=weight.vllm_type,
        b_group_scales=weight.scales,
        b_group_zeros=None if weight.zeros is None else -weight.scales * weight.zeros,
        b_group_size=weight.group,
    )


def _humming(weight: Gptq) -> Callable[[Tensor], Tensor]:
    words, scales, zeros, n, k, group = weight
    settings = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq_v2",
        "bits": 4,
        "group_size": group,
        "sym": zeros is None,
    }
    layer = (
        installed_module("humming.layer")
        .HummingLayer(n, k, settings, torch_dtype=scales.dtype)
        .to(words.device)
    )
    points = torch.full_like(scales, 8) if zeros is None else zeros
    layer.load_from_tensors(
        {"qweight": words, "scales": scales, "qzeros": _words(points), "g_idx": torch.arange(k) // group}
    )
    layer.transform()
    return layer


def _finder(repack: Callable[[Gptq], Callable[[Tensor], Tensor]], op: Any, *arguments: Any) -> Function:
    x, _, *epilogue, _, _, order, activation = arguments
    if x.dtype.itemsize != 2 or any(each is not None for each in (*epilogue, order, activation)):
        raise Unavailable("this benchmark calls it only in 16 bits, with no epilogue")
    products: dict[int, Callable[[Tensor], Tensor]] = {}

    def run(x: Tensor, data: Tensor, *others: Any) -> Tensor:
        if data.data_ptr() not in products:
            products[data.data_ptr()] = repack(Gptq.of(data, others[3], others[4]))
        return products[data.data_ptr()](x)

    return run


FINDERS = {
    name: functools.partial(_finder, repack)
    for name, repack in (("Marlin", _marlin), ("Machete", _machete), ("Humming", _humming))
}
