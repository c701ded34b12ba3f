"""Makes a call of an FP8 op from one of the 16-bit op that shares its public function."""

from typing import NamedTuple

import torch

import fused_vendor as fv
from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.core.op import OPS, operators
from fused_vendor.core.schemes import SCHEMES, scale_shape
from tests.fuzz.operands import FP8_SPREAD, Operand

ALL_OPS = {name: op for name, op in operators().items() if not op.format or op.format.name == "fp8"}


class Scaled(NamedTuple):
    """A Quantized that may hold Operands."""

    data: Operand
    scale: Operand
    dtype: torch.dtype


def plain_op_of(op):
    return OPS[op.function.__name__]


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


def with_quantized(arguments):
    """Once each Operand has become a tensor."""
    return {name: fv.Quantized(*each) if type(each) is Scaled else each for name, each in arguments.items()}
