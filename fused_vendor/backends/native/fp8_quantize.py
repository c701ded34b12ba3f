"""The launch that quantises a 16-bit x, or a norm of it, ahead of an FP8 GEMM."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fused_vendor import build
from fused_vendor.backends.abi import defines, fields
from fused_vendor.backends.backend import decline_extents
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.core.layouts import Layout, dense_layout
from fused_vendor.core.op import Implementation, Launch
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.problems.quantize import QuantizeProblem
from fused_vendor.core.reasons import Decline
from fused_vendor.core.schemes import SPAN, spans

KERNEL = "quantize_x"
ENTRY = ("cpp/native_fused/gemm/quantize.cu", KERNEL)
WIDEST_NORM = 32768  # what a block holds in registers


class QuantizeParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "x", "data", "scale", "weight", "bias"),
        *fields(ctypes.c_int32, "m", "k"),
        *fields(ctypes.c_int64, "row_stride", "col_stride", "data_stride"),
        ("eps", ctypes.c_float),
    )


@dataclass(frozen=True)
class Quantizer:
    problem: QuantizeProblem
    width: int  # of the quantised rows

    @classmethod
    def of(cls, gemm: GemmProblem) -> "Quantizer":
        """It pads rows to whole cache lines."""
        assert gemm.x_scheme
        problem = QuantizeProblem(gemm.device, (*gemm.out_shape[:-1], gemm.k), gemm.x, gemm.x_scheme)
        return cls(problem, spans(gemm.k) * SPAN)

    @property
    def spec(self) -> build.BuildSpec:
        problem = self.problem
        affine = (problem.weight or problem.bias or problem.x).dtype
        norm = [problem.norm, dtype_name(affine)] if problem.norm else []
        macros = defines(
            dtype=problem.dtype,
            by_group=problem.scheme == "group",
            normalises=problem.norm is not None,
            centred=problem.norm == "layer_norm",
            affine_dtype=affine,
        )
        name = "_".join(["native_quantize", dtype_name(problem.dtype), problem.scheme, *norm])
        return build.BuildSpec(name, "native_fused/gemm/quantize.cu", "sm_90a", macros)

    def launcher(self, *inputs: str) -> Any:
        """Takes x with any number of rows, and returns its data and its scale."""
        problem, x = self.problem, self.problem.x
        strides = {"row_stride": x.row_stride, "col_stride": x.col_stride, "data_stride": self.width}
        return build.launcher(
            self.spec,
            QuantizeParams(k=problem.k, eps=problem.eps, **strides),
            inputs=inputs,
            outputs={"data": ((..., self.width), FP8), "scale": ((..., problem.groups), torch.float32)},
            rows="m",
            row_stride="row_stride",
            device_index=problem.device.index,
        )


def with_fp8_x(problem: GemmProblem) -> GemmProblem:
    """The problem that is left once x is quantised."""
    if problem.x_scale:
        return problem
    quantizer = Quantizer.of(problem)
    groups = quantizer.problem.groups
    x_scale = Layout(torch.float32, 16, groups, int(groups > 1))
    return replace(problem, x=dense_layout(FP8, quantizer.width), x_scale=x_scale, value_dtype=problem.dtype)


def after_quantizing(launch: Launch, problem: GemmProblem, inputs: Sequence[str]) -> Launch:
    """`inputs` names the tensors of `launch` as far as x's scale."""
    x_scale_at = inputs.index("x_scale")
    quantize, multiply = Quantizer.of(problem).launcher("x"), launch.run

    def run(*tensors: Any) -> Any:
        data, scale = quantize(tensors[0])
        return multiply(data, *tensors[1:x_scale_at], scale, *tensors[x_scale_at + 1 :])

    return Launch(run, f"{KERNEL}+{launch.kernel}", 2)


class NativeQuantize(Implementation[QuantizeProblem]):
    backend = "native"
    entries = (ENTRY,)

    def decline(self, problem: QuantizeProblem) -> Decline | None:
        operands = [each for each in (problem.x, problem.weight, problem.bias) if each]
        if problem.dtype.itemsize != 2 or len({each.dtype for each in operands[1:]}) > 1:
            return Decline("unsupported_dtype", "x must have 16 bits, and the weight and bias one dtype")
        if problem.k % 8 or not all(each.has_aligned_rows() for each in operands):
            return Decline("unaligned", "rows must be contiguous, and start and end on 16 bytes")
        if problem.norm and problem.k > WIDEST_NORM:
            return Decline("too_wide", f"a norm's rows must be at most {WIDEST_NORM} wide")
        return decline_extents(problem.m, problem.k)

    def configs(self, problem: QuantizeProblem) -> Sequence[str]:
        return ["rows"]

    def builds(self, problem: QuantizeProblem, config: str) -> Sequence[build.BuildSpec]:
        return [Quantizer(problem, problem.k).spec]

    def prepare(self, problem: QuantizeProblem, config: str) -> Launch:
        return Launch(Quantizer(problem, problem.k).launcher("x", "weight", "bias"), KERNEL).at_any_size()
