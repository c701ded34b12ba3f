"""The cases of suite `attention`."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F

from fused_vendor.core.op import OPS, MakeTensor, Sample

from .cases import Case, Inputs

SDPA = "SDPA"


def attention_case(
    name: str,
    shape: tuple[int, int, int, int],
    *,
    causal: bool = False,
    kv_heads: int | None = None,
    keys: int | None = None,
    mask: str | None = None,
) -> Case:
    """`mask` is "padding", "bias", or "cache" for a static cache of which a quarter is in use."""
    batch, heads, queries, width = shape
    kv_shape = (batch, kv_heads or heads, keys or queries, width)

    def make_inputs(make: MakeTensor) -> Inputs:
        q, k, v = make(*shape), make(*kv_shape), make(*kv_shape)
        given = make(1, heads, queries, kv_shape[2]) if mask == "bias" else None
        if mask == "padding":
            lengths = torch.linspace(kv_shape[2] // 2, kv_shape[2], batch, device=q.device)
            given = torch.arange(kv_shape[2], device=q.device) < lengths.view(-1, 1, 1, 1)
        if mask == "cache":
            given = (torch.arange(kv_shape[2], device=q.device) <= kv_shape[2] // 4).repeat(batch, 1, 1, 1)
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
]
SMALL_CASE = attention_case("small-attention", (2, 2, 64, 32), causal=True)
