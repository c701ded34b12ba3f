"""Aligned copies of a large GEMM's operands.

TMA reads only rows that start on 16 bytes. The kernels that read any other are several times slower, so where
each element is used often enough, a padded copy is the faster way.
"""

import ctypes
from dataclasses import replace
from typing import Any

import torch

from fused_vendor import build
from fused_vendor.backends.abi import extended, fields
from fused_vendor.core.layouts import VECTOR_BYTES, Layout, dense_layout
from fused_vendor.core.op import Launch
from fused_vendor.core.problems.gemm import GemmProblem

COPY_SPEC = build.BuildSpec("native_realign", "native_fused/gemm/realign.cu", "sm_90a")
OPERANDS = ("x", "weight", "up_weight")
# What a copied element, and the copies' launch, cost in multiply-adds that move to the faster kernel. Both
# are for each byte of the rows' alignment, since that is how cuBLAS's own speed grows.
PRODUCTS_PER_ELEMENT = 8
PRODUCTS_PER_LAUNCH = 1e7


class Matrix(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "source", "target"),
        *fields(ctypes.c_int32, "lines", "length"),
        *fields(ctypes.c_int64, "line_stride", "element_stride"),
    )


def _padded(layout: Layout, cols: int) -> Layout:
    per_vector = VECTOR_BYTES // layout.dtype.itemsize
    return dense_layout(layout.dtype, -(-cols // per_vector) * per_vector)


def realigned(problem: GemmProblem) -> GemmProblem:
    """The problem after the copies, or the very same one if they are not needed or would not pay."""
    if problem.format or problem.has_aligned_inputs:  # the kernel copies 16-bit elements
        return problem
    copies: dict[str, Any] = {}
    if not problem.x.is_aligned_row_major(problem.k):
        copies["x"] = _padded(problem.x, problem.k)
    if not replace(problem, **copies).has_aligned_inputs:
        _, _, length = problem.weight_format.as_stored(problem.weight, problem.n, problem.k)
        weight, _, _ = problem.weight_format.as_stored(_padded(problem.weight, length), problem.n, problem.k)
        copies |= dict.fromkeys(OPERANDS[1 : 1 + len(problem.weights)], weight)
    elements = sum(problem.m if name == "x" else problem.n for name in copies) * problem.k
    products = problem.m * problem.n * problem.k * len(problem.weights)
    alignment = min(getattr(problem, name).matrix_alignment for name in copies)
    pays = products >= alignment * (PRODUCTS_PER_ELEMENT * elements + PRODUCTS_PER_LAUNCH)
    return replace(problem, **copies) if pays else problem


def _matrix(problem: GemmProblem, name: str) -> Matrix:
    """Its lines are those that the copy makes contiguous."""
    layout = getattr(problem, name)
    layout, lines, length = (
        (layout, problem.m, problem.k)
        if name == "x"
        else problem.weight_format.as_stored(layout, problem.n, problem.k)
    )
    return Matrix(None, None, lines, length, layout.row_stride, layout.col_stride)


def with_copies(launch: Launch, problem: GemmProblem, aligned: GemmProblem) -> Launch:
    names = [name for name in OPERANDS if getattr(aligned, name) is not getattr(problem, name)]
    matrices = {name: _matrix(problem, name) for name in names}
    shapes = {
        name: (... if name == "x" else each.lines, _padded(problem.x, each.length).row_stride)
        for name, each in matrices.items()
    }
    copy = build.launcher(
        COPY_SPEC,
        extended(ctypes.Structure, *fields(Matrix, *OPERANDS))(**matrices),
        inputs=[f"{name}.source" for name in names],
        outputs={f"{name}.target": (shape, problem.dtype) for name, shape in shapes.items()},
        rows="x.lines" if "x" in names else None,
        device_index=problem.device.index,
    )
    start, multiply = OPERANDS.index(names[0]), launch.run
    end = start + len(names)

    def run(*tensors: torch.Tensor | None) -> Any:
        copies = copy(*tensors[start:end])
        return multiply(*tensors[:start], *(copies if end - start > 1 else (copies,)), *tensors[end:])

    return Launch(run, launch.kernel, 2, f"aligned copies are made of {', '.join(names)}")
