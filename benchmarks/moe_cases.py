"""The cases of suite `moe`: the whole expert layer, after the router."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fused_vendor.core.formats import FORMATS
from fused_vendor.core.op import MakeTensor, Sample
from fused_vendor.core.quantized import quantize
from fused_vendor.ops.moe import EXTENDED_MOE, MOE

from .cases import BARE_MATMUL, Case, Inputs


class Experts(NamedTuple):
    total: int
    top_k: int
    width: int
    inner: int
    is_clamped: bool = False  # with gpt-oss's biases and gate


QWEN3 = Experts(128, 8, 2048, 768)  # Qwen3-30B-A3B
MIXTRAL = Experts(8, 2, 4096, 14336)  # Mixtral-8x7B
GPT_OSS = Experts(32, 4, 2880, 2880, True)  # gpt-oss-20b
CLAMPED = {"activation": "quick_gelu", "interleaved": True, "limit": 7.0, "up_offset": 1.0}


def routing(tokens: int, experts: Experts, device: torch.device, *, skewed: bool) -> torch.Tensor:
    """Distinct experts for each token. When skewed, the n-th is drawn with a weight of 1/n."""
    keys = torch.rand(tokens, experts.total, device=device).log()
    if skewed:
        keys *= torch.arange(1, experts.total + 1, device=device)
    return keys.topk(experts.top_k).indices


def moe_case(
    name: str,
    experts: Experts,
    tokens: int,
    *,
    skewed: bool = False,
    scheme: str | None = None,
    format: str = "fp8",
) -> Case:
    """The yardstick spreads the rows evenly over as many experts as uniform routing is expected to hit."""
    count, top_k, width, inner, is_clamped = experts
    op = (EXTENDED_MOE if is_clamped else MOE).of(FORMATS[format] if scheme else None)
    hit = round(count * (1 - (1 - top_k / count) ** tokens))
    rows = round(tokens * top_k / hit)

    def make_inputs(make: MakeTensor) -> Inputs:
        x, shares = make(tokens, width), make(tokens, top_k).softmax(-1)
        gate_up = make(count, 2 * inner, width, scale=width**-0.5)
        down = make(count, width, inner, scale=inner**-0.5)
        gathered, hidden = make(hit, rows, width), make(hit, rows, inner)
        weights = [quantize(each, scheme, format=format) if scheme else each for each in (gate_up, down)]
        options = (
            {"gate_up_bias": make(count, 2 * inner), "down_bias": make(count, width), **CLAMPED}
            if is_clamped
            else {}
        )
        sample = Sample(
            name, (x, *weights, routing(tokens, experts, x.device, skewed=skewed), shares), options
        )
        return sample, lambda: (torch.bmm(gathered, gate_up[:hit].mT), torch.bmm(hidden, down[:hit].mT))

    def bytes_moved(dtype: torch.dtype) -> int:
        bits = op.format.bits if op.format else 8 * dtype.itemsize
        return 3 * hit * width * inner * bits // 8 + 2 * tokens * width * dtype.itemsize

    detail = (
        f"{top_k} of {count} experts"
        + ", skewed routing" * skewed
        + f", {format.upper()} by {scheme}" * bool(scheme)
    )
    flops = 6 * tokens * top_k * width * inner
    shape = f"{tokens}×{inner}×{width}"
    return Case(name, op, shape, detail, BARE_MATMUL, make_inputs, flops, bytes_moved=bytes_moved)


CASES = [
    *[moe_case(f"qwen3-{tokens}", QWEN3, tokens) for tokens in (1, 32, 512, 8192)],
    *[moe_case(f"mixtral-{tokens}", MIXTRAL, tokens) for tokens in (16, 4096)],
    moe_case("qwen3-8192-skewed", QWEN3, 8192, skewed=True),
    moe_case("mixtral-4096-skewed", MIXTRAL, 4096, skewed=True),
    *[moe_case(f"qwen3-{tokens}-fp8", QWEN3, tokens, scheme="block") for tokens in (1, 32, 8192)],
]
SMALL_CASES = [
    moe_case("small-moe", Experts(4, 2, 64, 32), 16, skewed=True),
    moe_case("small-fp8-moe", Experts(4, 2, 64, 32), 16, scheme="row"),
]
