"""`linear` with the LayerNorm or RMSNorm that follows it, so that the residual stream is not read again.

Only the compile back end calls this op, so its name and arguments may change.
"""

from collections.abc import Iterator
from typing import Any

from fused_vendor.backends.native.normed_gemm import NativeNormedGemm
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import vector_layout
from fused_vendor.core.op import MakeTensor, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.gemm import NormedGemmProblem
from fused_vendor.core.traits import CopiesOperands
from fused_vendor.ops.common import PrivateOp
from fused_vendor.ops.linear import LINEAR
from fused_vendor.ops.norm import LAYER_NORM, RMS_NORM

_OF_PRODUCT = len(LINEAR.tensor_names)


class NormedLinear(PrivateOp[NormedGemmProblem], CopiesOperands):
    name = "_normed_linear"
    tensor_names = (*LINEAR.tensor_names, "norm_weight", "norm_bias")
    option_schema = ("bool centred", "float eps")
    implementations = (NativeNormedGemm(),)
    result_shape = LINEAR.result_shape

    def check(self, *arguments: Any) -> None:
        *product, weight, bias, centred, eps = arguments
        LINEAR.check(*product, None)
        for name, vector in (("norm_weight", weight), ("norm_bias", bias)):
            checks.check_vector(name, vector, product[0], product[1].shape[0])
        checks.check_number("eps", eps, least=0)
        if bias is not None and not centred:
            raise ValueError("an RMSNorm takes no bias")

    def reference(self, *arguments: Any) -> Any:
        *product, weight, bias, centred, eps = arguments
        total = LINEAR.reference(*product, None)  # type: ignore[call-arg]
        if centred:
            return LAYER_NORM.reference(total, weight, bias, eps, None)
        return RMS_NORM.reference(total, weight, eps)

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        return LINEAR.rewrites(tensors[:_OF_PRODUCT], (None,))

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> NormedGemmProblem:
        product, (centred, eps) = LINEAR.describe(device, tensors[:_OF_PRODUCT], (None,)), options
        vectors = filter(None, map(vector_layout, tensors[_OF_PRODUCT:]))
        return NormedGemmProblem(device, product.dtype, product, centred, eps, tuple(vectors))

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        x, weight, (bias, scale, *vectors) = make(3, 150, 136), make(768, 136, scale=0.1), make(4, 768)
        residual = make(3, 150, 768) + make(768).cumsum(0) / 8  # so that the tiles' means differ
        yield Sample("layer_norm", (x, weight, bias, scale, residual, *vectors, True, 1e-5))
        yield Sample("bare", (x, weight.T.contiguous().T, None, None, residual, None, None, True, 1e-5))
        yield Sample("rms_norm", (x, weight, None, None, residual, vectors[0], None, False, 1e-6))


NORMED_LINEAR = NormedLinear()
