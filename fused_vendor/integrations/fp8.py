"""What the readers of other libraries' FP8 layers share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core.checks import DTYPES
from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.core.quantized import Quantized
from fused_vendor.core.schemes import SPAN
from fused_vendor.integrations.stand_ins import EXPONENTS, StandIn, exact_products, is_same, made_up
from fused_vendor.integrations.verdicts import Left

# The shape of a stand-in's weight: several blocks each way, and not square.
N, K = 3 * SPAN, 2 * SPAN


def check_dtypes(data: Any, scale: Any) -> None:
    if StandIn in (type(data), type(scale)):
        raise Left("its weights are sharded, or otherwise not plain tensors")
    if data.dtype != FP8:
        raise Left("its weight is not float8_e4m3fn")
    if scale.dtype not in DTYPES:
        raise Left("its scales are not float32, bfloat16 or float16")


def made_up_weight() -> Tensor:
    return made_up(N, K, seed=1).to(FP8)


def check_linear(forward: Callable[[Tensor], Any], weight: Quantized, bias: Tensor | None) -> None:
    """Each size of x has a call of its own, since a library may give all of x one scale."""
    rows, wide = made_up(2, 3, K, seed=2), weight.dequantize(torch.float64)
    for exponent in EXPONENTS:
        x = rows * 2.0**exponent
        given, expected = x.float(), x @ wide.T + (0 if bias is None else bias)
        with exact_products():
            result = forward(given)
        if not (is_same(result, expected) and torch.equal(given, x.float())):
            raise Left("its own code computes more than a linear layer")
