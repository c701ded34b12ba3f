"""Quantises the x of FP8 GEMMs once for all of them, together with the norm that makes it.

Only the compile back end calls this op, so its name and arguments may change.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.native.fp8_quantize import NativeQuantize
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import FamiliesByRows
from fused_vendor.core.formats.fp8 import FORMAT, FP8
from fused_vendor.core.layouts import Output, layout_of, vector_layout
from fused_vendor.core.op import MakeTensor, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.quantize import QuantizeProblem
from fused_vendor.core.schemes import scale_shape
from fused_vendor.core.traits import CopiesOperands, DeclaresResults
from fused_vendor.ops.common import PrivateOp, dense_copies
from fused_vendor.ops.norm import LAYER_NORM, RMS_NORM


class QuantizeRows(PrivateOp[QuantizeProblem], CopiesOperands, DeclaresResults, FamiliesByRows):
    """Its results are the FP8 data and its scale."""

    name = "_quantize_rows"
    tensor_names = ("x", "weight", "bias")
    option_schema = ("str scheme", "str? norm", "float eps")
    outputs = 2
    constant_outputs = (0, 1)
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

    def result_shape(self, x: Tensor, *_: Any) -> Sequence[int]:
        return x.shape

    def results(self, x: Tensor, weight: Any, bias: Any, scheme: str, *_: Any) -> Sequence[Output]:
        return [Output(x.shape, FP8), Output(scale_shape(x.shape, scheme), torch.float32)]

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
