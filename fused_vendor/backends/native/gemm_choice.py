"""Chooses the native GEMM's configuration: the contender with the least estimated time.

The first call on a layer estimates thousands of row counts at once, so a new row count is only a look-up.
"""

import bisect

import numpy as np

from fused_vendor.backends.native import gemm_cost
from fused_vendor.backends.native.gemm_configs import COLUMNS, TILED, Config
from fused_vendor.backends.native.gemm_cost import (
    CLUSTER_M,
    CLUSTER_SIZE,
    GROUPS_PER_TEAM,
    SPLITS,
    TEAMS,
    TILE_M,
    TILE_N,
    TOKENS,
    Constants,
    Layer,
)
from fused_vendor.core.formats import WeightFormat
from fused_vendor.core.problems.gemm import GemmProblem

SHIPPED = Constants()
# A table covers this many rows. Within it, a row count is rounded up to a step that divides the tiles.
TABLE_ROWS = 16384
_ROW_STEPS = (*range(16, 512, 16), *range(512, TABLE_ROWS + 1, 64))
# Each build takes seconds to compile, so the row counts between these use only the builds that these chose.
ROUND_ROWS = (16, 32, *range(64, 513, 64))
_BUILDS = [each.tile for each in COLUMNS]
_BUILD_OF = np.array([_BUILDS.index(tile) for tile in _BUILDS])  # the first column with the same build
_HAS_USUAL_CLUSTER = np.array([each.has_usual_cluster for each in TILED])
# Far more than a model has kinds of layer, at about 2 KB each.
MAX_TABLES = 1024

_tables: dict[tuple[Layer, WeightFormat, int], list[Config]] = {}


def _place(m: int) -> tuple[int, int]:
    """The first row of m's table, and m's place in it."""
    first = max(0, m - 1) // TABLE_ROWS * TABLE_ROWS
    return first, bisect.bisect_left(_ROW_STEPS, m - first)


def rounded_rows(m: int) -> int:
    first, index = _place(m)
    return first + _ROW_STEPS[index]


def _tiled_contends(layer: Layer, m: np.ndarray, waves: np.ndarray, padded_m: np.ndarray) -> np.ndarray:
    high, wide = gemm_cost.tiled_grid(layer, m)
    blocks, area = high * wide * CLUSTER_SIZE, TILE_M * TILE_N
    # Large clusters relieve L2, in one round that fills much of the GPU.
    fills_one_round = (blocks > 0.4 * layer.sm_count) & (
        blocks <= gemm_cost.resident_blocks(layer, CLUSTER_SIZE)
    )
    fits_few_rows = (m > 16) & (np.maximum(64, padded_m) >= TILE_M * CLUSTER_M)
    fits_waves = (area >= np.minimum(128**2, 3072 * waves)) & (area <= 128**2 * np.maximum(1, 3 * waves))
    fits = np.where(m <= 128, fits_few_rows, fits_waves) & (
        (CLUSTER_SIZE <= 2) | ((m > 64) & fills_one_round)
    )
    # With a few hundred rows L2 sets the pace, so the cluster's shape matters as much as the tile's.
    is_bound_by_l2 = (m > 64) & (m <= 1024) & ~gemm_cost.reaches_power_limit(m, layer.n, layer.k)
    # A second warpgroup in each team speeds up the epilogue alone, which counts if the main loop is short.
    is_short = (layer.k <= 512) & (m > 256) & _HAS_USUAL_CLUSTER
    return fits & np.where(TEAMS * GROUPS_PER_TEAM > 2, is_short, _HAS_USUAL_CLUSTER | is_bound_by_l2)


def _streaming_contends(layer: Layer, m: np.ndarray, waves: np.ndarray, padded_m: np.ndarray) -> np.ndarray:
    load = gemm_cost.streaming_blocks(layer, m) / layer.sm_count
    is_one_wave = (SPLITS == 1) & (load <= 1) & (m <= 256)
    is_narrow = (np.minimum(128, padded_m) <= 4 * TOKENS) & ((m <= 128) | (waves < 0.4))
    return (padded_m >= TOKENS) & (is_one_wave | (is_narrow & ((SPLITS == 1) | (load <= 5))))


def contending(problem: GemmProblem, m: np.ndarray) -> np.ndarray:
    """Which COLUMNS have any chance to win, for each row count in the column vector m.

    Only these are timed for the fit, so the estimates are trusted for no others.
    """
    layer = Layer.of(problem)
    waves = np.ceil(m / 128) * np.ceil(layer.n * layer.weights / 128) / layer.sm_count
    padded_m = np.exp2(np.ceil(np.log2(m)))
    kinds = [contends(layer, m, waves, padded_m) for contends in (_tiled_contends, _streaming_contends)]
    return np.hstack(kinds) & np.array([config.suits(problem) for config in COLUMNS])


def estimates(
    layer: Layer, m: np.ndarray, is_sustained: np.ndarray | bool, constants: Constants = SHIPPED
) -> np.ndarray:
    tiled = gemm_cost.tiled_microseconds(layer, m, is_sustained, constants)
    return np.hstack([tiled, gemm_cost.streaming_microseconds(layer, m, constants)])


def _costs(problem: GemmProblem, rows: list[int]) -> np.ndarray:
    """The estimates, or infinity for what does not contend."""
    m = np.array(rows, dtype=float)[:, None]
    contends = contending(problem, m)
    # The streaming kernel has no estimate at the power limit to compare with.
    is_all_tiled = ~contends[:, len(TILED) :].any(axis=1, keepdims=True)
    is_sustained = gemm_cost.reaches_power_limit(m, problem.n, problem.k) & is_all_tiled
    return np.where(contends, estimates(Layer.of(problem), m, is_sustained), np.inf)


def _winners(problem: GemmProblem, first: int) -> list[Config]:
    """One for each row step after `first`."""
    costs = _costs(problem, [first + rows for rows in _ROW_STEPS])
    if first == 0:
        at_round_rows = costs[[_ROW_STEPS.index(rows) for rows in ROUND_ROWS]].argmin(axis=1)
        is_built = np.isin(_BUILD_OF, _BUILD_OF[at_round_rows])
        costs[: _ROW_STEPS.index(ROUND_ROWS[-1]), ~is_built] = np.inf
    return [COLUMNS[i] for i in costs.argmin(axis=1).tolist()]


def fastest(problem: GemmProblem) -> Config:
    first, index = _place(problem.m)
    # With the layer, the weight's format settles which configurations suit.
    key = (Layer.of(problem), problem.weight_format, first)
    if (table := _tables.get(key)) is None:
        if len(_tables) >= MAX_TABLES:
            _tables.clear()
        table = _tables[key] = _winners(problem, first)
    return table[index]


def ranked(problem: GemmProblem) -> list[Config]:
    """The choice, and then the other contenders by their estimates."""
    (costs,) = _costs(problem, [rounded_rows(problem.m)])
    contenders = [COLUMNS[i] for i in costs.argsort(kind="stable") if costs[i] < np.inf]
    return list(dict.fromkeys([fastest(problem), *contenders]))
