"""Fits the native GEMM's cost model to the timings beside this file, and writes it into the package."""

from __future__ import annotations

import argparse
import functools
import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from scipy import optimize, sparse

from benchmarks.cost_model import boosting, timings_file
from benchmarks.cost_model.collect import DTYPE
from fused_vendor.backends.native import gemm_cost
from fused_vendor.backends.native.gemm_configs import CONFIGS, Config, Tiled
from fused_vendor.backends.native.gemm_correction import TREES_FILE, Trees, feature_table
from fused_vendor.cli import console
from fused_vendor.core.device import KNOWN_GPUS
from fused_vendor.core.files import write_atomically
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.tools.workloads import GemmWorkload

TIMINGS_FILE = Path(__file__).with_name("timings.jsonl")
SUSTAINED_TIMINGS_FILE = Path(__file__).with_name("sustained-timings.jsonl")
FOLDS = 5
# How much of a shape's mean error is forgiven. The clock differs from shape to shape, and only order matters.
FORGIVEN = 0.8
PULL_TOWARDS_ONE = 1e-3


@dataclass(frozen=True)
class Race:
    """The contenders on one shape, and their measured times."""

    problem: GemmProblem
    configs: list[Config]
    times: np.ndarray

    @functools.cached_property
    def terms(self) -> list[gemm_cost.Terms]:
        return [gemm_cost.terms(config, self.problem) for config in self.configs]

    def estimates(self, coefficients: dict[str, float]) -> np.ndarray:
        return np.array([terms.microseconds(coefficients) for terms in self.terms])


def read_races(path: Path) -> list[Race]:
    races = []
    for workload, microseconds in timings_file.read(path).items():
        problem = workload.problem(DTYPE, KNOWN_GPUS["sm_90"])
        times = {CONFIGS[name]: time for name, time in microseconds.items() if name in CONFIGS}
        races.append(Race(problem, [*times], np.array([*times.values()])))
    return races


def coefficient_names() -> list[str]:
    problem = GemmWorkload(512, 512, 512).problem(DTYPE, KNOWN_GPUS["sm_90"])
    every = [gemm_cost.terms(config, problem) for config in CONFIGS.values()]
    return sorted({name for terms in every for part in (terms.serial, *terms.overlapping) for name in part})


def fit_formula(races: list[Race]) -> dict[str, float]:
    names = coefficient_names()
    rows = [(terms.serial, *terms.overlapping) for race in races for terms in race.terms]
    serial, *overlapping = (
        sparse.csr_array([[amounts.get(name, 0.0) for name in names] for amounts in part])
        for part in zip(*rows, strict=True)
    )
    measured = np.concatenate([race.times for race in races])
    shape_of = np.repeat(np.arange(len(races)), [len(race.times) for race in races])
    # A configuration that is far behind need only be predicted to lose.
    weight = (np.array([race.times.min() for race in races])[shape_of] / measured) ** 2
    order = gemm_cost.OVERLAP

    def centred(values: np.ndarray) -> np.ndarray:
        means = np.bincount(shape_of, weight * values) / np.bincount(shape_of, weight)
        return values - FORGIVEN * means[shape_of]

    def loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        times = [part @ x for part in overlapping]
        overlapped = sum(time**order for time in times) ** (1 / order)
        predicted = overlapped + serial @ x
        errors = centred(np.log(predicted / measured))
        slope = 2 * weight * centred(errors) / predicted
        gradient = serial.T @ slope + sum(
            part.T @ (slope * (time / overlapped) ** (order - 1))
            for part, time in zip(overlapping, times, strict=True)
        )
        pull = PULL_TOWARDS_ONE * (x - 1)
        return weight @ errors**2 + pull @ (x - 1), gradient + 2 * pull

    bounds = [(0.001, None)] * len(names)
    found = optimize.minimize(loss_and_gradient, np.ones(len(names)), jac=True, bounds=bounds)
    return {name: round(float(value), 3) for name, value in zip(names, found.x, strict=True)}


def fit(races: list[Race]) -> tuple[dict[str, float], Trees]:
    coefficients, examples = fit_formula(races), []
    for race in races:
        estimates = race.estimates(coefficients)
        examples.append((feature_table(race.configs, race.problem, estimates), estimates, race.times))
    return coefficients, boosting.grow(examples)


def fit_sustained(races: list[Race], coefficients: dict[str, float]) -> dict[str, float]:
    """Least squares on the differences between the configurations of each shape."""
    amounts, targets = [], []
    for race in races:
        briefs = race.estimates(coefficients)
        rows = [
            gemm_cost.sustained_terms(cast(Tiled, config), race.problem, brief)
            for config, brief in zip(race.configs, briefs, strict=True)
        ]
        table, logarithms = np.array([[*row.values()] for row in rows]), np.log(race.times)
        amounts.append(table - table.mean(0))
        targets.append(logarithms - logarithms.mean())
    weights, _ = optimize.nnls(np.vstack(amounts), np.concatenate(targets))
    return {name: round(float(weight), 3) for name, weight in zip(rows[0], weights, strict=True)}


def regret(race: Race, coefficients: dict[str, float], trees: Trees) -> float:
    """The time of the predicted winner over that of the real one."""
    estimates = race.estimates(coefficients)
    winner = (estimates * trees.factors(feature_table(race.configs, race.problem, estimates))).argmin()
    return race.times[winner] / race.times.min()


@console.command()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    races = read_races(TIMINGS_FILE)
    coefficients, trees = fit(races)
    coefficients |= fit_sustained(read_races(SUSTAINED_TIMINGS_FILE), coefficients)
    write_atomically(gemm_cost.COEFFICIENTS_FILE, json.dumps(coefficients, indent=0) + "\n")
    write_atomically(TREES_FILE, boosting.as_text(trees))
    unseen = []
    for fold in range(FOLDS):
        model = fit([race for i, race in enumerate(races) if i % FOLDS != fold])
        unseen += [regret(race, *model) for race in races[fold::FOLDS]]
    mean = statistics.geometric_mean(unseen)
    print(
        f"Cross-validated time over the best, on {len(races)} shapes: {mean:.4f}, at worst {max(unseen):.2f}"
    )


if __name__ == "__main__":
    raise SystemExit(main())
