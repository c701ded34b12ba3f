"""The tiles of the native prefill kernel. See cpp/native_fused/attention/prefill.cu."""

from dataclasses import dataclass

import torch

from fused_vendor import build
from fused_vendor.backends.abi import defines
from fused_vendor.core.checks import dtype_name

ENTRIES = (
    ("cpp/native_fused/attention/prefill.cu", "attend_prefill"),
    ("cpp/native_fused/attention/prefill_mask.cuh", "summarize_mask"),
    ("cpp/native_fused/attention/prefill_plan.cuh", "plan_prefill"),
)
WIDTHS = (32, 64, 80, 96, 128, 192, 256)  # a head is filled up to the next of these
MAX_SOFTCAP = 1024  # the error of the kernel's tanh grows with the cap
STAGE_BYTES = 226 * 1024
MAX_STAGES = 3
MAX_PACK = 16
MAX_UNUSED_ROWS = 0.03
SHORTEST_PART = 8  # in blocks of keys
TICKET_BYTES, PLANNED_RUN_BYTES = 16, 32


def built_width(width: int) -> int:
    return next(each for each in WIDTHS if each >= width)


@dataclass(frozen=True)
class PrefillTiles:
    rows: int
    keys: int
    takes_turns: bool = True  # whether the consumers start their products one after another

    @property
    def name(self) -> str:
        return f"prefill_{self.rows}x{self.keys}" + "_free" * (not self.takes_turns)

    def stages(self, width: int) -> tuple[int, int]:
        """Of queries, and of keys with their values."""
        rows_that_fit = STAGE_BYTES // (128 * -(-width // 64))
        query_stages = 2 if 2 * self.rows + 4 * self.keys <= rows_that_fit else 1
        return query_stages, min(MAX_STAGES, (rows_that_fit - query_stages * self.rows) // (2 * self.keys))

    def pack(self, group: int, mask_has_heads: bool = False) -> int:
        """How many of the `group` heads that share keys go into one tile."""
        sizes = range(1, 2 if mask_has_heads else MAX_PACK + 1)
        return max(
            each for each in sizes if group % each == 0 and self.rows % each <= MAX_UNUSED_ROWS * self.rows
        )

    def parts_bytes(self, width: int, sm_count: int, keys: int | None = None) -> int:
        """More workspace, for tiles that are cut into parts. Only dense sequences have `keys`."""
        is_short = keys is not None and -(-keys // self.keys) < 2 * SHORTEST_PART
        warp_bytes = 64 * built_width(width) + 32 * 16 + 4
        return 0 if is_short else sm_count * (self.rows // 16 * warp_bytes + PLANNED_RUN_BYTES)

    def plan_bytes(self, pack: int, query_rows: int, sequences: int) -> int:
        """The workspace for packed or paged sequences."""
        return TICKET_BYTES + PLANNED_RUN_BYTES * (query_rows // (self.rows // pack) + sequences)

    def dense_bytes(self, pack: int, keys: int, mask_matrices: int = 0, mask_rows: int = 0) -> int:
        """The workspace for dense sequences. A mask's counts leave out the dimensions whose stride is 0."""
        bit_bytes, coverage_bytes = (
            mask_rows * (32 if self.keys > 128 else 16),
            -(-mask_rows // (self.rows // pack)),
        )
        return TICKET_BYTES + mask_matrices * -(-keys // self.keys) * (bit_bytes + coverage_bytes)

    def spec(self, dtype: torch.dtype, layout: str, width: int) -> build.BuildSpec:
        """`layout` is "dense", "packed" or "paged"."""
        width = built_width(width)
        query_stages, stages = self.stages(width)
        return build.BuildSpec(
            f"native_attention_{self.name}_{layout}_{width}_{dtype_name(dtype)}",
            "native_fused/attention/prefill.cu",
            "sm_90a",
            defines(
                element=dtype,
                layout=layout,
                width=width,
                groups=self.rows // 64,
                mma_n=self.keys,
                stages=stages,
                query_stages=query_stages,
                takes_turns=self.takes_turns,
            ),
        )


def _tiles(*shapes: tuple[int, int]) -> tuple[PrefillTiles, ...]:
    return (
        *[PrefillTiles(*shape) for shape in shapes],
        PrefillTiles(*shapes[0], False),
        PrefillTiles(64, 64),
    )


# Those that fit a thread's registers. The first is usually the fastest.
TILES = {
    32: _tiles((192, 128), (128, 128)),
    64: _tiles((192, 128), (128, 128), (192, 64)),
    80: _tiles((192, 96), (128, 128), (128, 160)),
    96: _tiles((192, 96), (128, 128), (128, 160)),
    128: _tiles((128, 128), (128, 160), (128, 176), (128, 64)),
    192: _tiles((128, 96), (128, 64)),
    256: _tiles((128, 80), (128, 64)),
}


def tiles_for(width: int) -> tuple[PrefillTiles, ...]:
    return TILES[built_width(width)]


def default_tiles(width: int, is_masked: bool) -> PrefillTiles:
    """The same at any length, so that no new one compiles. Lower tiles skip more of what a mask hides."""
    return PrefillTiles(128, 128) if is_masked and width <= 64 else tiles_for(width)[0]
