"""A convolution's geometry."""

import math
from collections.abc import Sequence

from fused_vendor.core.problems.tensors import TensorProblem


def window_spans(taps: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """How many elements a window stretches over, in each dimension."""
    return [(count - 1) * gap + 1 for count, gap in zip(taps, dilation, strict=True)]


class Convolution:
    """As a matrix product of m positions by k taps and channels. Shapes always include a batch."""

    def __init__(self, problem: TensorProblem) -> None:
        self.weight, options = problem.operands["weight"], problem.options
        dims = len(self.weight.shape)
        self.x = problem.first.with_dims(dims)
        self.out_shape = (1, *problem.results[0].shape)[-dims:]
        self.steps, self.dilation, self.groups = options["stride"], options["dilation"], options["groups"]
        spans = window_spans(self.weight.shape[2:], self.dilation)
        # What comes before each dimension. None stands for "same".
        self.padding = options["padding"] or tuple((span - 1) // 2 for span in spans)

        self.m = self.out_shape[0] * math.prod(self.out_shape[2:])
        # These three are of one group.
        self.filters = self.out_shape[1] // self.groups
        self.channels = self.weight.shape[1]
        self.k = math.prod(self.weight.shape[1:])

        self.products = self.m * self.out_shape[1] * self.k
        self.is_pointwise = self.k == self.channels and set(self.steps) == {1} and not any(self.padding)
        # For each spatial dimension, whether some window reaches into the padding.
        facts = zip(self.x.shape[2:], self.out_shape[2:], self.steps, self.padding, spans, strict=True)
        self.leaves_input = tuple(
            pad > 0 or (count - 1) * step + span > size for size, count, step, pad, span in facts
        )
