"""Fits the cost model's constants to the stored timings that are not held out, and prints them."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize

from fused_vendor.backends.native import gemm_choice
from fused_vendor.backends.native.gemm_choice import COLUMNS
from fused_vendor.backends.native.gemm_cost import Constants, Layer
from fused_vendor.cli import console

from ..suites import GEMM_WORKLOADS
from . import score
from .timings_file import Timings

# How much of a shape's mean error is forgiven. The clock differs from shape to shape, and only order matters.
FORGIVEN = 0.8
# The weight of choosing well, beside that of estimating well.
CHOICE_WEIGHT = 1.5
# Sustained timings are few, and steadier than brief ones.
SUSTAINED_WEIGHT = 2
# The benchmark's weights are those of common models, and the other shapes are random.
BENCHMARK_WEIGHT = 2
# Keeps a constant that the timings hardly settle near its present value.
PULL = 0.05


@dataclass(frozen=True)
class Races:
    """A row for each shape, and a column for each configuration."""

    layers: Layer  # each field is a column vector
    m: np.ndarray
    contends: np.ndarray
    is_timed: np.ndarray
    times: np.ndarray
    importance: np.ndarray
    is_sustained: bool

    @classmethod
    def of(cls, timings: Timings, *, is_sustained: bool) -> Races:
        problems = [score.problem_of(each) for each in timings]
        fields: Any = np.array([Layer.of(each) for each in problems], dtype=float).T[:, :, None]
        m = np.array([[gemm_choice.rounded_rows(each.m)] for each in problems], dtype=float)
        common = {(each.n, each.k) for each in GEMM_WORKLOADS.values()}
        return cls(
            Layer(*fields),
            m,
            np.vstack([gemm_choice.contending(each, m[[i]]) for i, each in enumerate(problems)]),
            np.array([[config.name in times for config in COLUMNS] for times in timings.values()]),
            np.array(
                [[score.time_of(config.name, times) for config in COLUMNS] for times in timings.values()]
            ),
            np.array([BENCHMARK_WEIGHT if (each.n, each.k) in common else 1 for each in timings]),
            is_sustained,
        )

    def residuals(self, constants: Constants) -> np.ndarray:
        """The errors of the estimates, and then what the choices lose."""
        estimated = np.log(gemm_choice.estimates(self.layers, self.m, self.is_sustained, constants))
        behind = np.log(self.times / self.times.min(axis=1, keepdims=True))

        # A configuration that is far behind need only be predicted to lose.
        counts = self.contends & self.is_timed
        weights, errors = np.exp(-4 * behind) * counts, estimated - np.log(self.times)
        errors -= FORGIVEN * np.average(errors, axis=1, weights=weights, keepdims=True)

        # A choice has no slope, so near ties are taken as a lottery.
        near = 0.01 if self.is_sustained else 0.02
        costs = np.where(self.contends, estimated, np.inf)
        chances = np.exp((costs.min(axis=1, keepdims=True) - costs) / near)
        lost = np.sqrt(np.average(behind, axis=1, weights=chances) + 1e-3)
        return np.concatenate([(np.sqrt(weights) * errors)[counts], CHOICE_WEIGHT * self.importance * lost])


def fit(brief: Races, sustained: Races, start: Constants) -> Constants:
    def scaled(logarithms: np.ndarray) -> Constants:
        return Constants(*np.exp(logarithms) * start)

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        constants = scaled(logarithms)
        parts = brief.residuals(constants), SUSTAINED_WEIGHT * sustained.residuals(constants)
        return np.concatenate([*parts, PULL * logarithms])

    return scaled(optimize.least_squares(residuals, np.zeros(len(start)), ftol=1e-4).x)


@console.command()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    brief = Races.of(score.stored(score.BRIEF_FILE, held_out=False), is_sustained=False)
    sustained = Races.of(score.stored(score.SUSTAINED_FILE, held_out=False), is_sustained=True)
    for name, value in fit(brief, sustained, gemm_choice.SHIPPED)._asdict().items():
        print(f"{name}: float = {value:.3g}")


if __name__ == "__main__":
    raise SystemExit(main())
