"""The structures that C++ kernels take. They mirror cpp/common/layout.h and cpp/common/gemm_params.h."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from fused_vendor import build
from fused_vendor.backends.backend import decline_extents
from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.core.layouts import Layout
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.reasons import Decline

GEMM_OPERANDS = ("x", "weight", "up_weight", "bias", "up_bias", "scale", "residual", "out")
GEMM_INPUTS = 5


def fields(kind: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


class CLayout(ctypes.Structure):
    _fields_ = fields(ctypes.c_int64, "row_stride", "col_stride", "batch_rows", "batch_stride")

    @classmethod
    def of(cls, layout: Layout | None) -> CLayout:
        if layout is None:
            return cls()
        return cls(layout.row_stride, layout.col_stride, layout.batch_rows, layout.batch_stride)


class GemmParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_int32, "m", "n", "k", "activation", "gated", "fp32_out"),
        *fields(CLayout, *GEMM_OPERANDS),
    )

    @classmethod
    def of(cls, problem: GemmProblem) -> GemmParams:
        activation = ACTIVATIONS.index(problem.activation)
        fp32_out = problem.out.dtype.itemsize == 4
        layouts = [CLayout.of(getattr(problem, name)) for name in GEMM_OPERANDS]
        return cls(problem.m, problem.n, problem.k, activation, problem.gated, fp32_out, *layouts)


def defines(**values: object) -> tuple[tuple[str, str], ...]:
    """Macros for a BuildSpec: `tile_m=128` becomes FV_TILE_M."""
    return tuple(
        (f"FV_{name.upper()}", str(int(v) if isinstance(v, bool) else v)) for name, v in values.items()
    )


def decline_for_tensor_cores(problem: GemmProblem) -> Decline | None:
    """The limits that the CUTLASS and native kernels share."""
    if problem.dtype.itemsize != 2:
        return Decline("unsupported_dtype", "it multiplies float16 and bfloat16 only")
    if problem.k == 0:
        return Decline("empty_reduction", "K must be at least 1")
    if not problem.has_aligned_inputs:
        return Decline("unaligned", "rows of x and of the weights must be contiguous and 16-byte aligned")
    return decline_extents(problem.m, problem.n, problem.k)


def gemm_launcher(
    spec: build.BuildSpec, params: ctypes.Structure, problem: GemmProblem, workspace_bytes: int = 0
) -> Callable[..., Any]:
    return build.launcher(
        spec,
        params,
        inputs=GEMM_INPUTS,
        outputs=[(problem.out_shape, problem.out.dtype)],
        device_index=problem.device.index,
        workspace_bytes=workspace_bytes,
    )
