"""vLLM's linear layers and its head, in 16 bits, FP8 or 4 bits.

Only the `apply` of a layer's method is replaced. vLLM still makes, loads, shards and reloads the weights, and
each call reads them from the layer, so there is no copy to go stale.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.core.layouts import VECTOR_BYTES
from fused_vendor.core.schemes import SPAN, spans
from fused_vendor.integrations.verdicts import Left
from fused_vendor.integrations.vllm import four_bit
from fused_vendor.integrations.vllm.preference import require_native
from fused_vendor.ops.linear import LINEAR
from fused_vendor.policy.rewrites import NARROWEST
from fused_vendor.runtime import dispatch

_FP8_LINEAR, _INT4_LINEAR = LINEAR.in_format["fp8"], LINEAR.in_format["int4"]
# These do no more than call their kernel.
_FP8_METHODS = (
    "Fp8LinearMethod",
    "Fp8PerTensorOnlineLinearMethod",
    "Fp8PerBlockOnlineLinearMethod",
    "Fp8PtpcOnlineLinearMethod",
    "CompressedTensorsW8A8Fp8",
)
# The kernels that leave the values in their order, under the names of 0.26 and of 0.36. Others repack them.
_TRANSPOSING_KERNELS = [
    maker + ending
    for maker in ("Cutlass", "FlashInfer", "PerTensorTorch", "ChannelWiseTorch")
    for ending in ("FP8ScaledMMLinearKernel", "Fp8LinearKernel")
]
_BLOCK_KERNELS = [
    *[
        maker + ending
        for maker in ("Cutlass", "DeepGemm", "Triton")
        for ending in ("Fp8BlockScaledMMKernel", "Fp8BlockLinearKernel")
    ],
    "FlashInferFp8DeepGEMMDynamicBlockScaledKernel",
    "FlashInferFp8DeepGemmDynamicBlockLinearKernel",
]

Reader = Callable[[Any], tuple[Tensor, Any]]  # gives a layer's weight as [N, K], and its scale


# `.data` drops vLLM's subclasses of Parameter, for which our ops would run plain torch.
def _plain(layer: Any) -> tuple[Tensor, None]:
    return layer.weight.data, None


def _transposed(layer: Any) -> tuple[Tensor, Tensor]:
    scale = layer.weight_scale.data
    return layer.weight.data.t(), scale.view(()) if scale.numel() == 1 else scale.view(-1, 1)


def _by_block(layer: Any) -> tuple[Tensor, Tensor]:
    scale = getattr(layer, "weight_scale_inv", None)
    return layer.weight.data, (layer.weight_scale if scale is None else scale).data


def _reader_of(layer: Any) -> Reader:
    method = layer.quant_method
    if type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        return _plain
    if type(method).__name__ == "CompressedTensorsLinearMethod":
        method = layer.scheme
    if type(method).__name__ not in _FP8_METHODS:
        raise Left(f"we do not read the weights of {type(method).__name__}")
    if (kernel := type(method.fp8_linear).__name__) in _TRANSPOSING_KERNELS:
        return _transposed
    if kernel not in _BLOCK_KERNELS:
        raise Left(f"{kernel} has laid the weights out in its own way")
    if [*layer.weight_block_size] != [SPAN, SPAN]:
        raise Left(f"the blocks of weights are not {SPAN} x {SPAN}")
    return _by_block


def _check(layer: Any, read: Reader) -> None:
    if type(layer.weight.data) is not Tensor or layer.weight.dim() != 2:
        raise Left("the weight is no plain matrix")
    weight, scale = read(layer)
    n, k = weight.shape
    if scale is None and weight.dtype not in (torch.bfloat16, torch.float16):
        raise Left(f"the weight is in {weight.dtype}")
    if scale is not None:
        sizes = sum(layer.logical_widths), layer.input_size_per_partition
        shapes = [(spans(n), spans(k))] if read is _by_block else [(), (n, 1)]
        if (weight.dtype, scale.dtype, (n, k)) != (FP8, torch.float32, sizes) or scale.shape not in shapes:
            raise Left("the weight or its scales are padded or packed")
    if min(n, k) < NARROWEST:
        raise Left("the weight is too narrow for our tiles")
    if not weight.is_contiguous() or k * weight.itemsize % VECTOR_BYTES:
        raise Left("the weight's rows are unaligned")


def _apply(theirs: Callable[..., Tensor], read: Reader, layer: Any, x: Any, bias: Any = None) -> Tensor:
    weight, scale = read(layer)
    dtypes = (weight.dtype,) if scale is None else (torch.bfloat16, torch.float16)
    if not isinstance(x, Tensor) or x.dtype not in dtypes or (bias is not None and bias.dtype != x.dtype):
        return theirs(layer, x, bias)
    tensors: Any = (x, weight, None if bias is None else bias.data, None, None)
    if not torch.compiler.is_compiling():
        if scale is None:
            return dispatch.call(LINEAR, tensors, (None,), "auto", None)
        return dispatch.call(_FP8_LINEAR, (*tensors, None, scale), (None, None), "auto", None)
    # By its operator, so that Dynamo need not trace our checks for each layer.
    if scale is None:
        return torch.ops.fused_vendor.linear(*tensors, None, "auto", None)
    return torch.ops.fused_vendor.fp8_linear(*tensors, None, scale, None, None, "auto", None)


def _apply_packed(names: tuple[Any, ...], layer: Any, x: Tensor, bias: Any = None) -> Tensor:
    data, scale, zeros, order = [name and getattr(layer, name).data for name in names]
    if order is not None:  # once for all the stacked weights, which can then take any kernel
        x = x.index_select(-1, order)
    tensors: Any = (x, data, None if bias is None else bias.data.to(x.dtype), None, None, scale, zeros, None)
    if not torch.compiler.is_compiling():
        return dispatch.call(_INT4_LINEAR, tensors, (None,), "auto", None)
    return torch.ops.fused_vendor.int4_linear(*tensors, None, "auto", None)


def kind_of(layer: nn.Module) -> str | None:
    if isinstance(layer, VocabParallelEmbedding):
        return "embedding or head"  # only a head calls `apply`, and a tied one may be the embedding itself
    return "linear" if isinstance(layer, LinearBase) else None


def take(layer: Any, config: Any) -> None:
    read = _reader_of(layer)
    _check(layer, read)
    layer.quant_method.apply = functools.partial(_apply, layer.quant_method.apply, read)
    layer.requires_unquantized_input = True  # or from 0.36 on, the activation before it would quantise x


def take_packed(layer: Any, config: Any) -> None:
    storage = four_bit.storage_of(layer)
    weight = storage.outline(layer, config.model_config.dtype)
    if weight.shape[0] < NARROWEST:
        raise Left("the weight is too narrow for our tiles")

    def arguments_for(tokens: int) -> Any:
        x = torch.empty(tokens, weight.shape[1], dtype=weight.dtype, device="meta")
        return dispatch.bind(LINEAR, x, weight)

    require_native(_INT4_LINEAR, arguments_for)
    four_bit.repack_instead(layer, storage)
    layer.quant_method.apply = functools.partial(_apply_packed, storage.names)
    layer.requires_unquantized_input = True
