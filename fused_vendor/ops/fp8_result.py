"""Ops that write their result in FP8, as data and a scale, once for all the GEMMs that read it.

Only the compile back end calls these ops, so their names and arguments may change.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.native.fp8_quantize import NativeQuantize
from fused_vendor.backends.native.fp8_result import NativeFp8Result
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import FamiliesByRows
from fused_vendor.core.formats.fp8 import FORMAT, FP8
from fused_vendor.core.layouts import Output, layout_of, vector_layout
from fused_vendor.core.op import MakeTensor, Options, P, Rewrite, Sample, Tensors
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.problems.quantize import QuantizeProblem
from fused_vendor.core.quantized import quantize
from fused_vendor.core.schemes import scale_shape
from fused_vendor.core.traits import CopiesOperands, DeclaresResults
from fused_vendor.ops.common import PrivateOp, dense_copies
from fused_vendor.ops.gated_linear import GATED_LINEAR
from fused_vendor.ops.linear import LINEAR
from fused_vendor.ops.norm import LAYER_NORM, RMS_NORM
from fused_vendor.ops.weighted import WeightedOp


class WritesFp8(PrivateOp[P], CopiesOperands, DeclaresResults, FamiliesByRows):
    outputs = 2
    constant_outputs = (0, 1)

    def outputs_of(self, shape: Sequence[int], scheme: str) -> Sequence[Output]:
        return [Output(shape, FP8), Output(scale_shape(shape, scheme), torch.float32)]


class QuantizeRows(WritesFp8[QuantizeProblem]):
    """Quantises x, or a norm of it."""

    name = "_quantize_rows"
    tensor_names = ("x", "weight", "bias")
    option_schema = ("str scheme", "str? norm", "float eps")
    implementations = (NativeQuantize(),)

    def check(self, x: Any, weight: Any, bias: Any, scheme: Any, norm: Any, eps: Any) -> None:
        LAYER_NORM.check(x, weight, bias, eps, None)
        checks.check_choice("scheme", scheme, ("row", "group"))
        checks.check_choice("norm", norm, (None, "layer_norm", "rms_norm"))

    def reference(self, x: Tensor, weight: Any, bias: Any, scheme: str, norm: str | None, eps: float) -> Any:
        if norm == "layer_norm":
            x = LAYER_NORM.reference(x, weight, bias, eps, None)
        elif norm == "rms_norm":
            x = RMS_NORM.reference(x, weight, eps)
        return FORMAT.quantize(x, scheme)

    def results(self, x: Tensor, weight: Any, bias: Any, scheme: str, *_: Any) -> Sequence[Output]:
        return self.outputs_of(x.shape, scheme)

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        return dense_copies(tensors, {0: (tensors[0].shape, 1)})

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> QuantizeProblem:
        x, *vectors = tensors
        weight, bias = map(vector_layout, vectors)
        scheme, norm, eps = options
        return QuantizeProblem(device, tuple(x.shape), layout_of(x), scheme, norm, eps, weight, bias)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        for scheme, width in (("row", 72), ("row", 4104), ("group", 1160)):
            x, vectors = make(3, 5, width) + 0.5, make(2, width)
            yield Sample(f"{scheme}_{width}", (x, None, None, scheme, None, 0.0))
            yield Sample(f"{scheme}_{width}_rms", (x, vectors[0], None, scheme, "rms_norm", 1e-6))
            yield Sample(f"{scheme}_{width}_layer", (x, *vectors.float(), scheme, "layer_norm", 1e-5))


QUANTIZE_ROWS = QuantizeRows()


class Fp8Result(WritesFp8[GemmProblem]):
    """`linear` or `gated_linear` on FP8 weights, with the same arguments. It quantises by group."""

    implementations = (NativeFp8Result(),)

    def __init__(self, product: WeightedOp[GemmProblem]) -> None:
        self.product, self.name = product, f"_{product.name}_into_fp8"
        self.tensor_names, self.option_schema = product.tensor_names, product.option_schema
        self.row_tensors = (0, product.parts_at)
        self.check, self.result_shape = product.check, product.result_shape
        super().__init__()

    def reference(self, *arguments: Any) -> Any:
        return FORMAT.quantize(self.product.reference(*arguments), "group")

    def results(self, *arguments: Any) -> Sequence[Output]:
        return self.outputs_of(self.result_shape(*arguments), "group")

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
