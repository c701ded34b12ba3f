"""Calls whose batch size and length can be chosen."""

import random
from functools import partial

import torch

import fused_vendor as fv
from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.core.schemes import scale_shape
from fused_vendor.ops.qkv import QKV_LINEAR, QKV_LINEAR_INTO_CACHE, Arguments
from fused_vendor.ops.rotary import ROTARY
from fused_vendor.runtime import usage

HALF, FLOAT = torch.bfloat16, torch.float32


def heads(make, batch, length, count=4, width=64):
    return make(batch, length, count * width).view(batch, length, count, width).transpose(1, 2)


def qkv(make, batch, length, **sizes):
    return [heads(make, batch, length, **sizes) for _ in "qkv"]


def in_place(make, b, s, w):
    residual = make(b, s, w)
    return fv.linear, (make(b, s, w), make(w, w, scale=0.1)), {"residual": residual, "out": residual}


def linear(make, b, s, w, **keywords):
    return fv.linear, (make(b, s, w), make(w, w, scale=0.1), make(w)), keywords


def fp8(make, *shape, scheme):
    scale = make(*scale_shape(shape, scheme)).float()
    return fv.Quantized(torch.empty(shape, dtype=FP8, device=scale.device), scale)


def decode(make, b, s, mask=None):
    return fv.attention, (make(b, 8, 1, 64), *make(2, b, 2, 2100, 64)[:, :, :, :s], mask), {}


def packed(make, b, s, queries, page=None, **options):
    """b sequences, each with s keys. q, k and v are parts of wider tensors, as an engine has them."""
    q = make(b * queries, 6, 64)[:, :4]
    steps = torch.arange(b + 1, dtype=torch.int32, device=q.device)
    if page is None:
        arguments = (q, *make(b * s, 2, 2, 64).unbind(1), steps * queries, steps * s, queries, s)
        return fv.varlen_attention, arguments, options
    table = torch.arange(b * -(-s // page), dtype=torch.int32, device=q.device).view(b, -1)
    caches = make(table.numel(), 2, page, 2, 64).unbind(1)
    return fv.paged_attention, (q, *caches, table, steps * queries, steps.new_full((b,), s), queries), options


# Each makes a call from a tensor maker, a batch size, a length and a width.
LINEARS = {
    "bias": linear,
    "matrix": lambda make, b, s, w: (fv.linear, (make(b * s, w), make(w, w).T), {"activation": "gelu"}),
    "residual": lambda make, b, s, w: linear(make, b, s, w, residual=make(b, s, w), output_scale=make(w)),
    "gate": lambda make, b, s, w: linear(make, b, s, w, output_scale=make(b, 1, 6 * w)[..., w : 2 * w]),
    "positions": lambda make, b, s, w: linear(make, b, s, w, residual=make(s, w), output_scale=make(b, 1, w)),
    "out": lambda make, b, s, w: linear(make, b, s, w, out=make(b, s, 2 * w)[..., :w]),
    "in_place": in_place,
    "slice": lambda make, b, s, w: (fv.linear, (make(b, s, 3 * w)[..., w : 2 * w], make(w, w)), {}),
    "mlp": lambda make, b, s, w: (
        fv.mlp,
        (make(b, s, w), make(2 * w, w, scale=0.1), make(w, 2 * w, scale=0.1)),
        {"residual": make(b, s, w)},
    ),
}
OTHER_GEMMS = {
    "last_token": lambda make, b, s, w: (fv.linear, (make(b, s, w)[:, -1:], make(w, w), make(w)), {}),
    "gated": lambda make, b, s, w: (fv.gated_linear, (make(b, s, w), *make(2, w, w, scale=0.1)), {}),
    "odd_k": lambda make, b, s, w: (fv.linear, (make(b, s, w + 4), make(4 * w, w + 4)), {}),
    "odd_n": lambda make, b, s, w: (fv.linear, (make(b, s, w), make(w + 1, w)), {}),
}
ROWS = {
    "layer_norm": lambda make, b, s, w: (fv.layer_norm, (make(b, s, w), make(w), make(w)), {}),
    "add_rms_norm": lambda make, b, s, w: (fv.add_rms_norm, (make(b, s, w), make(b, s, w).float()), {}),
    "sliced_norm": lambda make, b, s, w: (fv.rms_norm, (make(b, s, 2 * w)[..., :w],), {}),
    "softmax": lambda make, b, s, w: (fv.masked_softmax, (make(b, 2, s, w), make(b, 2, s, w) > 0), {}),
}
OTHER_ROWS = {
    "bias_act": lambda make, b, s, w: (fv.bias_act, (make(b, s, w), make(w)), {"activation": "gelu"}),
    "wide_norm": lambda make, b, s, w: (fv.layer_norm, (make(b, s, 40 * w),), {}),
}
ATTENTIONS = {
    "views": lambda make, b, s, w: (fv.attention, qkv(make, b, s), {}),
    "causal": lambda make, b, s, w: (fv.attention, tuple(make(3, b, 2, s, 32)), {"causal": True}),
    "padded": lambda make, b, s, w: (fv.attention, (*qkv(make, b, s), make(b, 1, 1, s) > -1), {}),
    "full_mask": lambda make, b, s, w: (fv.attention, (*qkv(make, b, s), make(b, 1, s, s)), {}),
    "narrow_heads": lambda make, b, s, w: (fv.attention, tuple(make(3, b, 3, s, 40)), {}),
    "cross": lambda make, b, s, w: (fv.attention, (heads(make, b, 2 + s % 7), *qkv(make, b, s)[1:]), {}),
    "decode": lambda make, b, s, w: decode(make, b, s),
    "padded_decode": lambda make, b, s, w: decode(make, b, s, make(b, 1, 1, s) > -1),
    "biased_decode": lambda make, b, s, w: decode(make, b, s, make(8, 1, s)),
}
SHAPED_ATTENTIONS = {
    "listed": lambda make, b, s, w: (
        fv.attention,
        (*qkv(make, b, s), make(b, 1, s, s) > 0),
        {"window": (70, 0), "softcap": 5.0, "sinks": make(4)},
    ),
    "drafted": lambda make, b, s, w: (
        fv.attention,
        (heads(make, b, 2 + s % 3 * 8), *qkv(make, b, s, count=2)[1:], make(b, 4, 1, s) > -1),
        {"sinks": make(4)},
    ),
    "varlen": lambda make, b, s, w: packed(make, b, s, s, causal=True),
    "paged": lambda make, b, s, w: packed(make, b, s, 1, 16, sinks=make(4)),
}
CALLS = LINEARS | OTHER_GEMMS | ROWS | OTHER_ROWS | ATTENTIONS
FP8_CALLS = {
    "fp8_gate": lambda make, b, s, w: (
        fv.linear,
        (make(b, s, w), fp8(make, w, w, scheme="block")),
        {"output_scale": make(b, 1, w), "residual": make(b, s, w)},
    ),
    "fp8_last_token": lambda make, b, s, w: (
        fv.linear,
        (make(b + 70, s, w)[:, -1], fp8(make, w, w, scheme="row")),
        {},
    ),
    "fp8_gated": lambda make, b, s, w: (
        fv.gated_linear,
        (fp8(make, b, s, w, scheme="tensor"), *[fp8(make, w, w, scheme="row")] * 2),
        {},
    ),
    "fp8_mlp": lambda make, b, s, w: (
        fv.mlp,
        (fp8(make, b, s, w, scheme="group"), *[fp8(make, w, w, scheme="block")] * 2),
        {},
    ),
}


def experts(make, b, s, w, format=None):
    """With gpt-oss's options."""

    def weight(rows):
        if format is None:
            return make(16, rows, w)
        scale = make(16, rows, w // 32)
        scale = scale.byte() if format == "mxfp4" else scale
        return fv.Quantized(make(16, rows, w // 8).int(), scale, HALF, format=format)

    options = {"down_bias": make(16, w), "interleaved": True, "limit": 7.0, "residual": make(b, s, w)}
    return fv.moe, (make(b, s, w), weight(2 * w), weight(w), make(b, s, 2).long(), make(b, s, 2)), options


EXPERT_CALLS = {
    f"{each or 'plain'}_experts": partial(experts, format=each) for each in (None, "int4", "mxfp4")
}


def projections(make, b, s, w, scheme=None, **steps):
    weights = [fp8(make, n, w, scheme=scheme) if scheme else make(n, w) for n in (512, 128, 128)]
    if scheme:
        steps |= {f"{name}_scale": each.scale for name, each in zip("qkv", weights, strict=True)}
    op = QKV_LINEAR_INTO_CACHE if "position" in steps else QKV_LINEAR
    given = Arguments(make(b, s, w), *[each.data for each in weights], **steps)
    return op.function, (*op.tensors(given), 64, 1e-6, False, None), {}


def tables(make, *leading):
    return {"cos": make(*leading, 64), "sin": make(*leading, 64)}


def into_cache(make, b, s, w, *positions):
    b = min(b, 2)  # each size of cache is a family
    caches = {"k_cache": make(b, 2, 2100, 64), "v_cache": make(b, 2, 2100, 64)}
    return projections(make, b, s, w, position=make(*positions).long(), **caches, **tables(make, 1, s))


def rotary(x, table):
    return ROTARY.function, (x, table, table, False), {}


QKV_CALLS = {
    "qkv": projections,
    "qkv_shared_tables": lambda make, b, s, w: projections(make, b, s, w, **tables(make, 1, s)),
    "qkv_normed": lambda make, b, s, w: projections(
        make, b, s, w, q_norm=make(64), k_norm=make(64), **tables(make, b, s)
    ),
    "qkv_fp8": lambda make, b, s, w: projections(make, b, s, w, "row", **tables(make, s)),
    "qkv_into_slots": lambda make, b, s, w: into_cache(make, b, s, w, s),
    "qkv_from_a_slot": into_cache,
}
ROTARY_CALLS = {
    "rotary": lambda make, b, s, w: rotary(heads(make, b, s), make(1, 1, s, 64)),
    "rotary_by_token": lambda make, b, s, w: rotary(make(b, s, 3, 72), make(b, s, 1, 72).float()),
    "rotary_partial": lambda make, b, s, w: rotary(heads(make, b, s, width=80)[..., :20], make(s, 20)),
}
PRIVATE_CALLS = QKV_CALLS | ROTARY_CALLS


def random_sizes(count, seed=0, batches=9, longest=2100):
    """Short lengths and multiples of 16 are likely, since kernels treat them specially."""
    rng = random.Random(seed)
    lengths = [
        rng.choice([rng.randint(1, 40), rng.randint(1, longest), 16 * rng.randint(1, longest // 16)])
        for _ in range(count)
    ]
    return [(rng.choice([1, rng.randint(1, batches)]), length) for length in lengths]


def plans_made():
    return sum(entry["misses"] for entry in usage.entries())
