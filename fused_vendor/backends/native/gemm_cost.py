"""Predicts each native configuration's time, so that the fastest is chosen with no tuning.

A call takes a fixed cost, plus its exposed epilogues, plus the longest of three times: the busiest SM's,
L2's and DRAM's. The coefficients in gemm_cost.json are fitted to timings by benchmarks/cost_model/fit.py,
and gemm_correction.py takes on the errors that remain.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fused_vendor.backends.native.gemm_configs import (
    BLOCK_K,
    CONFIGS,
    Config,
    Streaming,
    Tiled,
    needs_general_epilogue,
    straddles_lines,
)
from fused_vendor.backends.native.gemm_correction import feature_table, shipped_trees
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.gemm import GemmProblem

COEFFICIENTS_FILE = Path(__file__).with_suffix(".json")
# The order of the norm that stands for "the longest of": they overlap, though not perfectly.
OVERLAP = 3
DRAM_BYTES_PER_MICROSECOND = 3e6
L2_BYTES_PER_MICROSECOND = 7e6
SM_FLOPS_PER_MICROSECOND = 6e6
# Clusters of more than two blocks leave gaps when they are packed: 132 SMs hold 120 blocks.
LARGE_CLUSTER_WASTE = 1.1


@dataclass(frozen=True)
class Terms:
    """Amounts by the name of their coefficient, scaled so that most coefficients are near 1."""

    serial: dict[str, float]
    overlapping: tuple[dict[str, float], ...]

    def microseconds(self, coefficients: Mapping[str, float]) -> float:
        serial, *times = (
            sum(coefficients[name] * amount for name, amount in part.items())
            for part in (self.serial, *self.overlapping)
        )
        return serial + sum(time**OVERLAP for time in times) ** (1 / OVERLAP)


def contenders(problem: GemmProblem) -> list[Config]:
    """The configurations with any chance to win. The model is fitted on these, and asked about no others."""
    m, sms = problem.m, problem.device.sm_count
    waves = math.ceil(m / 128) * math.ceil(problem.n * len(problem.weights) / 128) / sms

    def contends(config: Config) -> bool:
        if isinstance(config, Streaming):
            tokens = max(16, power_of_two_at_least(m))
            is_narrow = min(128, tokens) // 4 <= config.tokens <= tokens and (m <= 128 or waves < 0.4)
            is_one_wave = config.splits == 1 and config.tokens <= tokens and config.blocks(problem) <= sms
            return (is_one_wave and m <= 256) or (
                is_narrow and (config.splits == 1 or config.blocks(problem) <= 5 * sms)
            )
        if config.cluster_size > 2:
            # They relieve L2, in one round that fills much of the GPU.
            return m > 128 and 0.4 * sms < config.blocks(problem) <= round(sms / LARGE_CLUSTER_WASTE)
        if m <= 128:
            return m > 16 and config.tile_m * config.cluster_m <= max(64, power_of_two_at_least(m))
        return min(128 * 128, 3072 * waves) <= config.tile_area <= 128 * 128 * max(1, 3 * waves)

    return [config for config in CONFIGS.values() if config.suits(problem) and contends(config)]


def _dram_microseconds(problem: GemmProblem) -> float:
    inputs = 2 * problem.k * (problem.m + problem.n * len(problem.weights))
    outputs = problem.m * problem.n * problem.out.dtype.itemsize * (2 if problem.residual else 1)
    return (inputs + outputs) / DRAM_BYTES_PER_MICROSECOND


def _tiled_terms(config: Tiled, problem: GemmProblem) -> Terms:
    name, schedule = config.name, config.schedule
    load = config.blocks(problem) / problem.device.sm_count
    rounds = math.ceil(load)
    depth = BLOCK_K * math.ceil(problem.k / BLOCK_K)
    tile = 2 * config.tile_area * depth / SM_FLOPS_PER_MICROSECOND
    # Rows beyond the matrix are not fetched.
    rows = problem.m / math.ceil(problem.m / config.tile_m)
    fetched = (
        2 * depth * (rows / config.cluster_n + config.tile_n / config.cluster_m) * config.blocks(problem)
    )
    outputs = config.tile_m * config.out_width(problem) / 128**2
    exposed = outputs * (rounds if schedule == "cooperative" else 1)
    dram = _dram_microseconds(problem)
    serial = {
        f"{name} start": 3,
        f"{name} epilogue": outputs * (rounds - 1) / 2,
        f"{schedule} activation": exposed * (problem.activation is not None) / 2,
        f"{schedule} residual": exposed * (problem.residual is not None) / 2,
        f"{schedule} general": outputs * rounds * needs_general_epilogue(problem),
        f"{schedule} fp32": outputs * rounds * problem.has_fp32_out,
    }
    # An idle SM leaves its power to the others, so a partial round costs less than a whole one.
    sm = {f"{name} rounds": tile * rounds / 2, f"{name} load": tile * load / 2}
    l2 = {
        f"{name} l2": fetched / L2_BYTES_PER_MICROSECOND,
        "tiled straddling": fetched / L2_BYTES_PER_MICROSECOND * straddles_lines(problem),
    }
    return Terms(serial, (sm, l2, {f"{name} dram": dram, "tiled rounds": dram * (rounds > 1) / 10}))


def _streaming_terms(config: Streaming, problem: GemmProblem) -> Terms:
    kind = "whole" if config.splits == 1 else "split"
    name = f"streaming_{config.tokens}x{config.weight_rows} {kind}"
    load = (
        config.blocks(problem) / problem.device.sm_count * (LARGE_CLUSTER_WASTE if config.splits > 2 else 1)
    )
    rounds = math.ceil(load / config.blocks_per_sm(problem))
    steps = math.ceil(problem.k / (BLOCK_K * config.splits))
    block = steps * (config.tokens + config.weight_rows) / 1000
    rows = problem.m / math.ceil(problem.m / config.tokens)
    fetched = 2 * BLOCK_K * steps * (rows + config.weight_rows) * config.blocks(problem)
    dram = _dram_microseconds(problem)
    serial = {
        f"{name} start": 2,
        f"{name} restart": rounds - 1,
        f"streaming k{config.splits} start": 0.5,
        # The next launch prefetches only where it finds room.
        f"streaming {kind} half full": float(load > 0.5),
        f"streaming {kind} full": float(load > 1),
        f"streaming {kind} tokens": min(problem.m, config.tokens) * rounds / 64,
    }
    sm = {
        f"{name} shared": block * min(2, math.ceil(load * 1.5)) * rounds / 4,
        f"{name} load": block * math.ceil(load) / 4,
        f"{name} rounds": block * rounds / 2,
    }
    l2 = {f"{name} l2": fetched / L2_BYTES_PER_MICROSECOND}
    tail = (rounds * config.blocks_per_sm(problem) / load - 1) * (rounds > 1)
    memory = {
        f"{name} dram": dram,
        f"streaming {kind} tail": dram * tail / 10,
        f"streaming k{config.splits} crowding": dram * min(load, 2) / 20,
    }
    return Terms(serial, (sm, l2, memory))


def terms(config: Config, problem: GemmProblem) -> Terms:
    return _tiled_terms(config, problem) if isinstance(config, Tiled) else _streaming_terms(config, problem)


@functools.cache
def _coefficients() -> dict[str, float]:
    return json.loads(COEFFICIENTS_FILE.read_text())


def is_power_limited(problem: GemmProblem) -> bool:
    return problem.m >= 512 and problem.m * problem.n * problem.k >= 4e9


def sustained_terms(config: Tiled, problem: GemmProblem, brief: float) -> dict[str, float]:
    """Their weighted sum is the logarithm of the time at the power limit, up to a constant.

    There a stall is partly repaid as a higher clock, while every byte that enters an SM costs time.
    """
    width = config.out_width(problem)
    covered = math.ceil(problem.m / config.tile_m) * config.tile_m * math.ceil(problem.n / width) * width
    return {
        "sustained brief": math.log(brief),
        "sustained loads": 30 * (1 / config.tile_m + 1 / config.tile_n),
        "sustained padding": 1 - problem.m * problem.n / covered,
    }


def ranked(problem: GemmProblem) -> list[Config]:
    """The contenders, fastest first."""
    configs = contenders(problem)
    # At a clock that does not depend on the configuration.
    costs = np.array([terms(config, problem).microseconds(_coefficients()) for config in configs])
    tiled = [config for config in configs if isinstance(config, Tiled)]
    if is_power_limited(problem) and tiled == configs:
        # The trees learn from brief timings, and mislead at the power limit.
        every = [sustained_terms(config, problem, brief) for config, brief in zip(tiled, costs, strict=True)]
        costs = np.array([sum(_coefficients()[name] * each[name] for name in each) for each in every])
    else:
        costs *= shipped_trees().factors(feature_table(configs, problem, costs))
    return [configs[i] for i in costs.argsort(kind="stable")]
