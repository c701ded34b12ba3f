"""Attention on vLLM's paged cache, in the place of its FlashAttention call.

vLLM still lays out the cache and describes each batch, so any one call can go back to its code.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from fused_vendor.core.checks import dtype_name
from fused_vendor.integrations.verdicts import Left
from fused_vendor.integrations.vllm.preference import require_native
from fused_vendor.ops.packed_attention import PAGED_ATTENTION, paged_attention
from fused_vendor.runtime import dispatch

# Where a batch has one of these, its keys are shared or masked in a way of their own.
_SPECIAL = ("mm_prefix_range_tensor", "mm_prefix_query_range_tensor", "rswa_prefix_lens")


def _arguments(
    impl: Any, q: Tensor, cache: Tensor, *sequences: Any, window: Any = None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The cache is [pages, heads, page size, 2 * head size], with each key before its value."""
    sides = tuple(None if side < 0 else side for side in window or impl.sliding_window)
    return (q, *cache.transpose(1, 2).split(impl.head_size, -1), *sequences), {
        "scale": impl.scale,
        "window": None if sides == (None, None) else sides,
        "softcap": impl.logits_soft_cap or None,
        "sinks": None if impl.sinks is None else impl.sinks.data,
    }


def _forward(theirs: Callable[..., Tensor], layer: Any, query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    batch, others = args[3], {name for name, value in kwargs.items() if value is not None}
    if (
        batch is None  # vLLM is measuring its memory
        or others != {"output"}
        or batch.causal is not True
        or getattr(batch, "use_cascade", False)
        or any(getattr(batch, name, None) is not None for name in _SPECIAL)
    ):
        return theirs(layer, query, *args, **kwargs)
    sequences = batch.block_table, batch.query_start_loc, batch.seq_lens, batch.max_query_len
    tokens, window = batch.num_actual_tokens, getattr(batch, "sliding_window", None)
    given, options = _arguments(layer.impl, query[:tokens], args[2], *sequences, window=window)
    bound = dispatch.bind(PAGED_ATTENTION, *given, **options)
    dispatch.call(PAGED_ATTENTION, *bound, "auto", None, kwargs["output"][:tokens])
    return kwargs["output"]


def _empty_batch(impl: Any, cache: Tensor, columns: int, sequences: int, queries: int) -> Any:
    """The arguments for a batch of that size, in which no sequence has a token."""
    indices = functools.partial(torch.zeros, dtype=torch.int32, device=cache.device)
    q = cache.new_zeros(sequences * queries, impl.num_heads, impl.head_size)
    table, offsets, lengths = indices(sequences, columns), indices(sequences + 1), indices(sequences)
    return _arguments(impl, q, cache, table, offsets, lengths, queries)


def _require_native(impl: Any, dtype: torch.dtype) -> None:
    shape = (64, 16, impl.num_kv_heads, 2 * impl.head_size)
    cache = torch.empty(shape, dtype=dtype, device="meta").transpose(1, 2)

    def arguments_for(queries: int) -> Any:
        given, options = _empty_batch(impl, cache, 64, 4, queries)
        return dispatch.bind(PAGED_ATTENTION, *given, **options)

    require_native(PAGED_ATTENTION, arguments_for)


def kind_of(layer: nn.Module) -> str | None:
    return "attention" if isinstance(layer, AttentionLayerBase) else None


def with_attention(model: nn.Module) -> list[nn.Module]:
    """Its modules. vLLM's transformers back end keeps the attention layers apart, in a plain dict."""
    apart = [
        layer for each in model.modules() for layer in vars(each).get("attention_instances", {}).values()
    ]
    return [*dict.fromkeys([*model.modules(), *apart])]


def check_plain(layer: Any, dtype: torch.dtype) -> None:
    """Raises Left, unless the layer's cache has that dtype and is laid out as we know it."""
    impl: Any = getattr(layer, "impl", layer)
    if type(impl).__name__ != "FlashAttentionImpl":
        raise Left(f"we stand in for FlashAttention only, and not for {type(impl).__name__}")
    if impl.kv_cache_dtype not in ("auto", dtype_name(dtype)):
        raise Left(f"the cache is in {impl.kv_cache_dtype}")
    if impl.attn_type != "decoder" or impl.alibi_slopes is not None or layer.head_size_v != impl.head_size:
        raise Left("it is no plain attention of a decoder")
    if impl.dcp_world_size > 1:
        raise Left("the keys are spread over several GPUs")


def take(layer: Any, config: Any) -> None:
    check_plain(layer, config.model_config.dtype)
    _require_native(layer.impl, config.model_config.dtype)
    layer.impl.forward = functools.partial(_forward, layer.impl.forward)


def _powers_of_two(most: int) -> list[int]:
    return [min(2**power, most) for power in range((most - 1).bit_length() + 1)]


def warm_up(model: nn.Module, config: Any) -> None:
    """The kernel depends on the numbers of sequences and queries, and vLLM tries only a few of those."""
    taken: list[Any] = [
        each
        for each in with_attention(model)
        if kind_of(each) and "forward" in vars(getattr(each, "impl", each))
    ]
    kinds = {
        (each.num_heads, each.kv_cache.stride(), each.impl.sliding_window, each.impl.logits_soft_cap): each
        for each in taken
    }
    limits = config.scheduler_config.max_num_seqs, config.scheduler_config.max_num_batched_tokens
    for layer, sequences, queries in itertools.product(kinds.values(), *map(_powers_of_two, limits)):
        if sequences * queries <= limits[1]:
            columns = -(-config.model_config.max_model_len // layer.kv_cache.shape[2])
            given, options = _empty_batch(layer.impl, layer.kv_cache, columns, sequences, queries)
            paged_attention(*given, **options)
