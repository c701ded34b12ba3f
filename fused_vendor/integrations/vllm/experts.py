"""vLLM's routed experts. Any shared experts and the all-reduce stay vLLM's. mixtures.py has the router."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.model_executor.layers.fused_moe.oracle.unquantized import _get_priority_backends
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.core.layouts import VECTOR_BYTES
from fused_vendor.core.quantized import Quantized, unchecked
from fused_vendor.core.schemes import SPAN, spans
from fused_vendor.integrations.verdicts import Left
from fused_vendor.integrations.vllm import four_bit
from fused_vendor.integrations.vllm.preference import require_native
from fused_vendor.ops.moe import EXTENDED_MOE, MOE, moe
from fused_vendor.runtime import dispatch

# These do no more than call their kernel.
_METHODS = (
    "UnquantizedFusedMoEMethod",
    "Fp8MoEMethod",
    "Fp8PerTensorOnlineMoEMethod",
    "Fp8PerBlockOnlineMoEMethod",
    "Fp8PtpcOnlineMoEMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
)
_USUAL_GATES = ("silu", "gelu", "gelu_tanh")
_BY_STEEPNESS = {1.0: "silu", 1.702: "quick_gelu"}  # x * sigmoid(steepness * x)
_GPT_OSS = {"activation": "quick_gelu", "interleaved": True, "limit": 7.0, "up_offset": 1.0}
_BIASES = {"gate_up_bias": "w13_bias", "down_bias": "w2_bias"}

Weights = Callable[[Any, torch.dtype], Sequence[Any]]  # gives a layer's gate_up and down


def _may_take(config: Any) -> bool:
    """As far as that is known before the layer is made."""
    parallel = config.moe_parallel_config
    is_known = config.activation.value in (*_USUAL_GATES, "swigluoai", "swigluoai_uninterleave")
    return is_known and not (parallel.use_ep or parallel.dp_size > 1)


@contextlib.contextmanager
def keeping_weights_plain() -> Iterator[None]:
    """Some of vLLM's kernels reorder 16-bit experts as they load. Its Triton kernel does not, so goes first.

    vLLM still takes another where that one cannot run, and any that the user has named.
    """
    triton = unquantized.UnquantizedMoeBackend.TRITON

    def in_order(config: Any) -> list[Any]:
        theirs = _get_priority_backends(config)
        return sorted(theirs, key=lambda each: each is not triton) if _may_take(config) else theirs

    with mock.patch.object(unquantized, "_get_priority_backends", in_order):
        yield


def _plain_or_fp8(layer: Any, dtype: torch.dtype) -> list[Any]:
    """A scale for each expert is [E], for each row [E, N, 1], and for each block [E, N / 128, K / 128]."""
    stored = layer.w13_weight.data, layer.w2_weight.data
    if stored[0].dtype != FP8:
        return [*stored]
    settings = layer.quant_method.moe_kernel.fused_experts.quant_config
    scales = settings.w1_scale.data, settings.w2_scale.data
    return [unchecked(data, scale, dtype) for data, scale in zip(stored, scales, strict=True)]


def _packed(storages: Sequence[four_bit.Storage], layer: Any, dtype: torch.dtype) -> list[Any]:
    return [each.weight(layer, dtype) for each in storages]


def _gate_of(layer: Any, settings: Any) -> dict[str, Any]:
    """As `moe` takes it. The `settings` of vLLM's kernel, if there is one, go before the layer's."""

    def setting(of_kernel: str, of_layer: str) -> Any:
        places = (settings, of_kernel), (layer.moe_config, of_layer), (layer, of_layer)
        return next((each for place in places if (each := getattr(*place, None)) is not None), None)

    name, limit = layer.activation.value, setting("gemm1_clamp_limit", "swiglu_limit")
    alpha, beta = [setting(f"gemm1_{each}", f"swiglu_{each}") for each in ("alpha", "beta")]
    if name in _USUAL_GATES and limit is alpha is beta is None:
        return {"activation": name}
    if name == "swigluoai" and limit in (None, 7) and alpha in (None, 1.702) and beta in (None, 1):
        return _GPT_OSS
    if name == "silu" and limit and limit > 0 and alpha in (None, 1) and not beta:
        return {"activation": name, "limit": float(limit)}
    if name == "swigluoai_uninterleave" and limit and limit > 0 and alpha in (None, *_BY_STEEPNESS):
        return {"activation": _BY_STEEPNESS[alpha or 1], "limit": float(limit), "up_offset": float(beta or 0)}
    details = "" if limit is alpha is beta is None else f" with limit {limit}, alpha {alpha} and beta {beta}"
    raise Left(f"we lack the activation {name}{details}")


def _formula_of(layer: Any, settings: Any, dtype: torch.dtype) -> tuple[dict[str, Any], dict[str, str]]:
    """The options of `moe`, and the parameters that are its biases."""
    if layer.expert_map is not None or layer.moe_config.moe_parallel_config.dp_size > 1:
        raise Left("the experts are spread over several GPUs")
    if getattr(layer.moe_config, "_defer_moe_finalize", False):
        raise Left("the model sums the experts' results itself")
    for owner, name in ((layer.moe_config, "qat_activation_key"), (settings, "w1_zp"), (settings, "w2_zp")):
        if getattr(owner, name, None) is not None:
            raise Left(f"the experts have a {name}")
    # Some methods make biases of zeros for every model.
    biases = {ours: name for ours, name in _BIASES.items() if getattr(layer, name, None) is not None}
    biases = {
        ours: name for ours, name in biases.items() if layer.moe_config.has_bias or getattr(layer, name).any()
    }
    if any(getattr(layer, name).dtype != dtype for name in biases.values()):
        raise Left("the experts' biases have another dtype than the model")
    on_input = {"weights_on_input": True} if layer.apply_router_weight_on_input else {}
    return _gate_of(layer, settings) | on_input, biases


def _check_kernel(method: Any) -> None:
    if type(method).__name__ not in _METHODS:
        raise Left(f"we do not read the weights of {type(method).__name__}")
    if (name := type(kernel := method.moe_kernel.fused_experts).__name__) != "TritonExperts":
        raise Left(f"{name} may lay the weights out in its own way; --moe-backend triton does not")
    if getattr(kernel, "post_gemm2_hook", None) or getattr(kernel, "defer_finalize", False):
        raise Left("the model sums the experts' results itself")
    if type(method.moe_kernel.prepare_finalize).__name__ != "MoEPrepareAndFinalizeNoDPEPModular":
        raise Left("the experts are spread over several GPUs")


def _check_weights(weights: Sequence[Any], block: Any, dtype: torch.dtype) -> None:
    for weight in weights:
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


def _on_meta(weight: Any) -> Any:
    if type(weight) is not Quantized or weight.data.is_meta:
        return weight if type(weight) is Quantized else weight.to("meta")
    return unchecked(weight.data.to("meta"), weight.scale.to("meta"), weight.dtype)


def _require_native(
    layer: Any, weights: Sequence[Any], dtype: torch.dtype, options: dict[str, Any], biases: dict[str, str]
) -> None:
    gate_up, down = map(_on_meta, weights)
    op: Any = EXTENDED_MOE if biases or len(options) > 1 else MOE
    op = op.in_format[gate_up.format] if type(gate_up) is Quantized else op
    options = options | {ours: getattr(layer, name).data.to("meta") for ours, name in biases.items()}

    def arguments_for(tokens: int) -> Any:
        x = torch.empty(tokens, gate_up.shape[-1], dtype=dtype, device="meta")
        routing = [x.new_empty(tokens, layer.top_k, dtype=each) for each in (torch.int32, torch.float32)]
        return dispatch.bind(MOE, x, gate_up, down, *routing, **options)

    require_native(op, arguments_for)


def unknown_of(names: Iterable[str]) -> set[str]:
    """vLLM hands the shared experts over too, but only kernels that talk to other GPUs run them."""
    return {*names} - {"layer", "x", "topk_weights", "topk_ids", "shared_experts", "shared_experts_input"}


def _apply(
    theirs: Callable[..., Tensor] | None,
    weights: Weights,
    options: dict[str, Any],
    biases: dict[str, str],
    layer: Any,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    joined_residual: Tensor | None = None,
    **others: Any,
) -> Tensor:
    if unknown := unknown_of(others):
        if theirs is None:
            raise TypeError(f"fused_vendor has repacked these experts, but does not know {sorted(unknown)}")
        return theirs(layer=layer, x=x, topk_weights=topk_weights, topk_ids=topk_ids, **others)
    options = options | {ours: getattr(layer, name).data for ours, name in biases.items()}
    gate_up, down = weights(layer, x.dtype)
    return moe(x, gate_up, down, topk_ids, topk_weights, residual=joined_residual, **options)


def is_taken(layer: Any) -> bool:
    return getattr(layer.quant_method.apply, "func", None) is _apply


def kind_of(layer: nn.Module) -> str | None:
    return "experts" if isinstance(layer, RoutedExperts) else None


def take(layer: Any, config: Any) -> None:
    method, dtype = layer.quant_method, config.model_config.dtype
    _check_kernel(method)
    settings, weights = method.moe_kernel.fused_experts.quant_config, _plain_or_fp8(layer, dtype)
    options, biases = _formula_of(layer, settings, dtype)
    _check_weights(weights, settings.block_shape, dtype)
    if biases or len(options) > 1:
        _require_native(layer, weights, dtype, options, biases)
    method.apply = functools.partial(_apply, method.apply, _plain_or_fp8, options, biases)


def take_packed(layer: Any, config: Any) -> None:
    method, dtype = layer.quant_method, config.model_config.dtype
    storages = [four_bit.storage_of(layer, stem) for stem in ("w13_", "w2_")]
    gate_up, down = [each.outline(layer, dtype) for each in storages]
    options, biases = _formula_of(layer, None, dtype)
    sizes = layer.moe_config.hidden_dim_unpadded, layer.moe_config.intermediate_size_per_partition_unpadded
    if gate_up.format == "int4" and down.shape[1:] != sizes:  # only MXFP4's padding is known to be zeros
        raise Left("the weights are padded")
    if gate_up.format == "mxfp4" and not _GPT_OSS.items() <= options.items():
        raise Left("vLLM gives MXFP4 experts gpt-oss's gate, but this model has another")
    _require_native(layer, (gate_up, down), dtype, options, biases)
    four_bit.repack_instead(layer, *storages)
    method.apply = functools.partial(_apply, None, functools.partial(_packed, storages), options, biases)
    # vLLM never builds its own kernel now. These tell it to route the tokens itself, and to call `apply`.
    method.experts_cls = SimpleNamespace(is_monolithic=bool)
    method.get_fused_moe_quant_config = method.maybe_make_prepare_finalize = lambda *_, **__: None
