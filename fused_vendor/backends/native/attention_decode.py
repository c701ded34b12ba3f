"""The configurations of the native decode kernel. See cpp/native_fused/attention/decode.cu."""

from dataclasses import dataclass, replace

import torch

from fused_vendor import build
from fused_vendor.backends.abi import defines
from fused_vendor.core.checks import dtype_name

ENTRIES = (("cpp/native_fused/attention/decode.cu", "decode_attention"),)
WIDTHS = (64, 128, 256)  # a head is filled up to the next of these
SM_BYTES = 228 * 1024
SPARE_BLOCK_BYTES = 5 * 1024  # what the driver keeps, and the bits of a mask
CLUSTERS = (1, 2, 4, 8)


def built_width(width: int) -> int:
    return next(each for each in WIDTHS if each >= width)


@dataclass(frozen=True)
class DecodeTiles:
    rows: int  # heads times queries
    warps: int
    stages: int
    cluster: int = 0  # 0 leaves it to the launch, which knows the batch

    @property
    def build_name(self) -> str:
        return f"decode_{self.rows}_w{self.warps}_s{self.stages}"

    @property
    def name(self) -> str:
        return self.build_name + f"_c{self.cluster}" * bool(self.cluster)

    def blocks_per_sm(self, width: int) -> int:
        width = built_width(width)
        stage_bytes = 4 * width * (32 if width == 64 else 16)
        return SM_BYTES // (
            self.warps * self.stages * stage_bytes + 2 * self.rows * width + SPARE_BLOCK_BYTES
        )

    def suits(self, width: int, is_masked: bool) -> bool:
        """With wider heads or a mask, 32 rows do not fit in the registers."""
        return self.blocks_per_sm(width) > 0 and (self.rows == 16 or (width <= 128 and not is_masked))

    def workspace_bytes(self, width: int, sm_count: int) -> int:
        """At any size of call, a block leaves the sums of at most two tiles, and has one tally."""
        return self.blocks_per_sm(width) * sm_count * (2 * self.rows * (built_width(width) + 8) * 4 + 8)

    def spec(self, dtype: torch.dtype, layout: str, width: int, is_masked: bool) -> build.BuildSpec:
        """`layout` is "dense", "packed" or "paged"."""
        width = built_width(width)
        return build.BuildSpec(
            f"native_attention_{self.build_name}_{layout}{'_masked' * is_masked}_{width}_{dtype_name(dtype)}",
            "native_fused/attention/decode.cu",
            "sm_90a",
            defines(
                element=dtype,
                layout=layout,
                width=width,
                rows=self.rows,
                warps=self.warps,
                stages=self.stages,
                blocks_per_sm=self.blocks_per_sm(width),
                masked=is_masked,
            ),
        )


# The defaults have two blocks on an SM, so that one reads while the other merges.
SHORT, TALL = DecodeTiles(16, 4, 3), DecodeTiles(32, 4, 3)
BUILT = (SHORT, TALL, DecodeTiles(16, 4, 2), DecodeTiles(16, 8, 3))
LISTED = (*BUILT, *[replace(SHORT, cluster=each) for each in CLUSTERS])
# Any of these can be named.
TILES = tuple(replace(tiles, cluster=cluster) for tiles in BUILT for cluster in (0, *CLUSTERS))
