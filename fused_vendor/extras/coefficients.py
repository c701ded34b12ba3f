"""Arguments that may be a tensor or a number. A number travels as an option, so that it costs no launch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_vendor.core import checks
from fused_vendor.core.op import Tensors
from fused_vendor.ops.arguments import number
from fused_vendor.ops.common import widened


def split(names: Sequence[str], values: Sequence[Any]) -> tuple[Tensors, tuple[float, ...]]:
    """The tensors, with None for each number, and the numbers, with 0 for each tensor."""
    tensors: list[Tensor | None] = [None] * len(values)
    numbers = [0.0] * len(values)
    for i, value in enumerate(values):
        if isinstance(value, Tensor):
            tensors[i] = value
        else:
            numbers[i] = number(names[i], value, "a tensor or a number")
            checks.check_number(names[i], numbers[i])
    return tuple(tensors), tuple(numbers)


def check(names: Sequence[str], tensors: Tensors, x: Tensor, channels: int) -> None:
    for name, tensor in zip(names, tensors, strict=True):
        checks.check_broadcast(name, tensor, x, (channels,), *checks.DTYPES)


def joined(tensors: Tensors, numbers: Sequence[float], wide: Tensor) -> list[Tensor]:
    """Undoes `split`, with each as a tensor in the dtype of `wide`."""
    pairs = zip(tensors, numbers, strict=True)
    return [wide.new_full((), value) if tensor is None else widened(tensor) for tensor, value in pairs]
