"""The configurations of the native GEMMs on 4-bit weights, how each is built, and which is chosen.

The estimates count cycles from the hardware's rates. They are reasoned, and not fitted to timings.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple

from fused_vendor.backends.abi import CPP_OPERANDS, GemmParams, Operand, defines, extended, fields
from fused_vendor.backends.native.gemm_choice import rounded_rows
from fused_vendor.backends.native.gemm_configs import moves_by_threads
from fused_vendor.backends.native.gemm_cost import LARGE_CLUSTER_FILL
from fused_vendor.build import BuildSpec
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.op import Variant
from fused_vendor.core.problems.gemm import ZERO_OPERANDS, GemmProblem

PANEL_ROWS, STEP_DEPTH = 128, 256
PART_OPERANDS = ("weight_scale", "up_weight_scale", *ZERO_OPERANDS, "up_x")

# Of one SM. Widening 64 x 16 weights takes about as long as multiplying them by this many tokens.
LEAST_TOKENS = 40
DRAM_BYTES_PER_CYCLE = 13
BLOCK_CYCLES, SPLIT_CYCLES = 1500, 100
CYCLES_PER_SUM = {1: 1 / 4, 2: 1 / 24}  # in the epilogue, by the panels in a tile
# The share of the shorter of reading and multiplying that the longer does not hide.
UNHIDDEN = 0.25


class FourBitParams(GemmParams):
    _fields_: ClassVar[Any] = fields(Operand, *PART_OPERANDS)


class Layer(NamedTuple):
    """All that the choice reads from a problem, but for its row count."""

    sm_count: int
    panels: int
    steps: int
    has_x_per_weight: bool
    can_stage: bool  # whether the tiled kernel can write its result

    @classmethod
    def of(cls, problem: GemmProblem, has_x_per_weight: bool) -> "Layer":
        panels = -(-problem.n * len(problem.weights) // PANEL_ROWS)
        scale, steps = problem.scale, -(-problem.k // STEP_DEPTH)
        is_by_column = scale is None or not (scale.row_stride or scale.batch_rows)
        can_stage = is_by_column and not (
            problem.has_fp32_out or moves_by_threads(replace(problem, scale=None))
        )
        return cls(problem.device.sm_count, panels, steps, has_x_per_weight, can_stage)


@dataclass(frozen=True)
class Config:
    """cpp/native_fused/packed/. A tile of one panel is the streaming kernel's, and of two the tiled one's."""

    tokens: int
    panels: int
    splits: int = 1

    @cached_property
    def kernel(self) -> str:
        return f"packed_{self.tile.split('_')[0]}_gemm"

    @cached_property
    def tile(self) -> str:
        return f"{'streaming' if self.panels == 1 else 'tiled'}_{self.tokens}x{self.panels * PANEL_ROWS}"

    @cached_property
    def name(self) -> str:
        return f"{self.tile}_k{self.splits}" if self.panels == 1 else self.tile

    def suits(self, layer: Layer) -> bool:
        return self.splits <= layer.steps and (
            self.panels == 1 or (layer.can_stage and not layer.has_x_per_weight)
        )

    def cycles(self, layer: Layer, m: int) -> float:
        blocks = -(-m // self.tokens) * -(-layer.panels // self.panels) * self.splits
        sms = round(layer.sm_count * (LARGE_CLUSTER_FILL if self.splits > 2 else 1))
        rounds, steps = -(-blocks // sms), -(-layer.steps // self.splits)
        multiplying = rounds * steps * self.panels * 16 * max(self.tokens, LEAST_TOKENS)
        reading = (
            layer.panels * layer.steps * PANEL_ROWS * STEP_DEPTH / 2 / DRAM_BYTES_PER_CYCLE / layer.sm_count
        )
        # The tiled kernel's blocks start only once. A split's sums are read by its neighbours.
        starts = (rounds if self.panels == 1 else 1) * (BLOCK_CYCLES + SPLIT_CYCLES * (self.splits - 1))
        sums = rounds * self.tokens * self.panels * PANEL_ROWS * CYCLES_PER_SUM[self.panels]
        return max(multiplying, reading) + UNHIDDEN * min(multiplying, reading) + starts + sums

    def spec(self, problem: GemmProblem, has_x_per_weight: bool, source: str = "linear.cu") -> BuildSpec:
        assert problem.format and problem.weight_scale
        format, scale, has_zeros = problem.format.name, problem.weight_scale.dtype, bool(problem.weight_zeros)
        words = [
            "native",
            format,
            self.tile,
            dtype_name(problem.dtype),
            f"g{problem.group_size}",
            dtype_name(scale),
        ]
        words += [*["zeros"] * has_zeros, *["gated"] * problem.gated, *["ordered"] * has_x_per_weight]
        macros = defines(
            gemm_operands=", ".join(CPP_OPERANDS + PART_OPERANDS),
            input_dtype=problem.dtype,
            dtype=problem.dtype,
            transposed_weight=False,
            gated=problem.gated,
            decoder=format.capitalize(),
            scale_dtype=scale,
            zeros=has_zeros,
            group_size=problem.group_size,
            x_per_weight=has_x_per_weight,
            mma_n=self.tokens,
            weight_rows=PANEL_ROWS,
            panels=self.panels,
        )
        return BuildSpec("_".join(words), f"native_fused/packed/{source}", "sm_90a", macros)

    def params(self, base: Any, *arguments: Any, **values: Any) -> Any:
        return extended(base, ("splits", ctypes.c_int64))(*arguments, **values, splits=self.splits)


CONFIGS = {
    config.name: config
    for config in (
        *[Config(tokens, 1, splits) for tokens in (16, 32, 64, 128) for splits in (1, 2, 3, 4, 6, 8)],
        Config(128, 2),
    )
}


@lru_cache(4096)
def _ranked(layer: Layer, m: int) -> Sequence[str]:
    suited = [each for each in CONFIGS.values() if each.suits(layer)]
    return [each.name for each in sorted(suited, key=lambda each: each.cycles(layer, m))]


def ranked(layer: Layer, m: int) -> Sequence[str]:
    """The configurations that suit, fastest first."""
    return _ranked(layer, rounded_rows(m))


def by_rows(layer: Layer) -> Variant:
    return lambda sizes: ranked(layer, sizes[1])[0]
