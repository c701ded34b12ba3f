"""Makes a call of an FP8 op from one of the 16-bit op that shares its public function."""

from typing import NamedTuple

import torch

import fused_vendor as fv
from fused_vendor.core.op import FP8_OPS, OPS
from fused_vendor.core.quantized import FP8, SCHEMES, scale_shape
from tests.fuzz.operands import FP8_SPREAD, Operand

ALL_OPS = OPS | FP8_OPS


class Scaled(NamedTuple):
    """A Quantized that may hold Operands."""

    data: Operand
    scale: Operand
    dtype: torch.dtype


def plain_op_of(op):
    return OPS[op.name.removeprefix("fp8_")]


def in_fp8(op, arguments, rng, is_plain):
    """`is_plain` keeps to what CUTLASS takes: a quantised x, and float32 scales that are the same along K."""
    schemes = ("tensor", "row") if is_plain else SCHEMES

    def scaled(operand, scheme):
        dtype = torch.float32 if is_plain or rng.random() < 0.7 else operand.dtype
        scale = Operand(scale_shape(operand.shape, scheme), dtype, operand.spread / FP8_SPREAD, "scale")
        return Scaled(Operand(operand.shape, FP8, order=operand.order), scale, operand.dtype)

    scheme = rng.choice(schemes)
    changed = {name: scaled(arguments[name], scheme) for name in op.weight_names}
    if is_plain or rng.random() < 0.3:
        changed["x"] = scaled(arguments["x"], rng.choice(schemes))
    return arguments | changed


def with_quantized(arguments):
    """Once each Operand has become a tensor."""
    return {name: fv.Quantized(*each) if type(each) is Scaled else each for name, each in arguments.items()}
