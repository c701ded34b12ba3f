"""SDPA's own back ends, and the FlashAttention-3 that comes with vLLM. The finders are as in peers.py."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fused_vendor.core.op import Op

from .peers import Function, Unavailable, installed_module

SDPA_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
FLASH_3 = "FlashAttention-3"


def sdpa(backend: SDPBackend, op: Op[Any], *arguments: Any) -> Function:
    if any(each is not None for each in (arguments[4], *arguments[7:])):
        raise Unavailable("it has no window, cap or sinks")

    def run(q: Any, k: Any, v: Any, mask: Any, _: None, causal: bool, scale: Any, *__: None) -> torch.Tensor:
        options = {"is_causal": causal, "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, mask, **options)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # one for each back end that was ruled out
        try:
            run(*arguments)
        except RuntimeError as error:
            raise Unavailable("it has no kernel for these arguments") from error
    return run


def _flash_module() -> Any:
    """Importing vLLM turns cuDNN's attention off, which would slow down the yardstick."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    try:
        module = installed_module("vllm.vllm_flash_attn")
        if not module.is_fa_version_supported(3):
            raise Unavailable(module.fa_version_unsupported_reason(3))
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
    return module


def _flash(module: Any, arguments: tuple[Any, ...]) -> functools.partial[Any]:
    """With the options that end the arguments of all three ops."""
    causal, scale, left, right, softcap = arguments[-5:]
    return functools.partial(
        module.flash_attn_varlen_func,
        fa_version=3,
        causal=causal,
        softmax_scale=scale,
        window_size=[-1 if side is None else side for side in (left, right)],
        softcap=softcap or 0.0,
    )


def dense_flash(op: Op[Any], *arguments: Any) -> Function:
    q, k, v, mask, *_ = arguments
    batch, queries, keys = len(q), q.shape[2], k.shape[2]
    if mask is not None or (queries != keys and (arguments[5] or arguments[7:9] != (None, None))):
        raise Unavailable("it takes no mask, and lines up the last query with the last key")
    if not all(each.transpose(1, 2).is_contiguous() for each in (q, k, v)):
        raise Unavailable("it needs each token's heads together")
    of_q, of_k = (torch.arange(batch + 1, dtype=torch.int32, device=q.device) * n for n in (queries, keys))
    flash = _flash(_flash_module(), arguments)
    sizes = {"max_seqlen_q": queries, "max_seqlen_k": keys, "cu_seqlens_q": of_q, "cu_seqlens_k": of_k}

    def run(*given: Any) -> torch.Tensor:
        result = flash(*[each.transpose(1, 2).flatten(0, 1) for each in given[:3]], s_aux=given[4], **sizes)
        return result.unflatten(0, (batch, queries)).transpose(1, 2)

    return run


def varlen_flash(op: Op[Any], *arguments: Any) -> Function:
    flash = _flash(_flash_module(), arguments)

    def run(q: Any, k: Any, v: Any, of_q: Any, of_k: Any, sinks: Any, *options: Any) -> torch.Tensor:
        sizes = {"max_seqlen_q": options[0], "max_seqlen_k": options[1]}
        return flash(q, k, v, cu_seqlens_q=of_q, cu_seqlens_k=of_k, s_aux=sinks, **sizes)

    return run


def paged_flash(op: Op[Any], *arguments: Any, planned: bool = False) -> Function:
    """If `planned`, its schedule is made beforehand, as vLLM makes one for all layers of a step."""
    q, k, _, _, offsets, lengths, _, queries, *_ = arguments
    module = _flash_module()
    flash, sizes = _flash(module, arguments), {"max_seqlen_q": queries, "max_seqlen_k": int(lengths.max())}
    if planned:
        sizes["scheduler_metadata"] = module.get_scheduler_metadata(
            batch_size=len(lengths),
            num_heads_q=q.shape[1],
            num_heads_kv=k.shape[2],
            headdim=q.shape[2],
            cache_seqlens=lengths,
            qkv_dtype=q.dtype,
            cu_seqlens_q=offsets,
            page_size=k.shape[1],
            causal=flash.keywords["causal"],
            window_size=flash.keywords["window_size"],
            has_softcap=flash.keywords["softcap"] > 0,
            **sizes,
        )

    def run(q: Any, k: Any, v: Any, table: Any, offsets: Any, lengths: Any, sinks: Any, *_: Any) -> Any:
        return flash(
            q, k, v, block_table=table, cu_seqlens_q=offsets, seqused_k=lengths, s_aux=sinks, **sizes
        )

    return run


FINDERS: dict[str, dict[str, Any]] = {
    "attention": {
        **{f"SDPA {name}": functools.partial(sdpa, backend) for name, backend in SDPA_BACKENDS.items()},
        FLASH_3: dense_flash,
    },
    "varlen_attention": {FLASH_3: varlen_flash},
    "paged_attention": {
        FLASH_3: paged_flash,
        f"{FLASH_3}, planned": functools.partial(paged_flash, planned=True),
    },
}
