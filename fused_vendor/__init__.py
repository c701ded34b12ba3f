"""Fused GEMM, norm and softmax kernels for PyTorch. Importing compiles nothing and does not start CUDA."""

from fused_vendor.backends import availability
from fused_vendor.dispatch import KernelRunResult, explain
from fused_vendor.ops.gated_linear import gated_linear
from fused_vendor.ops.linear import linear
from fused_vendor.ops.mlp import mlp
from fused_vendor.registry import BackendError

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "KernelRunResult",
    "availability",
    "explain",
    "gated_linear",
    "linear",
    "mlp",
]
