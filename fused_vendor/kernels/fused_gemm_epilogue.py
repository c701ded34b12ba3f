"""A matrix product with bias, the tanh GELU and a residual."""

from torch import Tensor

from fused_vendor import KernelRunResult, explain, linear
from fused_vendor.core import checks


def fused_gemm_bias_gelu(
    A: Tensor, B: Tensor, bias: Tensor | None = None, residual: Tensor | None = None, *, backend: str = "auto"
) -> KernelRunResult:
    """gelu_tanh(A @ B + bias) + residual, where B is [K, N]."""
    checks.check_tensor("A", A, checks.DTYPES)
    checks.check_tensor("B", B, checks.DTYPES)
    if A.dim() == 0 or B.dim() != 2 or B.shape[0] != A.shape[-1]:
        raise ValueError(f"A must be [..., K] and B [K, N], got {list(A.shape)} and {list(B.shape)}")
    return explain(linear, A, B.T, bias, activation="gelu_tanh", residual=residual, backend=backend)
