"""Reads other libraries' FP8 weights as Quantized records, which share their memory.

A reader returns a Quantized, or a sentence on why the ops cannot stand in for this FP8 layer, or None if it
is not FP8. It takes a layer only if the ops compute the same, except that they may quantise x more finely.
Classes are known by name, so that none of these libraries is imported. torch.compile can trace the readers.
"""

from typing import Any

import torch
from torch import nn

from fused_vendor.core.checks import DTYPES
from fused_vendor.core.quantized import FP8, SPAN, Quantized, scale_shape, unchecked

Reading = Quantized | str | None


def _is_named(value: Any, package: str, name: str) -> bool:
    cls = type(value)
    return cls.__name__ == name and cls.__module__.startswith(package)


def is_fp8_linear(module: nn.Module) -> bool:
    """Whether it is one of transformers' two linear layers that keep a scale beside their weight."""
    names = ("FP8Linear", "CompressedTensorsFP8Linear")
    return type(module).__name__ in names and type(module).__module__.startswith("transformers.integrations.")


def read_weight(weight: Any) -> Reading:
    """torchao's Float8Tensor, as the weight of F.linear. Its scale broadcasts to its data."""
    if not _is_named(weight, "torchao.", "Float8Tensor"):
        return None
    data, scale, of_x = weight.qdata, weight.scale, weight.act_quant_kwargs
    if of_x is None:
        return "it quantises only its weight, and the ops may quantise x too"
    if of_x.hp_value_lb is not None or of_x.hp_value_ub is not None:
        return "it puts bounds on x's scale"
    by_row = _is_named(of_x.granularity, "torchao.", "PerRow") and of_x.granularity.dim == -1
    is_x_taken = by_row or _is_named(of_x.granularity, "torchao.", "PerTensor")
    if not (is_x_taken and data.dim() == 2 and scale.shape in ((1, 1), (data.shape[0], 1))):
        return "its FP8 scales are not per tensor or per row of a matrix"
    return _record(data, scale, weight.dtype)


def read_layer(module: Any) -> Reading:
    """A layer that computes F.linear(x, module.weight, module.bias) on FP8, or any other module."""
    if not is_fp8_linear(module):
        return read_weight(module._parameters.get("weight"))
    data = module.weight
    if type(module).__name__ == "CompressedTensorsFP8Linear":
        # Stored as [N, 1] but loaded as [1, N], which could pass for the scale of a block.
        scale = module.weight_scale
        return _record(data, scale.t()) if scale.shape == (1, data.shape[0]) else "its scale is not [1, N]"
    scale, block = module.weight_scale_inv, module.block_size  # despite its name, it multiplies
    if block is None and scale.numel() == 1:
        return _record(data, scale.view(()))
    if block is None or (*block,) != (SPAN, SPAN) or scale.shape != scale_shape(data.shape, "block"):
        return f"its FP8 blocks are not {SPAN} × {SPAN}"
    return _record(data, scale)


def is_fp8_experts(module: nn.Module) -> bool:
    return _is_named(module, "transformers.integrations.", "FP8Experts")


def read_experts(module: Any) -> tuple[Quantized, Quantized] | str:
    """The `gate_up` and `down` of transformers' FP8Experts."""
    block, inner = module.block_size, module.down_proj.shape[-1]
    # The gate's and the up-projection's scales are joined as they load, so no block may hold rows of both.
    if block is None or (*block,) != (SPAN, SPAN) or inner % SPAN:
        return f"its FP8 experts are not in whole blocks of {SPAN} × {SPAN}"
    gate_up = _record(module.gate_up_proj, module.gate_up_proj_scale_inv)
    down = _record(module.down_proj, module.down_proj_scale_inv)
    return gate_up if isinstance(gate_up, str) else down if isinstance(down, str) else (gate_up, down)


def _record(data: Any, scale: Any, dtype: torch.dtype = torch.bfloat16) -> Quantized | str:
    if data.dtype != FP8:
        return "its weight is not float8_e4m3fn"
    if scale.dtype not in DTYPES or dtype not in DTYPES:
        return "its scales or values are not float32, bfloat16 or float16"
    return unchecked(data, scale, dtype)  # this runs on every call, and an op checks when it plans
