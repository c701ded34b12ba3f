"""The tiles that `moe` can run with, and the rule that picks among them.

The rule is reasoned from the H100's shared memory and bandwidth, and has not been fitted to timings.
"""

from dataclasses import dataclass

from fused_vendor.backends.triton import four_bit
from fused_vendor.core.problems.moe import MoeProblem


@dataclass(frozen=True)
class Block:
    """One product's tile. `cols` counts gate and up columns together, and `depth` 16-bit elements."""

    cols: int
    depth: int
    warps: int
    stages: int

    @property
    def name(self) -> str:
        return f"{self.cols}x{self.depth}w{self.warps}s{self.stages}"


@dataclass(frozen=True)
class Config:
    """Both products have tiles of `rows` rows, so they share one table of tiles."""

    loads: (
        str  # of the weights and hidden rows: "tma", "pointer", or for 4 bits "packed". Tokens are gathered.
    )
    rows: int
    up: Block
    down: Block | None
    token_cols: int = 0  # with no `down`, a program projects and sums this many columns of one token

    @property
    def name(self) -> str:
        down = self.down.name if self.down else f"token{self.token_cols}"
        return f"{self.loads}_{self.rows}_{self.up.name}_{down}"

    def suits(self, problem: MoeProblem) -> bool:
        is_16_bit, blocks = problem.dtype.itemsize == 2, (self.up, self.down or self.up)
        if problem.is_four_bit != (self.loads == "packed"):
            return False
        if self.loads == "tma":
            is_plain = is_16_bit and not problem.format
            return problem.device.is_hopper and is_plain and problem.has_aligned_weights
        if not is_16_bit and any(
            self.rows * each.cols > (1024 if problem.is_four_bit else 4096) for each in blocks
        ):
            return False  # without tensor cores, a wide tile spills
        shared_bytes = max(each.stages * (self.rows + each.cols) * each.depth * 2 for each in blocks)
        return not problem.device.shared_bytes or shared_bytes < problem.device.shared_bytes


def _both(loads: str, rows: int, *block: int) -> Config:
    return Config(loads, rows, Block(*block), Block(*block))


# For so few tokens that only narrow tiles give every SM a share of the weights to stream.
NARROW = _both("pointer", 16, 32, 256, 4, 3)
# One token takes two launches. More would each read their experts' down-projections for themselves.
ONE_TOKEN = Config("pointer", 16, NARROW.up, None, token_cols=4)
# For a short down-projection. Two of its blocks fit on an SM, so one's stores overlap the other's products.
SHORT = Config("tma", 128, Block(256, 64, 8, 4), Block(128, 64, 4, 3))
# Among those with the same number of rows, the preferred one comes first.
CONFIGS = {
    config.name: config
    for config in (
        _both("tma", 128, 256, 64, 8, 4),
        SHORT,
        _both("pointer", 128, 256, 64, 8, 4),
        _both("pointer", 128, 128, 64, 8, 3),
        _both("tma", 64, 128, 64, 4, 4),
        _both("pointer", 64, 128, 64, 4, 4),
        _both("pointer", 64, 64, 64, 4, 3),
        _both("pointer", 32, 128, 64, 4, 5),
        _both("pointer", 16, 64, 128, 4, 4),
        _both("tma", 16, 128, 128, 4, 4),
        NARROW,
        ONE_TOKEN,
        Config("pointer", 16, Block(32, 128, 4, 4), None, token_cols=8),
        _both("pointer", 16, 64, 64, 4, 3),
        *[
            _both("packed", each.block_m, each.block_n, each.block_k, each.warps, each.stages)
            for each in four_bit.CONFIGS.values()
        ],
    )
}
SHORT_INNER = 1024


def default_config(problem: MoeProblem) -> Config:
    """Each further tile of an expert reads its weights again, so a tile holds twice the mean rows."""
    suited = [config for config in CONFIGS.values() if config.suits(problem)]
    if problem.tokens == 1 and ONE_TOKEN in suited and problem.has_aligned_weights:
        return ONE_TOKEN
    wanted_rows = 2 * problem.pairs / max(1, problem.experts)
    heights = sorted({config.rows for config in suited})
    rows = next((height for height in heights if height >= wanted_rows), heights[-1])
    best = next(config for config in suited if config.rows == rows)
    if rows == SHORT.rows and SHORT in suited and problem.inner <= SHORT_INNER:
        return SHORT
    blocks = problem.most_tiles(rows) * min(2 * problem.inner, problem.width) // best.up.cols
    if rows == NARROW.rows and NARROW in suited and blocks < 4 * problem.device.sm_count:
        return NARROW
    return best
