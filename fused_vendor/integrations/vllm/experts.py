"""vLLM's routed experts. The router, any shared experts and the all-reduce stay vLLM's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.core.layouts import VECTOR_BYTES
from fused_vendor.core.quantized import unchecked
from fused_vendor.core.schemes import SPAN, spans
from fused_vendor.integrations.verdicts import Left
from fused_vendor.ops.moe import moe

# These do no more than call their kernel.
_METHODS = (
    "UnquantizedFusedMoEMethod",
    "Fp8MoEMethod",
    "Fp8PerTensorOnlineMoEMethod",
    "Fp8PerBlockOnlineMoEMethod",
    "Fp8PtpcOnlineMoEMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
)
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
# Settings of the layer, and of its kernel, that change an expert's formula.
_LAYER_EXTRAS = ("swiglu_limit", "swiglu_alpha", "swiglu_beta", "qat_activation_key")
_KERNEL_EXTRAS = ("gemm1_clamp_limit", "gemm1_alpha", "gemm1_beta", "w1_bias", "w2_bias", "w1_zp", "w2_zp")


def keep_weights_plain(config: Any) -> None:
    """Some of vLLM's kernels reorder 16-bit experts as they are loaded. Its Triton kernel does not."""
    parallel, kernels = config.parallel_config, config.kernel_config
    is_spread = parallel.enable_expert_parallel or parallel.data_parallel_size > 1
    if (
        config.model_config.is_moe
        and not (config.quant_config or is_spread)
        and kernels.moe_backend == "auto"
    ):
        kernels.moe_backend = "triton"


def _weights(layer: Any, dtype: torch.dtype) -> list[Any]:
    """A scale for each expert is [E], for each row [E, N, 1], and for each block [E, N / 128, K / 128]."""
    stored = layer.w13_weight.data, layer.w2_weight.data
    if stored[0].dtype != FP8:
        return [*stored]
    settings = layer.quant_method.moe_kernel.fused_experts.quant_config
    scales = settings.w1_scale.data, settings.w2_scale.data
    return [unchecked(data, scale, dtype) for data, scale in zip(stored, scales, strict=True)]


def _check_formula(layer: Any) -> None:
    method = layer.quant_method
    if type(method).__name__ not in _METHODS:
        raise Left(f"we do not read the weights of {type(method).__name__}")
    kernel = method.moe_kernel
    if (name := type(kernel.fused_experts).__name__) != "TritonExperts":
        raise Left(f"{name} may lay the weights out in its own way; --moe-backend triton does not")
    if type(kernel.prepare_finalize).__name__ != "MoEPrepareAndFinalizeNoDPEPModular" or (
        layer.expert_map is not None
    ):
        raise Left("the experts are spread over several GPUs")
    if layer.activation.value not in _ACTIVATIONS:
        raise Left(f"we lack the activation {layer.activation.value}")
    settings = [(layer.moe_config, _LAYER_EXTRAS), (kernel.fused_experts.quant_config, _KERNEL_EXTRAS)]
    for owner, names in settings:
        if extra := next((name for name in names if getattr(owner, name, None) is not None), None):
            raise Left(f"the experts have a {extra}")
    if layer.apply_router_weight_on_input:
        raise Left("the router's weights scale the experts' input")
    if getattr(layer.moe_config, "_defer_moe_finalize", False):
        raise Left("the model sums the experts' results itself")


def _check_weights(layer: Any, dtype: torch.dtype) -> None:
    block = layer.quant_method.moe_kernel.fused_experts.quant_config.block_shape
    for weight in _weights(layer, dtype):
        data, (experts, n, k) = weight.data, weight.shape
        if not data.is_contiguous() or k * data.itemsize % VECTOR_BYTES:
            raise Left("the weights' rows are unaligned")
        if isinstance(weight, Tensor):
            if weight.dtype != dtype:
                raise Left(f"the weights are in {weight.dtype}")
        elif block and [*block] != [SPAN, SPAN]:
            raise Left(f"the blocks of weights are not {SPAN} x {SPAN}")
        elif weight.scale.dtype != torch.float32 or weight.scale.shape not in (
            [(experts, spans(n), spans(k))] if block else [(experts,), (experts, n, 1)]
        ):
            raise Left("the scales are padded or packed")


def _apply(
    theirs: Callable[..., Tensor],
    layer: Any,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    **others: Any,
) -> Tensor:
    """vLLM hands the shared experts over too, but only kernels that talk to other GPUs run them."""
    if others.keys() - {"shared_experts", "shared_experts_input"}:
        return theirs(layer=layer, x=x, topk_weights=topk_weights, topk_ids=topk_ids, **others)
    gate_up, down = _weights(layer, x.dtype)
    return moe(x, gate_up, down, topk_ids, topk_weights, activation=layer.activation.value)


def kind_of(layer: nn.Module) -> str | None:
    return "experts" if isinstance(layer, RoutedExperts) else None


def take(layer: Any, config: Any) -> None:
    _check_formula(layer)
    _check_weights(layer, config.model_config.dtype)
    layer.quant_method.apply = functools.partial(_apply, layer.quant_method.apply)
