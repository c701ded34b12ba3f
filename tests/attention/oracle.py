"""Attention by its definition, in float64, one sequence at a time. It shares no code with the ops."""

import math

import torch


def one_sequence(q, k, v, shift, mask=None, causal=False, scale=None, window=None, softcap=None, sinks=None):
    """On [position, head, feature]. Query i lines up with key i + shift, and `mask` is [head, query, key]."""
    (queries, heads, width), keys = q.shape, len(k)
    kv_head = torch.arange(heads, device=q.device) // (heads // k.shape[1])
    q, k, v = q.double(), k.double()[:, kv_head], v.double()[:, kv_head]
    logits = torch.einsum("qhd,khd->hqk", q, k) * (width**-0.5 if scale is None else scale)
    if softcap is not None:
        logits = softcap * (logits / softcap).tanh()
    seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
    left, right = window or (None, None)
    if causal:
        seen = seen.tril(shift)
    if right is not None:
        seen = seen.tril(shift + right)
    if left is not None:
        seen = seen.triu(shift - left)
    if mask is not None and mask.dtype == torch.bool:
        seen = seen & mask
    elif mask is not None:
        logits = logits + mask
    logits = logits.masked_fill(~seen, -math.inf)
    sink = logits.new_full((heads,), -math.inf) if sinks is None else sinks.double()
    logits = torch.cat([logits, sink.view(-1, 1, 1).expand(-1, queries, 1)], -1)
    weights = (logits - logits.detach().amax(-1, keepdim=True).clamp(min=-1e300)).exp()
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1)
    return torch.einsum("hqk,khd->qhd", weights[..., :keys], v)


def attention(q, k, v, mask=None, **options):
    masks = [None] * len(q) if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    batches = zip(*[each.transpose(1, 2) for each in (q, k, v)], masks, strict=True)
    return torch.stack([one_sequence(*each[:3], 0, each[3], **options) for each in batches]).transpose(1, 2)


def spans(offsets, rows):
    offsets = offsets.tolist()
    starts = [min(max(each, 0), rows) for each in offsets[:-1]]
    return [slice(start, min(max(end, start), rows)) for start, end in zip(starts, offsets[1:], strict=True)]


def _packed(q, offsets, keys_and_values, v_width, options):
    result = q.new_zeros(*q.shape[:2], v_width, dtype=torch.float64)
    for rows, (k, v) in zip(spans(offsets, len(q)), keys_and_values, strict=True):
        result[rows] = one_sequence(q[rows], k, v, len(k) - len(q[rows]), **options)
    return result


def varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, *hints, **options):
    pairs = [(k[rows], v[rows]) for rows in spans(cu_seqlens_k, len(k))]
    return _packed(q, cu_seqlens_q, pairs, v.shape[-1], options)


def paged_attention(q, k_cache, v_cache, block_table, cu_seqlens_q, seqlens_k, hint, causal=True, **options):
    def gathered(cache, pages, length):
        length = max(length, 0)
        used = pages[: -(-length // cache.shape[1])]
        return cache[used.long().clamp(0, len(cache) - 1)].flatten(0, 1)[:length]

    rows = zip(block_table, seqlens_k.tolist(), strict=True)
    pairs = [(gathered(k_cache, *each), gathered(v_cache, *each)) for each in rows]
    return _packed(q, cu_seqlens_q, pairs, v_cache.shape[-1], options | {"causal": causal})


def of(function, *args, **kwargs):
    """The exact result of one of the three ops."""
    options = {name: each for name, each in kwargs.items() if name not in ("backend", "config")}
    return globals()[function.__name__](*args, **options)
