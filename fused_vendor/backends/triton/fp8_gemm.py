"""`linear` and `gated_linear` on FP8 weights as Triton kernels, for any shape and strides.

A "wide" configuration leaves a 16-bit x as it is, and widens the weights as it reads them. The others first
quantise such an x in a launch of its own, and then multiply in FP8 if the GPU can.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fused_vendor.backends.triton.calls import Integer, KernelCall, caller, extent
from fused_vendor.backends.triton.gemm import Config, TritonGemm, largest_that_fills, matrix_strides
from fused_vendor.backends.triton.launch import Run
from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.core.layouts import VECTOR_BYTES, Output, dense_layout
from fused_vendor.core.op import Resize, Sizes, Tensors
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.gemm import SCALE_OPERANDS, GemmProblem
from fused_vendor.core.schemes import SPAN, spans

# Up to this many rows, reading the weights takes the time, so quantising x would only add a launch.
WIDE_ROWS = 64
# What one program of the quantiser holds at a time.
PIECE_ELEMENTS = 4096


class Fp8Config(Config):
    """`block_k` counts FP8 elements."""

    @property
    def is_wide(self) -> bool:
        return self.loads == "wide"

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.block_m * (1 + self.is_wide) + self.block_n) * self.block_k

    def suits(self, problem: GemmProblem) -> bool:
        if self.is_wide:
            return problem.x.dtype.itemsize == 2 and self.fits(problem.device)
        if self.loads == "tma" and problem.weight_format.transposed:
            return False
        return super().suits(with_fp8_x(problem))


CONFIGS = {
    config.name: config
    for config in (
        Fp8Config("tma", 128, 128, SPAN, 8, 4),
        Fp8Config("pointer", 128, 128, SPAN, 8, 3),
        Fp8Config("pointer", 64, 128, SPAN, 4, 3),
        Fp8Config("pointer", 64, 64, SPAN, 4, 3),
        Fp8Config("pointer", 16, 32, SPAN, 4, 6),
        Fp8Config("wide", 128, 64, SPAN, 8, 3),
        Fp8Config("wide", 64, 64, SPAN, 4, 3),
        Fp8Config("wide", 32, 32, SPAN, 4, 4),
        Fp8Config("wide", 16, 32, SPAN, 4, 6),
    )
}


def with_fp8_x(problem: GemmProblem) -> GemmProblem:
    """The problem that is left once x is quantised. The quantiser pads rows, so that they are aligned."""
    if problem.x_scale:
        return problem
    return replace(
        problem,
        x=dense_layout(FP8, math.ceil(problem.k / VECTOR_BYTES) * VECTOR_BYTES),
        x_scale=dense_layout(torch.float32, spans(problem.k) if problem.x_scheme == "group" else 1),
        value_dtype=problem.dtype,
    )


def quantizer(problem: GemmProblem) -> Callable[[int], KernelCall]:
    """The call that quantises the problem's x, for any number of rows."""
    quantized, by_group = with_fp8_x(problem), problem.x_scheme == "group"
    results = [*filter(None, (quantized.x, quantized.x_scale))]
    cols = SPAN if by_group else min(power_of_two_at_least(problem.k), PIECE_ELEMENTS)
    rows, across = min(PIECE_ELEMENTS // cols, 32), spans(problem.k) if by_group else 1
    scalars = {
        "strides": tuple(map(matrix_strides, (problem.x, *results))),
        "k": extent(problem.k),
        "BY_GROUP": by_group,
        "IN_PIECES": not by_group and problem.k > cols,
        "HAS_FP8": problem.device.has_fp8,
        "ROWS": rows,
        "COLS": cols,
    }

    def of_rows(m: int) -> KernelCall:
        call = caller("fp8", "quantize_rows", math.ceil(m / rows) * across, problem.device, num_warps=4)
        outputs = [Output((m, each.row_stride), each.dtype) for each in results]
        return call(problem.x, outputs=outputs, varying=("m",), m=Integer(m, bits=32), **scalars)

    return of_rows


class TritonFp8Gemm(TritonGemm):
    format = "fp8"
    operands = (*TritonGemm.operands, *SCALE_OPERANDS)
    table = CONFIGS
    takes_empty_k = False

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.entries = (("triton_kernels/fp8_gemm.py", kernel), ("triton_kernels/fp8.py", "quantize_rows"))

    def default_config(self, problem: GemmProblem) -> str:
        configs = [CONFIGS[name] for name in self.configs(problem)]
        stays_wide = problem.x.dtype.itemsize == 2 and (problem.m <= WIDE_ROWS or not problem.device.has_fp8)
        configs = [each for each in configs if each.is_wide == stays_wide]
        return largest_that_fills(configs, problem.m, problem.n * len(problem.weights), problem.device).name

    def kernel_calls(self, problem: GemmProblem, config: str) -> Sequence[KernelCall]:
        chosen = CONFIGS[config]
        quantizing = [] if chosen.is_wide or problem.x_scale else [quantizer(problem)(problem.m)]
        problem = with_fp8_x(problem) if quantizing else problem
        constants = {
            "HAS_FP8": problem.device.has_fp8,
            "SCHEME": problem.weight_format.scheme,
            "X_BY_GROUP": problem.x_scale is not None and problem.x_scheme == "group",
        }
        return [*quantizing, self.product_call("fp8_gemm", problem, chosen, SPAN, constants)]

    def join(self, problem: GemmProblem, config: str, runs: Sequence[Run]) -> Run:
        if len(runs) == 1:
            return runs[0]
        quantize, multiply = runs

        def run(x: Any, weight: Any, a: Any, b: Any, c: Any, _: None, *rest: Any) -> Any:
            data, scale = quantize(x)
            return multiply(data, weight, a, b, c, scale, *rest)

        return run

    def resizer(self, problem: GemmProblem, config: str, runs: Sequence[partial[Any]]) -> Resize:
        product = super().resizer(problem, config, runs[-1:])
        if len(runs) == 1:
            return product
        of_rows = quantizer(problem)

        def resized(sizes: Sizes, tensors: Tensors) -> Run:
            quantize = partial(runs[0].func, *of_rows(sizes[1]).sizes())
            return self.join(problem, config, [quantize, product(sizes, tensors)])

        return resized
