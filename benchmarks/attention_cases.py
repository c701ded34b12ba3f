"""The cases of suite `attention`."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fused_vendor.core.op import OPS, MakeTensor, Sample

from .cases import Case, Inputs

SDPA = "SDPA"
UNPACKED_SDPA = "SDPA on dense keys"
PAGE = 16


def _mask(kind: str | None, make: MakeTensor, q: torch.Tensor, keys: int) -> torch.Tensor | None:
    batch, heads, queries, _ = q.shape
    at = torch.arange(keys, device=q.device)
    if kind is None:
        return None
    if kind == "bias":
        return make(1, heads, queries, keys)
    if kind == "cache":  # a static cache of which a quarter is in use
        return (at <= keys // 4).repeat(batch, 1, 1, 1)
    shortest = keys // 2 if kind == "padding" else keys // 3
    lengths = torch.linspace(shortest, keys, batch, device=q.device).view(-1, 1, 1, 1)
    if kind == "padding":
        return at < lengths
    # As transformers hands them over. Padding sees itself, since cuDNN has no right answer for an empty row.
    behind = at[:, None] - at
    if kind == "ragged causal":
        return (behind >= 0) & (at >= keys - lengths) | (behind == 0)
    return (behind.abs() <= 64) & (at < lengths) | (behind == 0)


def attention_case(
    name: str,
    shape: tuple[int, int, int, int],
    *,
    causal: bool = False,
    kv_heads: int | None = None,
    keys: int | None = None,
    mask: str | None = None,
    by_token: bool = False,
) -> Case:
    """`by_token` keeps each token's heads together, as a model does and as FlashAttention needs them."""
    batch, heads, queries, width = shape
    kv_shape = (batch, kv_heads or heads, keys or queries, width)

    def make_inputs(make: MakeTensor) -> Inputs:
        q, k, v = (
            make(b, s, h, d).transpose(1, 2) if by_token else make(b, h, s, d)
            for b, h, s, d in (shape, kv_shape, kv_shape)
        )
        given = _mask(mask, make, q, kv_shape[2])
        sdpa = functools.partial(
            F.scaled_dot_product_attention, q, k, v, given, is_causal=causal, enable_gqa=bool(kv_heads)
        )
        return Sample(name, (q, k, v, given), {"causal": causal}), sdpa

    details = {
        "causal": causal,
        f"{kv_heads} key heads": kv_heads,
        f"{keys} keys": keys,
        f"{mask} mask": mask,
    }
    flops = 4 * batch * heads * queries * kv_shape[2] * width // (1 + causal)
    detail = ", ".join(filter(details.get, details))
    return Case(name, OPS["attention"], "×".join(map(str, shape)), detail, SDPA, make_inputs, flops=flops)


def _unpacked_sdpa(q: Any, k: Any, v: Any, queries: Sequence[int], keys: Sequence[int]) -> Callable[[], Any]:
    """Reads as many keys, in the order of memory. Decodes share them evenly, and prefills get a call each."""
    if max(queries) == 1:
        rows = sum(keys) // len(keys) * len(keys)
        calls = [[each.unflatten(0, (len(keys), -1)) for each in (q, k[:rows], v[:rows])]]
    else:
        parts = zip(q.split(queries), *[each[: sum(keys)].split(keys) for each in (k, v)], strict=True)
        calls = [[each[None] for each in part] for part in parts]
    calls = [[each.transpose(1, 2) for each in call] for call in calls]
    return lambda: [
        F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] == k.shape[2], enable_gqa=True)
        for q, k, v in calls
    ]


def packed_case(
    name: str,
    queries: Sequence[int],
    keys: Sequence[int],
    heads: tuple[int, int],
    width: int = 128,
    *,
    paged: bool = True,
    window: int | None = None,
) -> Case:
    """Causal. A `window` counts the query's own key, and comes with sinks, as in gpt-oss."""
    op, counts = OPS["paged_attention" if paged else "varlen_attention"], [-(-each // PAGE) for each in keys]

    def make_inputs(make: MakeTensor) -> Inputs:
        q = make(sum(queries), heads[0], width)
        k, v = (make(sum(counts) * PAGE if paged else sum(keys), heads[1], width) for _ in range(2))
        ints = functools.partial(torch.tensor, dtype=torch.int32, device=q.device)
        of_q, of_k = (ints([0, *itertools.accumulate(each)]) for each in (queries, keys))
        arguments: tuple[Any, ...] = (k, v, of_q, of_k, max(queries), max(keys))
        if paged:
            pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
            table = torch.nn.utils.rnn.pad_sequence([*pages], batch_first=True).to(q.device)
            caches = [each.unflatten(0, (-1, PAGE)) for each in (k, v)]
            arguments = (*caches, table, of_q, ints(keys), max(queries))
        options = {"window": (window - 1, 0), "sinks": make(heads[0])} if window else {}
        return Sample(name, (q, *arguments), {"causal": True, **options}), _unpacked_sdpa(
            q, k, v, queries, keys
        )

    def span(lengths: Sequence[int]) -> str:
        return f"{min(lengths)} to {max(lengths)}" if len(set(lengths)) > 1 else str(lengths[0])

    reach, pairs = window or max(keys), list(zip(queries, keys, strict=True))
    seen = sum(min(reach, end - back) for count, end in pairs for back in range(count))
    read = sum(min(end, reach + count - 1) for count, end in pairs)
    details = [f"{heads[1]} key heads", f"{span(keys)} keys", *[f"pages of {PAGE}"] * paged]
    details += [f"window of {window}", "sinks"] if window else []
    return Case(
        name,
        op,
        f"{len(keys)}×{heads[0]}×{span(queries)}×{width}",
        ", ".join(details),
        UNPACKED_SDPA,
        make_inputs,
        flops=4 * heads[0] * seen * width,
        bytes_moved=lambda dtype: 2 * (read * heads[1] + sum(queries) * heads[0]) * width * dtype.itemsize,
    )


def _log_uniform(count: int, least: int, most: int) -> list[int]:
    draw = random.Random(0).random
    return [round(least * (most / least) ** draw()) for _ in range(count)]


_prefill = functools.partial(attention_case, by_token=True)
_PREFILLS = [
    _prefill("llama-attention", (2, 32, 2048, 128), causal=True, kv_heads=8),
    _prefill("flux-attention", (1, 24, 4608, 128)),
    _prefill("gemma-attention", (2, 16, 2048, 256), causal=True, kv_heads=8),
    _prefill("encoder-attention", (32, 12, 512, 64)),
    _prefill("gpt2-attention", (8, 12, 1024, 64), causal=True),
    _prefill("short-prefills", (16, 32, 256, 128), causal=True, kv_heads=8),
    _prefill("heads-of-72", (32, 16, 736, 72)),
]
# Batches of Qwen3-Embedding-0.6B, which pads on the left, and of ModernBERT's local layers.
_RAGGED = [
    case
    for b, s in [(64, 93), (7, 1530), (3, 41)]
    for case in (
        _prefill(f"ragged-causal-{s}", (b, 16, s, 128), kv_heads=8, mask="ragged causal"),
        _prefill(f"ragged-window-{s}", (b, 12, s, 64), mask="ragged window"),
    )
]
_DECODES = [
    (1, 16, 320),
    (1, 32, 1024),
    (1, 32, 8192),
    (16, 32, 1024),
    (128, 16, 320),
    (128, 32, 1024),
    (128, 32, 8192),
]
_PROMPTS = _log_uniform(12, 32, 2048)
PAGED_CASES = [packed_case(f"paged-{b}x{s}", [1] * b, [s] * b, (heads, 8)) for b, heads, s in _DECODES]
VARLEN_CASE = packed_case("varlen-prefills", _PROMPTS, _PROMPTS, (32, 8), paged=False)
CASES = [
    attention_case("bert-attention", (32, 12, 512, 64)),
    attention_case("causal-attention", (2, 16, 4096, 128), causal=True),
    attention_case("grouped-attention", (2, 32, 2048, 128), causal=True, kv_heads=8),
    attention_case("wide-attention", (2, 8, 2048, 256), causal=True),
    attention_case("padded-attention", (32, 12, 512, 64), mask="padding"),
    attention_case("biased-attention", (32, 12, 512, 64), mask="bias"),
    attention_case("decode-attention", (16, 32, 1, 128), kv_heads=8, keys=4096),
    attention_case("padded-decode", (1, 32, 1, 128), kv_heads=8, keys=8192, mask="padding"),
    attention_case("cached-decode", (16, 32, 1, 128), kv_heads=8, keys=1024, mask="cache"),
    attention_case("short-attention", (1, 12, 128, 64)),
    *_PREFILLS,
    *_RAGGED,
    VARLEN_CASE,
    *PAGED_CASES,
    packed_case("paged-uneven", [1] * 64, _log_uniform(64, 16, 32768), (32, 8)),
    packed_case("paged-speculative", [4] * 16, [2048] * 16, (32, 8)),
    packed_case("paged-mixed", [1024, *[1] * 31], [1024, *_log_uniform(31, 64, 8192)], (32, 8)),
    packed_case("paged-prefills", [2048] * 2, [2048] * 2, (32, 8)),
    packed_case("sinks-prefill", [2048] * 2, [2048] * 2, (64, 8), 64, paged=False, window=128),
    packed_case("sinks-decode", [1] * 128, [1024] * 128, (64, 8), 64, window=128),
]
DEFAULT_CASES = [CASES[0], VARLEN_CASE, PAGED_CASES[3]]
SMALL_CASES = [
    attention_case("small-attention", (2, 2, 64, 32), causal=True),
    packed_case("small-varlen", [20, 9], [20, 9], (2, 1), 32, paged=False),
    packed_case("small-paged", [1, 1], [40, 17], (2, 1), 32),
]
