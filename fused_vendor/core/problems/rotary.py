"""The problem that a rotary embedding poses."""

import math
from collections.abc import Sequence

from fused_vendor.core.problems.tensors import TensorProblem


def order_for(strides: Sequence[int]) -> tuple[int, ...]:
    """Of the result's dimensions in memory. Heads and tokens lie as they do in x."""
    return (0, 2, 1, 3) if strides[1] < strides[2] else (0, 1, 2, 3)


def row_multiple(width: int, steps: Sequence[Sequence[int]]) -> int:
    """What every row's offset is a multiple of. With the width counted in, few lengths can change it."""
    return math.gcd(16, width, *steps[0][:3], *steps[1][:3], *steps[2][:3])


class RotaryProblem(TensorProblem):
    """x, cos and sin each have four dimensions, of which the last is a head's features."""

    @property
    def rows(self) -> int:
        return math.prod(self.first.shape[:3])

    def bucket(self) -> str:
        return f"{2 ** self.rows.bit_length()}x{self.first.shape[3]}"
