"""Bias, the tanh GELU and a residual in one kernel."""

from torch import Tensor

from fused_vendor import KernelRunResult, bias_act, explain


def fused_bias_gelu_tanh(
    x: Tensor, bias: Tensor | None, residual: Tensor | None = None, *, backend: str = "auto"
) -> KernelRunResult:
    """gelu_tanh(x + bias) + residual"""
    return explain(bias_act, x, bias, activation="gelu_tanh", residual=residual, backend=backend)
