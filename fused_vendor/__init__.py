"""Fused kernels for PyTorch. Importing compiles nothing and does not start CUDA."""

from fused_vendor.backends import availability
from fused_vendor.build.sources import KERNEL_ROOT as _KERNEL_ROOT
from fused_vendor.core.quantized import Quantized, quantize
from fused_vendor.core.reasons import BackendError
from fused_vendor.integrations.transformers.loading import load_packed
from fused_vendor.models import optimize, restore, warm_up
from fused_vendor.ops.attention import attention
from fused_vendor.ops.bias_act import bias_act
from fused_vendor.ops.gated_linear import gated_linear
from fused_vendor.ops.linear import linear
from fused_vendor.ops.mlp import mlp
from fused_vendor.ops.moe import moe
from fused_vendor.ops.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from fused_vendor.ops.packed_attention import paged_attention, varlen_attention
from fused_vendor.ops.softmax import log_softmax, masked_softmax
from fused_vendor.runtime.dispatch import KernelRunResult, explain

# Lets `fused_vendor.triton_kernels` be imported where that folder lies beside the package.
if not (_KERNEL_ROOT / "__init__.py").exists():
    __path__.append(str(_KERNEL_ROOT))

__version__ = "0.2.0"

__all__ = [
    "BackendError",
    "KernelRunResult",
    "Quantized",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "availability",
    "bias_act",
    "explain",
    "gated_linear",
    "layer_norm",
    "linear",
    "load_packed",
    "log_softmax",
    "masked_softmax",
    "mlp",
    "moe",
    "optimize",
    "paged_attention",
    "quantize",
    "restore",
    "rms_norm",
    "varlen_attention",
    "warm_up",
]
