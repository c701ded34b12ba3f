"""LayerNorm in one kernel."""

from torch import Tensor

from fused_vendor import KernelRunResult, explain, layer_norm


def fused_layernorm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5, *, backend: str = "auto"
) -> KernelRunResult:
    """Normalises over the last dimension."""
    return explain(layer_norm, x, weight, bias, eps, backend=backend)
