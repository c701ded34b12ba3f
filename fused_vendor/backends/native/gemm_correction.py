"""Corrects the cost formula by boosted trees, which benchmarks/cost_model/fit.py grows on its errors.

They learn what no smooth term does, such as which numbers of blocks leave room for the next launch.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fused_vendor.backends.native.gemm_configs import (
    BLOCK_K,
    Config,
    Streaming,
    needs_general_epilogue,
    straddles_lines,
)
from fused_vendor.core.problems.gemm import GemmProblem

TREES_FILE = Path(__file__).with_suffix(".jsonl")
DEPTH = 5


def _features(config: Config, problem: GemmProblem) -> list[float]:
    if isinstance(config, Streaming):
        rows, cols, splits, kind = config.tokens, config.weight_rows, config.splits, (0, 0, 0)
    else:
        rows, cols, splits = config.tile_m, config.tile_n, 1
        kind = (1 + (config.schedule == "pingpong"), config.cluster_m, config.cluster_n)
    m, n, k = problem.m, problem.n, problem.k
    load, steps = config.blocks(problem) / problem.device.sm_count, math.ceil(k / BLOCK_K / splits)
    covered = rows * max(1, kind[1])
    work = (load, load % 1, steps, steps * rows * cols, m / (math.ceil(m / covered) * covered))
    shape = (m, n, k, n * k * len(problem.weights), n & -n, k & -k, straddles_lines(problem))
    form = (problem.gated, problem.transposed_weight, bool(problem.residual), bool(problem.activation))
    result = (problem.has_fp32_out, needs_general_epilogue(problem))
    return [rows, cols, splits, *kind, *work, *shape, *form, *result]


def feature_table(configs: Sequence[Config], problem: GemmProblem, estimates: np.ndarray) -> np.ndarray:
    """A row for each configuration. `estimates` are the formula's times."""
    rows = [_features(config, problem) for config in configs]
    return np.column_stack([np.array(rows), estimates / estimates.min()]).astype(np.float32)


@dataclass(frozen=True)
class Trees:
    """A row for each tree. All are complete: the children of node i are 2i + 1 and 2i + 2."""

    features: np.ndarray
    thresholds: np.ndarray
    leaves: np.ndarray

    @classmethod
    def of(cls, rows: Iterable[Sequence[Sequence[float]]]) -> Trees:
        """From each tree's features, thresholds and leaves."""
        return cls(*map(np.array, zip(*rows, strict=True)))

    def factors(self, table: np.ndarray) -> np.ndarray:
        """What to multiply each row's estimate by."""
        tree, row = np.arange(len(self.leaves))[:, None], np.arange(len(table))
        node = np.zeros((len(self.leaves), len(table)), dtype=int)
        for _ in range(DEPTH):
            node = 2 * node + 1 + (table[row, self.features[tree, node]] > self.thresholds[tree, node])
        return np.exp(self.leaves[tree, node - self.features.shape[1]].sum(0))


@functools.cache
def shipped_trees() -> Trees:
    return Trees.of(map(json.loads, TREES_FILE.read_text().splitlines()))
