"""The configurations of the native GEMMs on 4-bit weights, how each is built, and which is chosen."""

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
BYTES_PER_MICROSECOND = 3e6
PART_OPERANDS = ("weight_scale", "up_weight_scale", *ZERO_OPERANDS, "up_x")


class Pace(NamedTuple):
    """A tile's microseconds on an H100."""

    step: float
    ends: float  # for each round of blocks
    blocks_per_sm: int = 1


# By a tile's tokens and weight rows.
PACES = {
    (16, 64): Pace(0.27, 2.6, 2),
    (16, 128): Pace(0.52, 2.6, 2),
    (32, 128): Pace(0.72, 3.4, 2),
    (64, 128): Pace(1.0, 3.8, 2),
    (128, 128): Pace(1.3, 8.4),
    (128, 256): Pace(2.3, 6.5),
}
LARGE_CLUSTER_MICROSECONDS = 0.8
# The part of the SMs that clusters of each size reach. Those of 3 and 6 leave the widest gaps.
FILLS = {1: 1.0, 2: 1.0, 3: 112 / 132, 4: LARGE_CLUSTER_FILL, 6: 112 / 132, 8: LARGE_CLUSTER_FILL}
# In a model, blocks go two by two to the SMs that the launch before leaves first. Only a block that is
# shorter than this makes that up by its early start.
MOST_UNPAIRED_MICROSECONDS = 6
# A product with a residual follows attention or another product, which end less evenly than a norm does.
MOST_UNPAIRED_WITH_RESIDUAL = 4.4


class FourBitParams(GemmParams):
    _fields_: ClassVar[Any] = fields(Operand, *PART_OPERANDS)


class Layer(NamedTuple):
    """All that the choice reads from a problem, but for its row count."""

    sm_count: int
    panels: int
    steps: int
    has_x_per_weight: bool
    can_stage: bool  # whether the tiled kernel can write its result
    can_halve: bool  # whether a panel may be one block, which a gate or a head cannot
    has_residual: bool

    @classmethod
    def of(cls, problem: GemmProblem, has_x_per_weight: bool) -> "Layer":
        panels = -(-problem.n * len(problem.weights) // PANEL_ROWS)
        scale, steps = problem.scale, -(-problem.k // STEP_DEPTH)
        is_by_column = scale is None or not (scale.row_stride or scale.batch_rows)
        can_stage = is_by_column and not (
            problem.has_fp32_out or moves_by_threads(replace(problem, scale=None))
        )
        traits = has_x_per_weight, can_stage, not problem.gated, problem.residual is not None
        return cls(problem.device.sm_count, panels, steps, *traits)


@dataclass(frozen=True)
class Config:
    """cpp/native_fused/packed/. A tile of one panel is the streaming kernel's, and of two the tiled one's."""

    tokens: int
    panels: int
    splits: int = 1
    rows: int = PANEL_ROWS  # of a panel

    @cached_property
    def kernel(self) -> str:
        return f"packed_{self.tile.split('_')[0]}_gemm"

    @cached_property
    def tile(self) -> str:
        return f"{'streaming' if self.panels == 1 else 'tiled'}_{self.tokens}x{self.panels * self.rows}"

    @cached_property
    def name(self) -> str:
        return f"{self.tile}_k{self.splits}" if self.panels == 1 else self.tile

    def suits(self, layer: Layer) -> bool:
        if self.splits > layer.steps or (self.rows < PANEL_ROWS and not layer.can_halve):
            return False
        return self.panels == 1 or (layer.can_stage and not layer.has_x_per_weight)

    def microseconds(self, layer: Layer, m: int) -> float:
        rows = self.panels * self.rows
        pace, is_large = PACES[self.tokens, rows], self.splits > 2
        blocks = -(-m // self.tokens) * -(-layer.panels * PANEL_ROWS // rows) * self.splits
        sms = round(layer.sm_count * FILLS[self.splits])
        steps = -(-layer.steps // self.splits)
        most_unpaired = MOST_UNPAIRED_WITH_RESIDUAL if layer.has_residual else MOST_UNPAIRED_MICROSECONDS
        # Large clusters are not spread evenly, so some SMs get two blocks while others have none.
        pairs_up = (is_large and 2 * blocks > sms) or steps * pace.step > most_unpaired
        on_an_sm = max(-(-blocks // sms), pace.blocks_per_sm if pairs_up else 1)
        multiplying = on_an_sm * steps * pace.step
        reading = layer.panels * layer.steps * PANEL_ROWS * STEP_DEPTH / 2 / BYTES_PER_MICROSECOND
        rounds = -(-on_an_sm // pace.blocks_per_sm)
        return max(multiplying, reading) + rounds * (pace.ends + is_large * LARGE_CLUSTER_MICROSECONDS)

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
            weight_rows=self.rows,
            panels=self.panels,
        )
        return BuildSpec("_".join(words), f"native_fused/packed/{source}", "sm_90a", macros)

    def params(self, base: Any, *arguments: Any, **values: Any) -> Any:
        return extended(base, ("splits", ctypes.c_int64))(*arguments, **values, splits=self.splits)


CONFIGS = {
    config.name: config
    for config in (
        *[Config(tokens, 1, splits, rows) for tokens, rows in [*PACES][:-1] for splits in FILLS],
        Config(128, 2),
    )
}


@lru_cache(4096)
def _ranked(layer: Layer, m: int) -> Sequence[str]:
    suited = [each for each in CONFIGS.values() if each.suits(layer)]
    return [each.name for each in sorted(suited, key=lambda each: each.microseconds(layer, m))]


def ranked(layer: Layer, m: int) -> Sequence[str]:
    """The configurations that suit, fastest first."""
    return _ranked(layer, rounded_rows(m))


def by_rows(layer: Layer) -> Variant:
    return lambda sizes: ranked(layer, sizes[1])[0]
