"""The problem of a product whose x first goes through an RMSNorm."""

from dataclasses import dataclass

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Layout
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.problems.qkv import QkvProblem
from fused_vendor.core.problems.quantize import QuantizeProblem
from fused_vendor.core.problems.rows import RowProblem

Product = GemmProblem | QkvProblem


@dataclass(frozen=True)
class AfterNormProblem:
    """It describes the call in each way that it may run."""

    device: DeviceFacts
    dtype: torch.dtype
    product: Product  # on x as it is given
    weight: Layout | None  # the norm's
    eps: float
    offset: float  # added to the norm's weight
    apart: tuple[RowProblem, Product]  # the norm, and the product on its result
    quantized: tuple[QuantizeProblem, Product] | None  # the same, if that result can be quantised

    @property
    def gemm(self) -> GemmProblem:
        return first_gemm(self.product)

    def bucket(self) -> str:
        return self.product.bucket()


def first_gemm(product: Product) -> GemmProblem:
    """Its x holds for the whole product."""
    return product.products[0] if isinstance(product, QkvProblem) else product
