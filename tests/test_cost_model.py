"""The shipped cost model, and the files that it is fitted on."""

import statistics
from pathlib import Path

import pytest

from benchmarks.cost_model import collect, timings_file
from benchmarks.cost_model.shapes import HELD_OUT
from fused_vendor.backends.native import gemm_cost
from fused_vendor.tools.workloads import GemmWorkload
from tests.support import H100


def stored(name):
    return timings_file.read(Path(collect.__file__).with_name(name))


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
    large = [
        each for each in HELD_OUT.values() if gemm_cost.is_power_limited(each.problem(collect.DTYPE, H100))
    ]
    assert not weights(stored("timings.jsonl")) & weights(HELD_OUT.values())
    assert not weights(stored("sustained-timings.jsonl")) & weights(large)


def test_the_shipped_model_fits_the_stored_timings():
    regrets = []
    for workload, times in stored("timings.jsonl").items():
        problem = workload.problem(collect.DTYPE, H100)
        if not gemm_cost.is_power_limited(problem):
            chosen = next(config.name for config in gemm_cost.ranked(problem) if config.name in times)
            regrets.append(times[chosen] / min(times.values()))
    assert statistics.geometric_mean(regrets) < 1.015
