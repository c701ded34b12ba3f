"""The problem that `moe` poses."""

import math
from dataclasses import dataclass

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.formats import Format
from fused_vendor.core.layouts import Layout, Strided
from fused_vendor.core.problems.gemm import rows_bucket


@dataclass(frozen=True)
class MoeProblem:
    """A pair is a token with one of its `top_k` choices. Each Layout has a row for each token."""

    device: DeviceFacts
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype
    top_k: int
    activation: str | None
    x: Layout
    gate_up: Strided  # [experts, 2 * inner, width]
    down: Strided  # [experts, width, inner]
    expert_ids: Layout
    expert_weights: Layout
    residual: Layout | None
    tf32: bool
    format: Format | None = None  # of the weights, whose data may then have shorter rows
    # Each is [experts, rows, columns], where a size counts the weight's, or its groups or blocks, or is 1.
    gate_up_scale: Strided | None = None
    down_scale: Strided | None = None
    gate_up_zeros: Strided | None = None
    down_zeros: Strided | None = None
    gate_up_order: Strided | None = None  # [experts, 1, columns]
    down_order: Strided | None = None
    is_extended: bool = False  # whether its op takes the biases, and the options after them
    gate_up_bias: Strided | None = None  # [experts, rows]
    down_bias: Strided | None = None
    interleaved: bool = False
    limit: float | None = None
    up_offset: float = 0.0
    weights_on_input: bool = False

    @property
    def inputs(self) -> tuple[str, ...]:
        """The operand that each of the op's tensors is."""
        biases = ("gate_up_bias", "down_bias") * self.is_extended
        parts = self.format.part_names("gate_up", "down") if self.format else ()
        return "x", "gate_up", "down", "expert_ids", "expert_weights", "residual", *biases, *parts

    @property
    def is_four_bit(self) -> bool:
        return self.format is not None and self.format.bits == 4

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    @property
    def tokens(self) -> int:
        return math.prod(self.out_shape[:-1])

    @property
    def pairs(self) -> int:
        return self.tokens * self.top_k

    @property
    def experts(self) -> int:
        return self.down.shape[0]

    @property
    def width(self) -> int:
        return self.down.shape[1]

    @property
    def inner(self) -> int:
        return self.gate_up.shape[1] // 2

    @property
    def has_products(self) -> bool:
        return self.pairs * self.experts * self.inner > 0

    @property
    def has_aligned_weights(self) -> bool:
        """Whether TMA can read the weights, and the hidden rows between them."""
        return self.inner * self.dtype.itemsize % 16 == 0 and all(
            each.has_aligned_rows()
            and all(stride > 0 and stride * each.dtype.itemsize % 16 == 0 for stride in each.strides[:2])
            for each in (self.gate_up, self.down)
        )

    def most_tiles(self, tile_rows: int) -> int:
        """How many tiles of rows the worst routing needs: there each expert's last tile has one row."""
        hit = min(self.experts, self.pairs)
        return hit + (self.pairs - hit) // tile_rows

    def bucket(self) -> str:
        shape = f"{rows_bucket(self.tokens)}x{self.inner}x{self.width}"
        return (
            f"{shape},{self.top_k}of{self.experts}"
            + (f",{self.format.name}" if self.format else "")
            + ",unaligned" * (not self.has_aligned_weights)
        )
