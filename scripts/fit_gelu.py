"""Fits the polynomial behind the 16-bit erf GELU, and prints its coefficients and errors.

gelu(x) = max(x, 0) - |x| * Phi(-|x|), and log2(Phi(-a)) is smooth enough for a short polynomial Q. That
leaves one special-function instruction, exp2. cpp/common/activations.cuh and triton_kernels/activations.py
hold the result.
"""

from __future__ import annotations

import numpy as np
from numpy.polynomial import polynomial
from scipy.optimize import linprog
from scipy.special import log_ndtr

DEGREE = 5
LIMIT = 6.0  # beyond it |x| * Phi(-|x|) is under 1e-8
# Errors count relative to the result, but as absolute below this size.
FLOOR = 1e-3


def tail(a: np.ndarray) -> np.ndarray:
    return a * np.exp(log_ndtr(-a))


def fit() -> np.ndarray:
    """Weighted minimax coefficients of Q, lowest power first."""
    a = np.linspace(0, LIMIT, 2001)
    weight = np.where(a < 1, 1, np.minimum(1, tail(a) / FLOOR))
    basis = polynomial.polyvander(a, DEGREE) * weight[:, None]
    target = log_ndtr(-a) / np.log(2) * weight
    slack = -np.ones((len(a), 1))
    solution = linprog(
        c=[0] * (DEGREE + 1) + [1],
        A_ub=np.block([[basis, slack], [-basis, slack]]),
        b_ub=np.concatenate([target, -target]),
        bounds=(None, None),
    )
    return solution.x[:-1].astype(np.float32)


def main() -> None:
    coefficients = fit()
    a = np.linspace(0, LIMIT, 200001)
    error = np.abs(a * np.exp2(polynomial.polyval(a, coefficients.astype(np.float64))) - tail(a))
    large = tail(a) > FLOOR
    print("coefficients, lowest power first:", ", ".join(f"{value:.9g}" for value in coefficients))
    print(f"worst absolute error: {error.max():.1e}")
    print(f"worst relative error where |gelu| > {FLOOR}: {(error[large] / tail(a)[large]).max():.1e}")


if __name__ == "__main__":
    main()
