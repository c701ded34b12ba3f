"""`batch_norm`: one launch with running statistics, and three with the batch's.

Those first take the moments of each span of rows, then merge them into the batch's, and then normalise.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fused_vendor.backends.triton import tensors
from fused_vendor.backends.triton.calls import KernelCall, entries_in, extent
from fused_vendor.backends.triton.launch import Run, activation_constants
from fused_vendor.backends.triton.rows import Tile
from fused_vendor.backends.triton.tensors import TritonTensors, strides
from fused_vendor.core.layouts import Output
from fused_vendor.core.problems.tensors import TensorProblem

RUNNING, AFFINE = ("running_mean", "running_var"), ("weight", "bias")
MERGE_TILE = Tile(512, 4, 4)  # its rows are the most spans there can be
SPANS_PER_SM = 6


def _stride(problem: TensorProblem, name: str) -> Any:
    return (strides(problem, name) or (1,))[0]


class TritonBatchNorm(TritonTensors):
    entries = entries_in("batch_norm", "batch_norm", "span_moments", "batch_moments")

    def counts(self, problem: TensorProblem) -> Sequence[int]:
        return tensors.matrix_shape(problem.first.shape)

    def tile(self, problem: TensorProblem) -> Tile:
        return tensors.position_tile(problem.first, 2048)

    def kernel_calls(self, problem: TensorProblem, config: str) -> Sequence[KernelCall]:
        tile, x, (out, *statistics) = Tile.named(config), problem.first, problem.results
        x_strides, out_strides = (tensors.position_strides(each, x.shape) for each in (x, out.strided))
        running = tuple(_stride(problem, name) for name in RUNNING)
        later_strides = _stride(problem, "weight"), _stride(problem, "bias"), out_strides
        normalise = partial(
            self.matrix_launch(problem, "batch_norm", tile, x.shape),
            eps=float(problem.options["eps"]),
            **activation_constants(problem.options["activation"], problem.dtype, problem.device),
        )
        if not problem.options["training"]:
            return [normalise("input", *RUNNING, *AFFINE, strides=(x_strides, *running, *later_strides))]

        m, n = tensors.matrix_shape(x.shape)
        blocks = math.ceil(n / tile.cols)
        wanted = min(MERGE_TILE.rows, max(2, SPANS_PER_SM * problem.device.sm_count // blocks))
        span = math.ceil(m / wanted / tile.rows) * tile.rows
        spans, sizes = math.ceil(m / span), {"m": extent(m), "n": extent(n), "span": extent(span)}
        per_span, per_channel = Output((spans, n), torch.float32), Output((n,), torch.float32)
        parts, moments = [per_span, per_span, per_channel], [per_channel] * 2  # the last part is the pivots
        measure = self.launch(problem, "span_moments", spans * blocks, tile)
        merge = self.launch(problem, "batch_moments", math.ceil(n / MERGE_TILE.cols), MERGE_TILE)
        update = {"strides": running, "momentum": float(problem.options["momentum"])}
        last = {"strides": (x_strides, 1, 1, *later_strides), "new_mean": None, "new_var": None}
        return [
            measure("input", outputs=parts, strides=x_strides, **sizes),
            merge(*parts, *RUNNING, outputs=[*moments, *statistics], **update, **sizes),
            normalise("input", *moments, *AFFINE, outputs=[out], **last),
        ]

    def join(self, problem: TensorProblem, config: str, runs: Sequence[Run]) -> Run:
        if len(runs) == 1:
            return runs[0]
        span_moments, batch_moments, normalise = runs

        def run(x: Any, running_mean: Any, running_var: Any, weight: Any, bias: Any) -> Any:
            mean, var, *statistics = batch_moments(*span_moments(x), running_mean, running_var)
            return normalise(x, mean, var, weight, bias), *statistics

        return run
