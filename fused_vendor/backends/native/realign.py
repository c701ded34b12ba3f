"""Aligned copies of a large GEMM's operands.

TMA reads only rows that start on 16 bytes. The kernels that read any other are several times slower, so where
each element is used often enough, a padded copy is the faster way.
"""

from __future__ import annotations

import ctypes
from dataclasses import replace
from typing import Any

import torch

from fused_vendor import build
from fused_vendor.backends.abi import fields
from fused_vendor.core.layouts import VECTOR_BYTES, Layout, dense_layout
from fused_vendor.core.op import Launch
from fused_vendor.core.problems.gemm import GemmProblem

COPY_SPEC = build.BuildSpec("native_realign", "native_fused/realign.cu", "sm_90a")
OPERANDS = ("x", "weight", "up_weight")
# What a copied element, and the copies' launch, cost in multiply-adds that move to the faster kernel. Both
# are for each byte of the rows' alignment, since that is how cuBLAS's own speed grows.
PRODUCTS_PER_ELEMENT = 8
PRODUCTS_PER_LAUNCH = 1e7


class Matrix(ctypes.Structure):
    _fields_ = fields(ctypes.c_int64, "lines", "length", "line_stride", "element_stride")


class RealignParams(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int64), ("matrices", Matrix * len(OPERANDS)))


def _padded(layout: Layout, cols: int) -> Layout:
    per_vector = VECTOR_BYTES // layout.dtype.itemsize
    return dense_layout(layout.dtype, -(-cols // per_vector) * per_vector)


def realigned(problem: GemmProblem) -> GemmProblem:
    """The problem after the copies, or the very same one if they are not needed or would not pay."""
    if problem.has_aligned_inputs:
        return problem
    copies: dict[str, Any] = {}
    if not problem.x.is_aligned_row_major(problem.k):
        copies["x"] = _padded(problem.x, problem.k)
    if not replace(problem, **copies).has_aligned_inputs:
        weight = (
            _padded(problem.weight, problem.n).transposed()
            if problem.transposed_weight
            else _padded(problem.weight, problem.k)
        )
        copies |= dict.fromkeys(OPERANDS[1 : 1 + len(problem.weights)], weight)
    elements = sum(problem.m if name == "x" else problem.n for name in copies) * problem.k
    products = problem.m * problem.n * problem.k * len(problem.weights)
    alignment = min(getattr(problem, name).matrix_alignment for name in copies)
    pays = products >= alignment * (PRODUCTS_PER_ELEMENT * elements + PRODUCTS_PER_LAUNCH)
    return replace(problem, **copies) if pays else problem


def _matrix(problem: GemmProblem, name: str) -> Matrix:
    """Its lines are those that the copy makes contiguous."""
    layout = getattr(problem, name)
    if name != "x" and problem.transposed_weight:
        return Matrix(problem.k, problem.n, layout.col_stride, layout.row_stride)
    return Matrix(problem.m if name == "x" else problem.n, problem.k, layout.row_stride, layout.col_stride)


def with_copies(launch: Launch, problem: GemmProblem, aligned: GemmProblem) -> Launch:
    names = [name for name in OPERANDS if getattr(aligned, name) is not getattr(problem, name)]
    matrices = [_matrix(problem, name) for name in names]
    copy = build.launcher(
        COPY_SPEC,
        RealignParams(len(names), tuple(matrices)),
        inputs=len(names),
        outputs=[
            ((each.lines, _padded(problem.x, each.length).row_stride), problem.dtype) for each in matrices
        ],
        device_index=problem.device.index,
    )
    start, multiply = OPERANDS.index(names[0]), launch.run
    end = start + len(names)

    def run(*tensors: torch.Tensor | None) -> Any:
        copies = copy(*tensors[start:end])
        return multiply(*tensors[:start], *(copies if end - start > 1 else (copies,)), *tensors[end:])

    return Launch(run, launch.kernel, 2, f"aligned copies are made of {', '.join(names)}")
