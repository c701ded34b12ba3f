"""A tensor argument of a random call: its layout in memory, and its values."""

from dataclasses import dataclass, replace

import torch

from fused_vendor.core.checks import dtype_name
from fused_vendor.core.formats.fp8 import FP8, FP8_MAX
from fused_vendor.core.layouts import dense_strides

# Elements on each side of a tensor. It is a multiple of 16, so it keeps the alignment.
MARGIN = 4096
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
FP8_SPREAD = 64
VALUE_RANGES = ("usual", "small", "large", "huge", "one_sign", "offset", "outliers", "integers")


@dataclass(frozen=True)
class Operand:
    shape: tuple
    dtype: torch.dtype
    spread: float = 1.0
    # Or "positive", as a variance is, or "fraction", as a decay is. The parts of a quantised weight have
    # "scale", "exponent", "codes" and "order".
    domain: str = "real"
    order: tuple = ()  # of the sample's dimensions in memory, outermost first
    strides: tuple | None = None
    offset: int = 0

    @classmethod
    def like(cls, tensor, dtype):
        """Samples are made in float64, which stands for the call's dtype."""
        order = tuple(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim)))
        operand = cls(
            tuple(tensor.shape), dtype if tensor.dtype == torch.float64 else tensor.dtype, order=order
        )
        if not tensor.is_floating_point():
            return operand
        domain = "real" if tensor.min() <= 0 else "fraction" if tensor.max() < 1 else "positive"
        return replace(operand, spread=float(tensor.square().mean().sqrt()), domain=domain)

    def __repr__(self):
        is_dense = self.strides in (None, dense_strides(self.shape))
        layout = "" if is_dense else f" strides {self.strides}"
        return (
            f"<{dtype_name(self.dtype)}{list(self.shape)}{layout}{f' at {self.offset}' * bool(self.offset)}>"
        )

    def dense(self):
        order = self.order if len(self.order) == len(self.shape) else None
        return replace(self, strides=dense_strides(self.shape, order))

    def laid_out(self, rng, aligned):
        """With random strides and offset. If `aligned`, they mostly keep rows on 16 bytes."""
        dims = len(self.shape)
        order = list(self.order if len(self.order) == dims else range(dims))
        if rng.random() < 0.2:
            rng.shuffle(order)
        is_irregular = rng.random() < 0.35
        strides, step = [0] * dims, rng.choice([1, 1, 1, 2, 3]) if is_irregular and not aligned else 1
        for dim in reversed(order):
            if is_irregular and rng.random() < 0.1:
                continue  # expanded
            strides[dim] = step
            step *= max(1, self.shape[dim])
            if is_irregular and rng.random() < 0.5:
                step += -step % 8 + rng.choice([0, 8, 64]) if aligned else rng.choice([1, 2, 3, 4, 8])
        offset = rng.choice([1, 2, 4, 8]) if rng.random() < (0.04 if aligned else 0.2) else 0
        return replace(self, strides=tuple(strides), offset=offset)

    def meta(self):
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        return Guarded(self, "meta").tensor

    def values(self, value_range, is_first, generator):
        def draw(sampler=torch.randn):
            return sampler(self.shape, generator=generator, device=generator.device)

        if self.dtype == torch.bool:
            return draw(torch.rand) < {"small": 0.05, "large": 0.95}.get(value_range, 0.6)
        if self.dtype == FP8:
            values = (draw() * FP8_SPREAD).clamp(-FP8_MAX, FP8_MAX)
            return values.abs() if value_range == "one_sign" else values
        if self.domain == "codes":
            return torch.randint(-(2**31), 2**31, self.shape, generator=generator, device=generator.device)
        if self.domain == "order":
            return draw().argsort()
        if self.domain == "exponent":
            return replace(self, domain="scale").values(value_range, is_first, generator).log2().round() + 127
        if self.domain == "scale":  # they differ enough that a wrong one shows
            return (
                self.spread
                * 8 ** (draw(torch.rand) - 0.5)
                * {"small": 1 / 16, "large": 6}.get(value_range, 1)
            )
        if self.domain != "real":
            return draw(torch.rand) if self.domain == "fraction" else draw().abs() + 0.1
        values = draw() * self.spread
        if value_range == "one_sign":
            return values.abs()
        if value_range == "integers":
            return draw().round()
        if value_range == "outliers":
            return torch.where(draw(torch.rand) < 0.01, 30 * values, values)
        if value_range == "small":
            return values / 64
        if value_range in ("large", "huge"):
            large, huge = (6, 50) if self.dtype == torch.float16 else (300, 1e5)
            return values * (large if value_range == "large" else huge)
        return values - 8 * (value_range == "offset" and is_first)


class Guarded:
    """A tensor inside a buffer. All the rest of the buffer is NaN, which spoils any result that reads it."""

    def __init__(self, operand, device, is_output=False):
        reach = sum(max(0, n - 1) * step for n, step in zip(operand.shape, operand.strides, strict=True))
        self.operand = operand
        self.buffer = torch.empty(2 * MARGIN + operand.offset + reach + 1, dtype=operand.dtype, device=device)
        self.tensor = self._within(self.buffer)
        # As floats, -1 and -3 are both NaN. They differ so that one that is copied onto the other shows.
        self.poison = -3 if is_output else -1 if operand.dtype.is_floating_point else 1
        if not self.buffer.is_meta:
            self._bits().fill_(self.poison)

    def _bits(self):
        return self.buffer.view(INTEGERS[self.buffer.element_size()])

    def _within(self, buffer):
        return buffer.as_strided(self.operand.shape, self.operand.strides, MARGIN + self.operand.offset)

    def fill(self, values):
        stored = tuple(slice(None if stride else 1) for stride in self.operand.strides)
        self.tensor[stored].copy_(values[stored])

    def guards_are_intact(self):
        rest = self._bits().clone()
        self._within(rest).fill_(self.poison)
        return bool((rest == self.poison).all())
