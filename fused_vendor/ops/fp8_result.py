"""`linear` and `gated_linear` on FP8 weights, with a result that is quantised by group for the next GEMM.

Only the compile back end calls these ops, so their names and arguments may change.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.native.fp8_result import NativeFp8Result
from fused_vendor.core.families import FamiliesByRows
from fused_vendor.core.formats.fp8 import FORMAT, FP8
from fused_vendor.core.layouts import Output
from fused_vendor.core.op import MakeTensor, Sample
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.quantized import quantize
from fused_vendor.core.schemes import scale_shape
from fused_vendor.core.traits import CopiesOperands, DeclaresResults
from fused_vendor.ops.common import PrivateOp
from fused_vendor.ops.gated_linear import GATED_LINEAR
from fused_vendor.ops.linear import LINEAR
from fused_vendor.ops.weighted import WeightedOp


class Fp8Result(PrivateOp[GemmProblem], CopiesOperands, DeclaresResults, FamiliesByRows):
    """It has the arguments of `product`. Its results are the FP8 data and its scale."""

    outputs = 2
    constant_outputs = (0, 1)
    implementations = (NativeFp8Result(),)

    def __init__(self, product: WeightedOp[GemmProblem]) -> None:
        self.product, self.name = product, f"_{product.name}_into_fp8"
        self.tensor_names, self.option_schema = product.tensor_names, product.option_schema
        self.row_tensors = (0, product.parts_at)
        super().__init__()

    def check(self, *arguments: Any) -> None:
        self.product.check(*arguments)

    def reference(self, *arguments: Any) -> Any:
        return FORMAT.quantize(self.product.reference(*arguments), "group")

    def result_shape(self, *arguments: Any) -> Sequence[int]:
        return self.product.result_shape(*arguments)

    def results(self, *arguments: Any) -> Sequence[Output]:
        shape = self.result_shape(*arguments)
        return [Output(shape, FP8), Output(scale_shape(shape, "group"), torch.float32)]

    def rewrites(self, *call: Any) -> Any:
        return self.product.rewrites(*call)

    def describe(self, *call: Any) -> GemmProblem:
        return self.product.describe(*call)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        count = len(self.product.weight_names)
        weights = [quantize(make(384, 272, scale=0.06), "block") for _ in range(count)]
        others: list[Tensor | None] = [*make(count, 384), *[None] * (4 - 2 * count)]
        for name, x in (("narrow", make(3, 100, 272)), ("quantised", quantize(make(4500, 272), "group"))):
            tensors, options = self.product.flattened(x, (*weights,), (*others,), "silu")
            yield Sample(name, (*tensors, *options))


INTO_FP8 = {each.name: Fp8Result(each) for each in (LINEAR.of(FORMAT), GATED_LINEAR.of(FORMAT))}
