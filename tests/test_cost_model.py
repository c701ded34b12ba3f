"""The shipped cost model, and the files that it is fitted on."""

import math
import statistics
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.cost_model import collect, score, timings_file
from benchmarks.cost_model.shapes import HELD_OUT
from fused_vendor.backends.native import gemm_choice, gemm_cost
from fused_vendor.backends.native.gemm_configs import STREAMING, TILED, Tiled
from fused_vendor.tools.workloads import GemmWorkload
from tests.support import H100

LAYERS = [
    GemmWorkload(1, 4096, 4096, "gelu", residual=True),
    GemmWorkload(1, 14336, 4096, "silu", gated=True),
    GemmWorkload(1, 768, 3072, transposed_weight=True),
    GemmWorkload(1, 768, 3072),
    GemmWorkload(1, 50257, 768),
    GemmWorkload(1, 1024, 1000, fp32_residual=True),
    GemmWorkload(1, 8, 8),
]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda each: f"{each.shape} {each.epilogue}")


def with_rows(layer, m):
    problem = score.problem_of(replace(layer, m=2))
    return replace(problem, out_shape=(m, layer.n))


def blocks(config, problem):
    """One for each tile, as the kernels' launches count them."""
    columns = problem.n * len(problem.weights)
    if isinstance(config, Tiled):
        rows, cols = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
        return math.ceil(problem.m / rows) * math.ceil(columns / cols) * config.cluster_m * config.cluster_n
    return math.ceil(problem.m / config.tokens) * math.ceil(columns / config.weight_rows) * config.splits


def test_a_new_config_is_scaled_to_the_stored_clock():
    merged = collect.with_new_times({"a": 10, "b": 20, "c": 50}, {"new": 8, "a": 20, "b": 40})
    assert merged == pytest.approx({"new": 4, "a": 10, "b": 20, "c": 50})
    assert collect.with_new_times({}, {"new": 8}) == {"new": 8}


def test_timings_survive_a_round_trip(tmp_path):
    timings = {GemmWorkload(1, 2, 3, "gelu", gated=True): {"a": 1.25}, GemmWorkload(4, 5, 6): {"b": 7.0}}
    timings_file.write(tmp_path / "timings.jsonl", timings)
    assert timings_file.read(tmp_path / "timings.jsonl") == timings


def weights(workloads):
    return {(each.n, each.k) for each in workloads}


def test_no_validation_weight_is_fitted_on():
    large = [each for each in HELD_OUT.values() if gemm_cost.reaches_power_limit(each.m, each.n, each.k)]
    assert not weights(timings_file.read(score.BRIEF_FILE)) & weights(HELD_OUT.values())
    assert not weights(timings_file.read(score.SUSTAINED_FILE)) & weights(large)


def test_no_held_out_weight_is_fitted_on():
    fitted, held_out = (
        weights(each for timings in score.groups(held_out=part).values() for each in timings)
        for part in (False, True)
    )
    assert not fitted & held_out
    assert len(held_out) > len(fitted) / 4


@pytest.mark.parametrize("group", ["below the power limit", "large, timed briefly", "large, sustained"])
def test_the_choice_is_within_3_percent_of_the_best_on_held_out_shapes(group):
    ratios = score.over_best(score.groups(held_out=True)[group])
    assert statistics.geometric_mean(ratios.values()) < 1.03


@each_layer
@pytest.mark.parametrize("m", [1, 17, 129, 500, 513, 16384, 16385, 10**6])
def test_the_model_counts_the_blocks_that_are_launched(layer, m):
    problem = with_rows(layer, m)
    facts, rows = gemm_cost.Layer.of(problem), np.array(gemm_choice.rounded_rows(m))
    high, wide = gemm_cost.tiled_grid(facts, rows)
    assert list(high * wide * gemm_cost.CLUSTER_SIZE) == [blocks(each, problem) for each in TILED]
    if m <= 512:
        assert list(gemm_cost.streaming_blocks(facts, rows)) == [blocks(each, problem) for each in STREAMING]


@each_layer
@pytest.mark.parametrize("sm_count", [16, 78, 114, 132])
def test_the_choice_suits_the_problem_on_any_hopper(layer, sm_count):
    for m in (1, 17, 48, 65, 129, 250, 500, 513, 16384, 16385, 2**30):
        problem = replace(with_rows(layer, m), device=replace(H100, sm_count=sm_count))
        ranked = gemm_choice.ranked(problem)
        assert ranked[0] is gemm_choice.fastest(problem)
        assert all(each.suits(problem) for each in ranked)


def test_the_choice_follows_the_sm_count():
    problem = with_rows(LAYERS[0], 512)
    for sm_count in (64, 132):
        smaller = replace(problem, device=replace(H100, sm_count=sm_count))
        assert sm_count / 2 < blocks(gemm_choice.fastest(smaller), smaller) <= sm_count


@each_layer
def test_512_row_counts_need_no_more_builds_than_the_round_ones(layer):
    problem = with_rows(layer, 1)

    def builds(row_counts):
        problems = [replace(problem, out_shape=(m, layer.n)) for m in row_counts]
        return {gemm_choice.fastest(each).spec(problem) for each in problems}

    assert builds(range(1, 513)) == builds(gemm_choice.ROUND_ROWS)


def test_a_new_row_count_estimates_nothing(monkeypatch):
    gemm_choice.fastest(with_rows(LAYERS[0], 1))
    monkeypatch.delattr(gemm_choice, "estimates")
    for m in (2, 100, 777, gemm_choice.TABLE_ROWS):
        gemm_choice.fastest(with_rows(LAYERS[0], m))


def test_the_tables_are_bounded(monkeypatch):
    monkeypatch.setattr(gemm_choice, "MAX_TABLES", 2)
    monkeypatch.setattr(gemm_choice, "_tables", {})
    for layer in LAYERS:
        gemm_choice.fastest(with_rows(layer, 1))
        assert len(gemm_choice._tables) <= 2
