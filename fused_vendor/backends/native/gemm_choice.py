"""Chooses the native GEMM's configuration: the contender with the least estimated time.

The first call on a layer estimates thousands of row counts at once, so a new row count is only a look-up.
"""

import bisect
from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fused_vendor.backends.native import gemm_cost
from fused_vendor.backends.native.gemm_configs import (
    COLUMNS,
    MOST_QUANTIZED_TOKENS,
    TILED,
    Config,
    form_of,
    is_fp8,
)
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
from fused_vendor.core.op import Variant
from fused_vendor.core.problems.gemm import GemmProblem

SHIPPED = Constants()
# In FP8 a cluster's blocks meet while x is still being quantised.
FOR_FP8 = Constants(cluster_start=0)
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

_tables: dict[Hashable, list[Config]] = {}
# The builds that a caller has, where that is not all.
Among = tuple[str, ...] | None


def _place(m: int) -> tuple[int, int]:
    """The first row of m's table, and m's place in it."""
    first = max(0, m - 1) // TABLE_ROWS * TABLE_ROWS
    return first, bisect.bisect_left(_ROW_STEPS, m - first)


def rounded_rows(m: int) -> int:
    first, index = _place(m)
    return first + _ROW_STEPS[index]


def _suits_doubles(depth: int, m: np.ndarray) -> np.ndarray:
    """A second warpgroup in each team speeds up only the epilogue, which counts when the depth is small."""
    return (depth <= 512) & (m > 256) & _HAS_USUAL_CLUSTER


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
    clusters = _HAS_USUAL_CLUSTER | is_bound_by_l2
    return fits & np.where(TEAMS * GROUPS_PER_TEAM > 2, _suits_doubles(layer.k, m), clusters)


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


def _contending_of_few(problem: GemmProblem, m: np.ndarray, among: Among) -> np.ndarray:
    """With only a few builds to choose from, the row count decides between the kernels."""
    suits = np.array([each.suits(problem) and each.tile in (among or _BUILDS) for each in COLUMNS])
    streams = (m <= TOKENS) & (np.maximum(2 * m, 17) > TOKENS) & suits[len(TILED) :]
    if problem.x_scale:  # the tiled kernel need not widen the weights, and has no x to quantise
        streams &= m <= MOST_QUANTIZED_TOKENS
    clusters = _HAS_USUAL_CLUSTER | ((m > 512) & (CLUSTER_M == 1) & (CLUSTER_SIZE == 2) & (not among))
    return np.hstack([~streams.any(axis=1, keepdims=True) & clusters, streams]) & suits


def estimates(
    layer: Layer, m: np.ndarray, is_sustained: np.ndarray | bool, constants: Constants = SHIPPED
) -> np.ndarray:
    tiled = gemm_cost.tiled_microseconds(layer, m, is_sustained, constants)
    return np.hstack([tiled, gemm_cost.streaming_microseconds(layer, m, constants)])


def _costs(problem: GemmProblem, rows: list[int], among: Among = None) -> np.ndarray:
    """The estimates, or infinity for what does not contend."""
    m = np.array(rows, dtype=float)[:, None]
    contends = _contending_of_few(problem, m, among) if among or problem.format else contending(problem, m)
    # The streaming kernel has no estimate at the power limit to compare with.
    is_all_tiled = ~contends[:, len(TILED) :].any(axis=1, keepdims=True)
    is_sustained = gemm_cost.reaches_power_limit(m, problem.n, problem.k) & is_all_tiled
    is_sustained &= not problem.format  # the costs of energy are fitted to 16 bits, and misrank others
    constants = FOR_FP8 if is_fp8(problem) else SHIPPED
    return np.where(contends, estimates(Layer.of(problem), m, is_sustained, constants), np.inf)


def _winners(problem: GemmProblem, first: int, among: Among) -> list[Config]:
    """One for each row step after `first`."""
    costs = _costs(problem, [first + rows for rows in _ROW_STEPS], among)
    if first == 0:
        at_round_rows = costs[[_ROW_STEPS.index(rows) for rows in ROUND_ROWS]].argmin(axis=1)
        is_built = np.isin(_BUILD_OF, _BUILD_OF[at_round_rows])
        costs[: _ROW_STEPS.index(ROUND_ROWS[-1]), ~is_built] = np.inf
    return [COLUMNS[i] for i in costs.argmin(axis=1).tolist()]


def fastest(problem: GemmProblem, among: Among = None) -> Config:
    first, index = _place(problem.m)
    # These settle which configurations suit.
    x = problem.x.dtype, problem.x.is_aligned_row_major(problem.k)
    schemes = problem.x_scheme, problem.weight_scheme
    key = (Layer.of(problem), form_of(problem), x, schemes, among, first)
    if (table := _tables.get(key)) is None:
        if len(_tables) >= MAX_TABLES:
            _tables.clear()
        table = _tables[key] = _winners(problem, first, among)
    return table[index]


def by_rows(problem: GemmProblem, among: Among = None) -> Variant:
    """The name of the fastest configuration at a call's sizes."""

    @lru_cache(1024)
    def name(m: int) -> str:
        return fastest(replace(problem, out_shape=(m, problem.n)), among).name

    return lambda sizes: name(rounded_rows(sizes[1]))


def ranked(problem: GemmProblem) -> list[Config]:
    """The choice, and then the other contenders by their estimates."""
    (costs,) = _costs(problem, [rounded_rows(problem.m)])
    contenders = [COLUMNS[i] for i in costs.argsort(kind="stable") if costs[i] < np.inf]
    return list(dict.fromkeys([fastest(problem), *contenders]))
