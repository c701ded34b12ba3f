"""A convolution's geometry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fused_vendor.core.layouts import Strided
from fused_vendor.core.problems.tensors import TensorProblem


def window_spans(taps: Sequence[int], dilation: Sequence[int]) -> list[int]:
    return [(count - 1) * gap + 1 for count, gap in zip(taps, dilation, strict=True)]


@dataclass(frozen=True)
class Convolution:
    """Shapes include a batch, even if the call's have none."""

    x: Strided
    weight: Strided
    out_shape: tuple[int, ...]
    steps: tuple[int, ...]
    padding: tuple[int, ...]  # before each dimension
    dilation: tuple[int, ...]
    groups: int

    @classmethod
    def of(cls, problem: TensorProblem) -> Convolution:
        weight, options = problem.operands["weight"], problem.options
        missing = len(weight.shape) - len(problem.first.shape)
        spans = window_spans(weight.shape[2:], options["dilation"])
        return cls(
            problem.first.viewed(lambda x: x[(None,) * missing]),
            weight,
            (*[1] * missing, *problem.results[0].shape),
            options["stride"],
            tuple((span - 1) // 2 for span in spans) if options["padding"] is None else options["padding"],
            options["dilation"],
            options["groups"],
        )

    @property
    def m(self) -> int:
        return self.out_shape[0] * math.prod(self.out_shape[2:])

    @property
    def filters(self) -> int:
        """Of one group, as are `channels` and `k`."""
        return self.out_shape[1] // self.groups

    @property
    def channels(self) -> int:
        return self.weight.shape[1]

    @property
    def k(self) -> int:
        return math.prod(self.weight.shape[1:])

    @property
    def is_pointwise(self) -> bool:
        return self.k == self.channels and set(self.steps) == {1} and not any(self.padding)

    @property
    def products(self) -> int:
        return self.m * self.out_shape[1] * self.k

    @property
    def leaves_input(self) -> tuple[bool, ...]:
        """For each spatial dimension, whether some window reaches into the padding."""
        spans = window_spans(self.weight.shape[2:], self.dilation)
        facts = zip(self.x.shape[2:], self.out_shape[2:], self.steps, self.padding, spans, strict=True)
        return tuple(pad > 0 or (count - 1) * step + span > size for size, count, step, pad, span in facts)
