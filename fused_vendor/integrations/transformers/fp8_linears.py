"""transformers' two linear layers that keep a scale beside their weight: its own, and compressed-tensors'."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core.quantized import Quantized, unchecked
from fused_vendor.core.schemes import SPAN, scale_shape
from fused_vendor.integrations import fp8
from fused_vendor.integrations.stand_ins import StandIn, made_up, made_up_scale
from fused_vendor.integrations.transformers.fp8_kernels import in_plain_torch
from fused_vendor.integrations.verdicts import Facts, Left, verdict

# Despite its name, the first multiplies.
_SCALES = {"FP8Linear": "weight_scale_inv", "CompressedTensorsFP8Linear": "weight_scale"}


def is_fp8_linear(module: Any) -> bool:
    return type(module).__name__ in _SCALES and type(module).__module__.startswith(
        "transformers.integrations."
    )


def _record(values: dict[str, Any], scheme: str) -> Quantized:
    # A row's is loaded as [1, N], which could pass for the scale of a block.
    scale = values[".weight_scale"].t() if scheme == "row" else values[".weight_scale_inv"]
    return unchecked(values[".weight"], scale.view(()) if scheme == "tensor" else scale, torch.bfloat16)


def _check(facts: Facts) -> str:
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
    given = {".weight": fp8.made_up_weight(), f".{name}": made_up_scale(*shape, seed=3), ".bias": bias}
    given |= {".out_features": fp8.N, ".in_features": fp8.K}
    if scheme != "row" and real.activation_scale is not None:
        given[".activation_scale"] = made_up_scale(seed=5)
    with nullcontext() if scheme == "row" else in_plain_torch():
        fp8.check_linear(StandIn(facts, given).forward, _record(given, scheme), bias)
    return scheme


def read_layer(module: Any) -> tuple[Quantized, Tensor | None] | str:
    """Its weight, which shares its memory, and its bias. Or why the ops cannot stand in for it."""
    reason, scheme, values = verdict(_check, module)
    return reason or (_record(values, scheme), values[".bias"])
