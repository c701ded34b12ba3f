"""The configurations of the tiled product in cpp/opencl/tiles.cl, and the choice among them."""

import math
from dataclasses import dataclass

from fused_vendor.backends.opencl.driver import Limits


@dataclass(frozen=True)
class Tile:
    """A work-group's share of the result and its slice of K, and each work-item's share."""

    m: int
    n: int
    k: int
    item_m: int
    item_n: int
    pack: int = 4  # the columns in one vector

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}_{self.item_m}x{self.item_n}"

    @property
    def items(self) -> int:
        return self.m // self.item_m * (self.n // self.item_n)

    @property
    def local_bytes(self) -> int:
        return 2 * self.k * (self.m + self.n + 2 * self.pack) * 4

    def fits(self, limits: Limits) -> bool:
        return self.items <= limits.group_items and self.local_bytes <= limits.local_bytes

    def groups(self, batch: int, m: int, n: int) -> int:
        return batch * math.ceil(m / self.m) * math.ceil(n / self.n)

    def defines(self) -> dict[str, int]:
        sizes = {"TILE_M": self.m, "TILE_N": self.n, "TILE_K": self.k}
        return sizes | {"ITEM_M": self.item_m, "ITEM_N": self.item_n, "PACK": self.pack}

    def cost(self, batch: int, m: int, n: int, limits: Limits) -> float:
        """Of the busiest compute unit, for one step of K: its products, and the loads that feed them."""
        local_loads = 1 / self.item_m + 1 / self.item_n
        global_loads = 1 / self.m + 1 / self.n
        per_group = self.m * self.n * (1 + local_loads + 16 * global_loads)
        return math.ceil(self.groups(batch, m, n) / limits.compute_units) * per_group


# Among equal costs the first wins.
GPU_TILES = (
    Tile(128, 128, 16, 8, 8),
    Tile(128, 128, 8, 8, 8),
    Tile(128, 64, 16, 8, 8),
    Tile(64, 64, 16, 4, 4),
    Tile(32, 32, 16, 4, 4),
    Tile(16, 64, 16, 4, 4),
)
# A CPU runs a group's work-items in turn, so it wants few of them, with vectors as wide as its own.
CPU_TILES = (Tile(64, 64, 16, 8, 16, pack=16),)
TILES = {tile.name: tile for tile in (*GPU_TILES, *CPU_TILES)}


def ranked_tiles(batch: int, m: int, n: int, limits: Limits) -> list[str]:
    """All that fit the device. Those made for its kind come first, the cheapest of them in front."""

    def rank(tile: Tile) -> tuple[bool, float]:
        return (tile in CPU_TILES) != limits.is_cpu, tile.cost(batch, m, n, limits)

    return [tile.name for tile in sorted(TILES.values(), key=rank) if tile.fits(limits)]
