"""`linear` through cuBLASLt, with a second launch for what its epilogues cannot do.

It adds a residual before the activation, its only GELU is the tanh one, and its ReLU turns NaN into 0.
"""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from fused_vendor import build
from fused_vendor.backends.abi import GemmParams, Operand, fields, gemm_defines, gemm_launcher
from fused_vendor.backends.gemm import GemmImplementation
from fused_vendor.core.checks import DTYPES
from fused_vendor.core.layouts import VECTOR_BYTES, Layout, dense_layout, is_scattered
from fused_vendor.core.op import Launch, Rewrite, Variant
from fused_vendor.core.problems import MAX_EXTENT
from fused_vendor.core.problems.gemm import GemmProblem, rows_bucket
from fused_vendor.core.reasons import BackendError, Decline

HEURISTICS = 8
# The algorithm and an fp32 product share the workspace, and either may take most of it.
WORKSPACE_BYTES = 36 * 2**20
MAX_SHARE_BYTES = 32 * 2**20
# The heuristic's choice of that rank for that many rows. It names one algorithm, whatever the real M.
_CONFIG = re.compile(r"heuristic([0-7])_m([1-9][0-9]*)")


class CublasLtParams(GemmParams):
    _fields_ = (
        *fields(Operand, "product", "x_scale", "weight_scale"),
        *fields(ctypes.c_int32, "dtype", "tf32", "fp8", "fuse_bias", "fuse_gelu", "fuse_residual"),
        *fields(ctypes.c_int32, "finish", "finish_aligned", "product_in_workspace", "fp32_product"),
        ("alignments", ctypes.c_int32 * 4),
        ("algorithm_bytes", ctypes.c_int64),
        ("algorithm", ctypes.c_uint64 * 8),
    )


def _is_blas_matrix(layout: Layout, rows: int, cols: int) -> bool:
    """Whether cuBLASLt can address it: row-major or column-major, and with no offset that overflows."""
    return (layout.is_row_major(cols) or layout.transposed().is_row_major(rows)) and not is_scattered(
        (rows, cols), (layout.row_stride, layout.col_stride), layout.dtype
    )


def with_most_rows(problem: GemmProblem) -> GemmProblem:
    """With the most rows of its tuning bucket, so that one algorithm and workspace serve the whole bucket."""
    if not problem.x.is_row_major(problem.k):
        return problem
    return replace(problem, out_shape=(min(MAX_EXTENT, rows_bucket(problem.m)), problem.n))


def _with_copies(problem: GemmProblem) -> tuple[GemmProblem, dict[int, Rewrite]]:
    """The problem after dense copies of the inputs that cuBLASLt cannot read, and those copies by position.

    A bias that was left to the second launch would be added after a rounding, so it is copied too.
    """
    copies = {
        name: dense_layout(problem.x.dtype, problem.k)
        for name, rows in (("x", problem.m), ("weight", problem.n))
        if not _is_blas_matrix(getattr(problem, name), rows, problem.k)
    }
    if problem.bias and not problem.bias.has_aligned_rows():
        copies["bias"] = Layout(problem.dtype, VECTOR_BYTES, 0, 1)
    dense = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    changes: dict[str, Any] = copies
    return replace(problem, **changes), {("x", "weight", "bias").index(name): dense for name in copies}


@dataclass(frozen=True)
class Split:
    """Which parts of the epilogue cuBLASLt takes, and which are left to the second launch."""

    bias: bool
    gelu: bool
    residual: bool
    left: tuple[str, ...]
    product_in_workspace: bool
    product_dtype: torch.dtype

    @classmethod
    def of(cls, problem: GemmProblem, *, fuse: bool = True) -> Split:
        out = problem.out
        # Given an unaligned result, cuBLASLt takes older kernels, which round before they add the bias.
        is_direct = _is_blas_matrix(out, problem.m, problem.n) and out.is_row_major(problem.n)
        is_direct &= out.matrix_alignment >= dense_layout(out.dtype, problem.n).matrix_alignment
        bias = bool(fuse and not problem.has_fp32_out and problem.bias)
        bias_done = fuse and (bias or problem.bias is None)
        # Its GELU is too rough for fp32.
        gelu = bias_done and problem.activation == "gelu_tanh" and problem.dtype != torch.float32
        only_a_sum = bias_done and is_direct and problem.activation is None and problem.scale is None
        residual = bool(
            only_a_sum
            and problem.residual
            and problem.residual.is_row_major(problem.n)
            and problem.residual.matrix_alignment >= out.matrix_alignment
            and _is_blas_matrix(problem.residual, problem.m, problem.n)
        )
        left = {
            "bias": problem.bias and not bias,
            str(problem.activation): problem.activation and not gelu,
            "output_scale": problem.scale,
            "residual": problem.residual and not residual,
            "the strided store": not is_direct,
        }
        in_workspace = bool(not is_direct or (problem.in_place and left["residual"]))
        return cls(bias, gelu, residual, tuple(filter(left.get, left)), in_workspace, out.dtype)

    @classmethod
    def options(cls, problem: GemmProblem) -> list[Split]:
        """The best first. For some layouts cuBLASLt has a plain product but no epilogue."""
        fused, plain = cls.of(problem), cls.of(problem, fuse=False)
        exact = []
        if plain.left and problem.out.dtype != torch.float32 and problem.m * problem.n * 4 <= MAX_SHARE_BYTES:
            exact = [replace(plain, product_in_workspace=True, product_dtype=torch.float32)]
        if problem.format and fused.left and problem.out.dtype != torch.float32:
            return exact  # an op on quantised weights rounds only its result
        matrices = (problem.x, problem.weight, dense_layout(problem.dtype, problem.n))
        rounds_once = all(each.matrix_alignment == VECTOR_BYTES for each in matrices)
        return list(dict.fromkeys([*[fused] * rounds_once, *exact, fused, plain]))

    @property
    def epilogue(self) -> str:
        return "_".join(["GELU"] * self.gelu + ["BIAS"] * self.bias) or "DEFAULT"


def _room_beside_fp32(problem: GemmProblem) -> int:
    return min(MAX_SHARE_BYTES, (WORKSPACE_BYTES - problem.m * problem.n * 4) // 256 * 256)


def _params(problem: GemmProblem, split: Split) -> CublasLtParams:
    product = dense_layout(split.product_dtype, problem.n) if split.product_in_workspace else problem.out
    addend = problem.residual if split.residual and problem.residual else product
    finished = [product, problem.out, None if split.bias else problem.bias, problem.scale, problem.residual]
    aligned = problem.n * problem.dtype.itemsize % 16 == 0 and all(
        layout.has_aligned_rows() for layout in finished if layout
    )
    keeps_type = split.product_dtype == problem.out.dtype
    return CublasLtParams(
        problem,
        product=Operand.of(product),
        dtype=DTYPES.index(problem.dtype),
        tf32=problem.tf32,
        fp8=problem.weight_format.name == "fp8",
        fuse_bias=split.bias,
        fuse_gelu=split.gelu,
        fuse_residual=split.residual,
        finish=bool(split.left),
        finish_aligned=aligned,
        product_in_workspace=split.product_in_workspace,
        fp32_product=split.product_dtype == torch.float32,
        alignments=tuple(each.matrix_alignment for each in (problem.weight, problem.x, addend, product)),
        algorithm_bytes=MAX_SHARE_BYTES if keeps_type else _room_beside_fp32(problem),
    )


class CublasLtGemm(GemmImplementation):
    backend = "cublaslt"
    operands: ClassVar[tuple[str, ...]] = ("x", "weight", "out", "bias", "scale", "residual")
    entries = (
        ("cpp/cublaslt_fused/gemm.cu", "cublasLtMatmul"),
        ("cpp/cublaslt_fused/finish.cuh", "finish_epilogue"),
    )

    def decline_known(self, problem: GemmProblem) -> Decline | None:
        if 1 in (problem.n, problem.k):
            return Decline("unsupported_shape", "with an N or K of 1, cuBLASLt is less accurate than torch")
        for layout, rows in ((problem.x, problem.m), (problem.weight, problem.n)):
            if not (layout.is_row_major(problem.k) or layout.transposed().is_row_major(rows)):
                return Decline("unsupported_strides", "x and the weight must be row-major or column-major")
        return None

    def configs(self, problem: GemmProblem) -> Sequence[str]:
        return [f"heuristic{rank}_m{with_most_rows(problem).m}" for rank in range(HEURISTICS)]

    def accepts(self, problem: GemmProblem, config: str) -> bool:
        match = _CONFIG.fullmatch(config)
        return match is not None and int(match[2]) <= MAX_EXTENT

    def builds(self, problem: GemmProblem, config: str) -> Sequence[build.BuildSpec]:
        arch = "sm_{}{}".format(*problem.device.capability)
        source = "cublaslt_fused/gemm.cu"
        return [build.BuildSpec(f"cublaslt_{arch}", source, arch, gemm_defines(), needs=("cublaslt",))]

    def variant_of(self, problem: GemmProblem, config: str | None) -> Variant | None:
        return None if config is None else lambda sizes: (sizes[0], sizes[3])

    def prepare(self, problem: GemmProblem, config: str) -> Launch:
        (spec,) = self.builds(problem, config)
        match = _CONFIG.fullmatch(config)
        assert match is not None
        planned, copies = _with_copies(with_most_rows(problem))
        for split in Split.options(planned):
            params = _params(planned, split)
            if _plan(spec, params, problem.device.index, rows=int(match[2]), rank=int(match[1])):
                break
        else:
            raise BackendError("no_algorithm", f"cuBLASLt has no algorithm {config} for this problem")
        product_bytes = planned.m * planned.n * split.product_dtype.itemsize * split.product_in_workspace
        workspace = params.algorithm_bytes + product_bytes
        launch = Launch(
            gemm_launcher(spec, params, problem, any_rows=True, workspace_bytes=workspace),
            f"cublasLtMatmul({split.epilogue})" + "+finish_epilogue" * bool(split.left),
            launches=1 + bool(split.left),
            note=f"a second launch applies {', '.join(split.left)}" if split.left else None,
        )
        return launch.after(copies, "an operand's layout needs a copy") if copies else launch.at_any_size()


def _plan(spec: build.BuildSpec, params: CublasLtParams, device_index: int, *, rows: int, rank: int) -> bool:
    function = build.load_library(spec).fv_plan
    function.restype = ctypes.c_char_p
    found = ctypes.c_int()
    with torch.cuda.device(device_index):
        error = function(ctypes.byref(params), rows, rank, ctypes.byref(found))
    if error:
        raise RuntimeError(error.decode())
    return bool(found.value)
