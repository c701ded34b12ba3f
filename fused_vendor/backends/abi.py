"""The structure that every C++ GEMM takes, and what their builds share. See cpp/common/gemm_params.h."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from fused_vendor import build
from fused_vendor.backends.backend import decline_extents
from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.layouts import Layout
from fused_vendor.core.problems.gemm import (
    OPERANDS,
    ORDER_OPERANDS,
    SCALE_OPERANDS,
    ZERO_OPERANDS,
    GemmProblem,
)
from fused_vendor.core.reasons import Decline

# A kernel for quantised weights adds their parts itself, since a larger structure would cost every launch.
CPP_OPERANDS = tuple(name for name in OPERANDS if name not in SCALE_OPERANDS + ZERO_OPERANDS + ORDER_OPERANDS)
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of C++'s ScaleType


def fields(kind: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


class Operand(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *fields(ctypes.c_int64, "row_stride", "col_stride", "batch_rows", "batch_stride"),
    )

    @classmethod
    def of(cls, layout: Layout) -> "Operand":
        return cls(None, layout.row_stride, layout.col_stride, layout.batch_rows, layout.batch_stride)


class GemmParams(ctypes.Structure):
    """A kernel that needs more derives from this, here and in C++."""

    _fields_: ClassVar[Any] = (
        *fields(ctypes.c_int32, "m", "n", "k", "activation", "fp32_out", "sm_count"),
        *fields(Operand, *CPP_OPERANDS),
    )

    def __init__(self, problem: GemmProblem, **more: Any) -> None:
        operands = {name: Operand.of(layout) for name, layout in problem.operands.items()}
        kinds = ACTIVATIONS.index(problem.activation), problem.out.dtype.itemsize == 4
        super().__init__(problem.m, problem.n, problem.k, *kinds, problem.device.sm_count, **operands, **more)


class ScaledGemmParams(GemmParams):
    """The same structure in a build with FV_SCALED."""

    _fields_: ClassVar[Any] = (*fields(Operand, *SCALE_OPERANDS), ("weight_scale_type", ctypes.c_int64))

    def __init__(self, problem: GemmProblem, **more: Any) -> None:
        assert problem.weight_scale
        super().__init__(problem, weight_scale_type=SCALE_DTYPES.index(problem.weight_scale.dtype), **more)


@functools.cache
def extended(base: Any, *more: tuple[str, Any]) -> Any:
    """A structure that derives from `base` in C++, with these fields."""
    return type(base.__name__, (base,), {"_fields_": more})


def params_class(problem: GemmProblem) -> type[GemmParams]:
    return ScaledGemmParams if problem.weight_scale else GemmParams


def defines(**values: object) -> tuple[tuple[str, str], ...]:
    """Macros for a BuildSpec: `tile_m=128` becomes FV_TILE_M."""

    def text(value: object) -> str:
        if isinstance(value, torch.dtype):
            return dtype_name(value)
        return str(int(value) if isinstance(value, bool) else value)

    return tuple((f"FV_{name.upper()}", text(value)) for name, value in values.items())


def gemm_defines(**values: object) -> tuple[tuple[str, str], ...]:
    """These also give C++ the operands' names, so that both sides lay out the same structure."""
    return defines(gemm_operands=", ".join(CPP_OPERANDS), **values)


def decline_for_tensor_cores(problem: GemmProblem) -> Decline | None:
    """The limits that the CUTLASS and native kernels share."""
    if problem.format or problem.weight_format.bits != 16:
        return Decline("unsupported_dtype", "it multiplies float16 and bfloat16 only")
    if problem.k == 0:
        return Decline("empty_reduction", "K must be at least 1")
    if not problem.has_aligned_inputs:
        return Decline("unaligned", "rows of x and of the weights must be contiguous and 16-byte aligned")
    return decline_extents(problem.m, problem.n, problem.k)


def gemm_launcher(
    spec: build.BuildSpec,
    params: GemmParams,
    problem: GemmProblem,
    *,
    inputs: Sequence[str] = (),  # the tensors' fields, if those are not the problem's operands
    any_rows: bool,
    workspace_bytes: int = 0,
    bind: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """With `any_rows`, each call takes its sizes from x, and not from the problem.

    `bind` stands in for `build.launcher`, for a kernel that adds to this one's parameters.
    """
    # For a result of [B, S, N], an operand's batches have S rows.
    batched = [
        name for name, each in problem.operands.items() if each.batch_rows and len(problem.out_shape) == 3
    ]
    return (bind or build.launcher)(
        spec,
        params,
        inputs=inputs or problem.inputs,
        outputs={"out": ((..., problem.n) if any_rows else problem.out_shape, problem.out.dtype)},
        rows="m" if any_rows else None,
        row_stride="x.row_stride" if any_rows else None,
        lengths=[f"{name}.batch_rows" for name in batched if any_rows],
        device_index=problem.device.index,
        workspace_bytes=workspace_bytes,
    )


def decline_scaled_sums(problem: GemmProblem, *weight_schemes: str) -> Decline | None:
    """The limits of NVIDIA's libraries on quantised operands, whose scales they apply to finished sums."""
    if not problem.device.is_hopper:
        return Decline("unsupported_operand", "it takes quantised operands only on a Hopper GPU")
    if not (problem.x_scale and problem.weight_scale):
        return Decline("unsupported_operand", "it does not quantise x: pass fv.quantize(x, 'row')")
    if problem.x_scheme != "row" or problem.weight_scheme not in weight_schemes:
        return Decline("unsupported_operand", f"its scales must be per {' or per '.join(weight_schemes)}")
    if problem.dtype.itemsize != 2 or {problem.x_scale.dtype, problem.weight_scale.dtype} != {torch.float32}:
        return Decline("unsupported_dtype", "its scales must be float32, and stand for 16-bit values")
    if problem.k % 16 or problem.weight_format.transposed or not problem.has_aligned_inputs:
        return Decline("unaligned", "rows must be contiguous, and a multiple of 16 bytes long")
    return None
