"""What the ops of this package share."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_vendor.ops.arguments import integer

Coefficient = Tensor | float
Sizes = int | Sequence[int]


def per_dimension(name: str, value: Any, dims: int, least: int) -> tuple[int, ...]:
    if type(value) is int and value >= least:
        return (operator.index(value),) * dims
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, dims):
        raise ValueError(f"{name} must be one integer or {dims}, got {value!r}")
    return tuple([integer(name, each, least) for each in values]) * (dims // len(values))
