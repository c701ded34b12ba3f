"""Runs other libraries' quantised linear layers on `linear`, which may quantise x more finely."""

from typing import Any

from torch import Tensor, nn

from fused_vendor.core.quantized import Quantized
from fused_vendor.integrations.calls import can_multiply, without_autocast
from fused_vendor.integrations.torchao import read_weight
from fused_vendor.integrations.transformers.quantized import is_quantized_linear, read_quantized_linear
from fused_vendor.integrations.verdicts import class_of, is_plain
from fused_vendor.ops.linear import linear


def read_linear(module: Any) -> tuple[Quantized, Tensor | None] | str | None:
    """Its weight and bias, or why the ops cannot stand in for it. None if it is no layer that we know."""
    if is_quantized_linear(module):
        return read_quantized_linear(module)
    if class_of(module) is not nn.Linear or (weight := read_weight(module.weight)) is None:
        return None
    return weight if isinstance(weight, str) else (weight, module.bias)


def takes_quantized_linear(module: nn.Module) -> bool:
    return isinstance(read_linear(module), tuple)


def run_quantized_linear(module: nn.Module, x: Any) -> Tensor | None:
    if not isinstance(operands := read_linear(module), tuple):
        return None
    weight, bias = operands
    if not (can_multiply(x, weight.data, weight.data.shape[-1]) and (bias is None or is_plain(bias))):
        return None
    return without_autocast(linear, x, weight, None if bias is None else bias.to(x.dtype))
