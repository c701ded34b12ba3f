"""transformers' FP8 layers: its own linear layers and experts, and compressed-tensors' linear layers."""

import functools
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core.formats.fp8 import FORMAT, FP8
from fused_vendor.core.quantized import Quantized, unchecked
from fused_vendor.core.schemes import SPAN, scale_shape
from fused_vendor.integrations import fp8
from fused_vendor.integrations.stand_ins import (
    StandIn,
    grouped_product,
    made_up,
    made_up_scale,
    made_up_stack,
)
from fused_vendor.integrations.verdicts import Facts, Left, verdict

EXPERTS = "FP8Experts"
# Despite its name, the first multiplies.
_SCALES = {"FP8Linear": "weight_scale_inv", "CompressedTensorsFP8Linear": "weight_scale"}
_lock = threading.Lock()


def is_quantized_linear(module: Any) -> bool:
    cls = type(module)
    return cls.__name__ in _SCALES and cls.__module__.startswith("transformers.integrations.")


def _record(values: dict[str, Any], scheme: str) -> Quantized:
    # A row's is loaded as [1, N], which could pass for the scale of a block.
    scale = values[".weight_scale"].t() if scheme == "row" else values[".weight_scale_inv"]
    return unchecked(values[".weight"], scale.view(()) if scheme == "tensor" else scale, torch.bfloat16)


def _check_linear(facts: Facts) -> str:
    real = StandIn(facts)
    name = _SCALES[real.__class__.__name__]
    data, scale = real.weight, getattr(real, name)
    fp8.check_dtypes(data, scale)
    if name == "weight_scale":
        if scale.shape != (1, len(data)):
            raise Left("its scale is not [1, N]")
        scheme, shape = "row", [1, fp8.N]
    elif real.block_size is None and scale.numel() == 1:
        scheme, shape = "tensor", [*scale.shape]
    elif real.block_size == (SPAN, SPAN) and scale.shape == scale_shape(data.shape, "block"):
        scheme, shape = "block", [*scale_shape((fp8.N, fp8.K), "block")]
    else:
        raise Left(f"its FP8 blocks are not {SPAN} × {SPAN}")

    bias = None if real.bias is None else made_up(fp8.N, seed=4).float()
    given: dict[str, Any] = {".out_features": fp8.N, ".in_features": fp8.K}
    given |= {".weight": fp8.made_up_weight(), f".{name}": made_up_scale(*shape, seed=3), ".bias": bias}
    if scheme != "row" and real.activation_scale is not None:
        given[".activation_scale"] = made_up_scale(seed=5)
    with nullcontext() if scheme == "row" else in_plain_torch():
        fp8.check_linear(StandIn(facts, given).forward, _record(given, scheme), bias)
    return scheme


def read_quantized_linear(module: Any) -> tuple[Quantized, Tensor | None] | str:
    """Its weight, which shares its memory, and its bias. Or why the ops cannot stand in for it."""
    reason, scheme, values = verdict(_check_linear, module)
    return reason or (_record(values, scheme), values[".bias"])


def made_up_experts(real: Any, name: str, rows: int) -> dict[str, Tensor]:
    """What stands in for the weight of that name, by path."""
    fp8.check_dtypes(data := getattr(real, name), scale := getattr(real, f"{name}_scale_inv"))
    is_in_blocks = real.block_size == (SPAN, SPAN) and scale.shape == scale_shape(data.shape, "block")
    # The scales of gate and up are joined as they load, so no block may hold rows of both.
    if not is_in_blocks or real.down_proj.shape[-1] % SPAN:
        raise Left(f"its FP8 experts are not in whole blocks of {SPAN} × {SPAN}")
    return {
        f".{name}": made_up_stack(len(data), rows, SPAN, FP8),
        f".{name}_scale_inv": made_up_scale(len(data), rows // SPAN, 1, seed=rows),
        f".{name}_activation_scale": made_up_scale(len(data), seed=rows),
    }


def registry_of_experts() -> Any:
    """This imports torchao too if it is installed, and torch then logs advice for torchao's authors."""
    log = logging.getLogger("torch.utils._pytree")
    was_disabled, log.disabled = log.disabled, True
    try:
        from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    finally:
        log.disabled = was_disabled
    return ALL_FP8_EXPERTS_FUNCTIONS


# These take only the arguments that we know the meaning of, so a new one fails the check.
def _matmul(
    x: Tensor, data: Tensor, scale: Tensor, block_size: Any, dtype: Any, activation_scale: Any
) -> Tensor:
    """The ops quantise x by its own values, so a stored scale for it is of no use to them."""
    return (x.double() @ _wide(data, scale, block_size).T).to(dtype)


def _batched(x: Tensor, data: Tensor, scale: Tensor, block_size: Any, expert_ids: Tensor) -> Tensor:
    pairs = zip(x, expert_ids.tolist(), strict=True)
    return torch.stack([_wide(data[each], scale[each], block_size) @ row for row, each in pairs])


def _grouped(
    x: Tensor, data: Tensor, scale: Tensor, offsets: Tensor, tokens_per_expert: Tensor, block_size: Any
) -> Tensor:
    return grouped_product(x, (_wide(*each, block_size).T for each in zip(data, scale, strict=True)), offsets)


def _wide(data: Tensor, scale: Tensor, block_size: Any) -> Tensor:
    if (scale.numel() != 1) if block_size is None else (*block_size,) != (SPAN, SPAN):
        raise ValueError(f"its blocks are {block_size}")
    return FORMAT.dequantize(torch.float64, data, scale)


_KERNELS = SimpleNamespace(matmul=_matmul, batched_matmul=_batched, grouped_matmul=_grouped)
_ANSWERS = {"load_finegrained_fp8_kernel": _KERNELS, "is_deepgemm_loadable": False}


@contextmanager
def in_plain_torch() -> Iterator[None]:
    """In place of the products that it fetches from the Hub. Any other thread still gets those."""
    names, thread = vars(sys.modules["transformers.integrations.finegrained_fp8"]), threading.get_ident()

    def answer(name: str, *args: Any, **kwargs: Any) -> Any:
        return _ANSWERS[name] if threading.get_ident() == thread else own[name](*args, **kwargs)

    with _lock:
        own = {name: names[name] for name in _ANSWERS}
        names.update({name: functools.partial(answer, name) for name in _ANSWERS})
        try:
            yield
        finally:
            names.update(own)
