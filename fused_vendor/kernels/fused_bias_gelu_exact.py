"""Bias, the erf GELU and a residual in one kernel."""

from torch import Tensor

from fused_vendor import KernelRunResult, bias_act, explain


def fused_bias_gelu_exact(
    x: Tensor, bias: Tensor | None, residual: Tensor | None = None, *, backend: str = "auto"
) -> KernelRunResult:
    """gelu(x + bias) + residual"""
    return explain(bias_act, x, bias, activation="gelu", residual=residual, backend=backend)
