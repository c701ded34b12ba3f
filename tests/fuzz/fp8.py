"""Makes a call on quantised weights from one of the 16-bit op that shares its public function."""

from typing import NamedTuple

import torch

import fused_vendor as fv
from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.core.op import operators
from fused_vendor.core.schemes import SCHEMES, scale_shape
from tests.fuzz.operands import FP8_SPREAD, Operand

ALL_OPS = operators()


class Scaled(NamedTuple):
    """A Quantized that may hold Operands."""

    data: Operand
    scale: Operand
    dtype: torch.dtype
    format: str = "fp8"
    zeros: Operand | None = None
    order: Operand | None = None


def plain_op_of(op):
    return ALL_OPS[op.name.removeprefix(f"{op.format.name}_")] if op.format else op


def in_fp8(op, arguments, rng, backend):
    # The libraries take only a quantised x, and float32 scales that are the same along K.
    is_plain = backend in ("cutlass", "cublaslt")
    schemes = {"cutlass": ("tensor", "row"), "cublaslt": ("row",)}.get(backend, SCHEMES)
    has_fp8_x = is_plain or rng.random() < 0.3

    def scaled(operand, scheme):
        dtype = torch.float32 if is_plain or rng.random() < 0.7 else operand.dtype
        scale = Operand(scale_shape(operand.shape, scheme), dtype, operand.spread / FP8_SPREAD, "scale")
        return Scaled(Operand(operand.shape, FP8, order=operand.order), scale, operand.dtype)

    scheme = rng.choice(schemes)
    changed = {name: scaled(arguments[name], scheme) for name in op.weight_names}
    if has_fp8_x:
        changed["x"] = scaled(arguments["x"], rng.choice(schemes))
    return arguments | changed


def in_four_bits(op, arguments, rng):
    format, groups = op.format, rng.choice(op.format.group_sizes)
    scheme, has_zeros = rng.choice([*format.schemes, "group"]), format.zero_dtypes and rng.random() < 0.5

    def packed(operand):
        *leading, k = operand.shape
        data, shape = (
            Operand((*leading, k // 8), torch.int32, domain="codes"),
            scale_shape(operand.shape, scheme, groups),
        )
        if format.name == "mxfp4":
            scale = Operand(shape, torch.uint8, operand.spread / 3, "exponent")
        else:
            dtype = rng.choice([operand.dtype, operand.dtype, *format.scale_dtypes])
            scale = Operand(shape, dtype, operand.spread / 5, "scale")
        zeros = Operand(shape, torch.uint8, domain="codes") if has_zeros else None
        has_order = format.takes_order and rng.random() < 0.3
        order = Operand((*leading[:-1], k), torch.int32, domain="order") if has_order else None
        return Scaled(data, scale, operand.dtype, format.name, zeros, order)

    return arguments | {name: packed(arguments[name]) for name in op.weight_names}


def in_format(op, arguments, rng, backend):
    if not op.format:
        return arguments
    return in_four_bits(op, arguments, rng) if op.format.bits == 4 else in_fp8(op, arguments, rng, backend)


def with_quantized(arguments):
    """Once each Operand has become a tensor."""
    return {
        name: fv.Quantized(**each._asdict()) if type(each) is Scaled else each
        for name, each in arguments.items()
    }
