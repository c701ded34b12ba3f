"""`batch_norm`: one launch with running statistics, and three with the batch's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.triton.calls import Integer, KernelCall
from fused_vendor.backends.triton.gemm import matrix_strides
from fused_vendor.backends.triton.launch import Run, activation_constants, decline_erf
from fused_vendor.backends.triton.rows import Tile
from fused_vendor.backends.triton.tensors import (
    TritonTensors,
    by_position,
    pointers,
    position_tile,
    strides,
    tile_count,
)
from fused_vendor.core.layouts import Output
from fused_vendor.core.problems.tensors import TensorProblem
from fused_vendor.core.reasons import Decline

MERGE_TILE = Tile(512, 4, 4)  # its rows are the most spans there can be
SPANS_PER_SM = 6


def _matrix_shape(problem: TensorProblem) -> tuple[int, int]:
    shape = problem.first.shape
    return shape[0] * math.prod(shape[2:]), shape[1]


def _stride(problem: TensorProblem, name: str) -> Any:
    return (strides(problem, name) or (1,))[0]


class TritonBatchNorm(TritonTensors):
    entries = tuple(
        ("triton_kernels/batch_norm.py", name) for name in ("batch_norm", "span_moments", "batch_moments")
    )

    def decline(self, problem: TensorProblem) -> Decline | None:
        return decline_erf(problem.options["activation"], problem.dtype) or decline_extents(
            *_matrix_shape(problem)
        )

    def tile(self, problem: TensorProblem) -> Tile:
        return position_tile(by_position(problem.first, problem.first.shape), problem.first.shape[1], 2048)

    def kernel_calls(self, problem: TensorProblem, config: str) -> Sequence[KernelCall]:
        tile, (m, n), x = Tile.named(config), _matrix_shape(problem), problem.first
        out, *statistics = problem.results
        x_strides, out_strides = (matrix_strides(by_position(each, x.shape)) for each in (x, out.strided))
        sizes: dict[str, Any] = {"m": Integer.aligned(m, bits=32), "n": Integer.aligned(n, bits=32)}
        running = [_stride(problem, name) for name in ("running_mean", "running_var")]

        def normalise(moments: Sequence[Any], steps: Sequence[Any], **absent: Any) -> KernelCall:
            return self.call(
                "batch_norm",
                tile_count(tile, m, n),
                [*pointers(problem, "input"), *moments, *pointers(problem, "weight", "bias")],
                [out] if absent else problem.results,
                tile,
                strides=(
                    x_strides,
                    *steps,
                    _stride(problem, "weight"),
                    _stride(problem, "bias"),
                    out_strides,
                ),
                eps=float(problem.options["eps"]),
                **activation_constants(problem.options["activation"], problem.dtype, problem.device),
                **sizes,
                **absent,
            )

        if not problem.options["training"]:
            return [normalise(pointers(problem, "running_mean", "running_var"), running)]
        blocks = math.ceil(n / tile.cols)
        wanted = min(MERGE_TILE.rows, max(2, SPANS_PER_SM * problem.device.sm_count // blocks))
        span = math.ceil(m / wanted / tile.rows) * tile.rows
        sizes["span"] = Integer.aligned(span, bits=32)
        parts = [Output((math.ceil(m / span), n), torch.float32)] * 2
        parts.append(Output((n,), torch.float32))  # the pivots
        moments = [Output((n,), torch.float32)] * 2
        return [
            self.call(
                "span_moments",
                parts[0].shape[0] * blocks,
                pointers(problem, "input"),
                parts,
                tile,
                strides=x_strides,
                **sizes,
            ),
            self.call(
                "batch_moments",
                math.ceil(n / MERGE_TILE.cols),
                [*parts, *pointers(problem, "running_mean", "running_var")],
                [*moments, *statistics],
                MERGE_TILE,
                strides=tuple(running),
                momentum=float(problem.options["momentum"]),
                **sizes,
            ),
            normalise(moments, (1, 1), new_mean=None, new_var=None),
        ]

    def join(self, problem: TensorProblem, config: str, runs: Sequence[Run]) -> Run:
        if len(runs) == 1:
            return runs[0]
        span_moments, batch_moments, normalise = runs

        def run(x: Any, running_mean: Any, running_var: Any, weight: Any, bias: Any) -> Any:
            mean, var, *statistics = batch_moments(*span_moments(x), running_mean, running_var)
            return normalise(x, mean, var, weight, bias), *statistics

        return run
