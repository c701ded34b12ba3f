"""Plain torch for those of vLLM's GPU kernels that the tiny models call."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.activation import SiluAndMul, SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.v1.attention.backends import flash_attn

FP8 = torch.float8_e4m3fn
GPT_OSS_GATE = SimpleNamespace(alpha=1.702, limit=7.0)


def kernel(name):
    return lambda function: torch.library.impl(name, "cpu", function)


@kernel("_C_cache_ops::reshape_and_cache_flash")
def _(key, value, key_cache, value_cache, slots, *_):
    real = (slots >= 0).nonzero()[:, 0]
    for rows, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[real] // cache.shape[1], slots[real] % cache.shape[1]] = rows[real]


@kernel("_moe_C::topk_softmax")
def _(weights, ids, _, logits, renormalize, *__):
    best = logits.float().softmax(-1).topk(ids.shape[-1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)


def own_embeddings(out, ids, weight, start, end, *_):
    is_own = (ids >= start) & (ids < end)
    out.copy_(weight[(ids - start) * is_own] * is_own[:, None])


if hasattr(torch.ops._C, "vocab_parallel_embedding"):  # from 0.36 on
    kernel("_C::vocab_parallel_embedding")(own_embeddings)


def spread(scale, shape):
    scale = scale.reshape(1, 1) if scale.numel() == 1 else scale
    for dim, size in enumerate(shape):
        scale = scale.repeat_interleave(size // scale.shape[dim], dim)
    return scale


@kernel("_C::cutlass_scaled_mm")
def _(out, a, b, a_scales, b_scales, bias):
    b_scales = b_scales.reshape(1, -1) if b_scales.numel() == b.shape[1] else b_scales
    product = (a.float() * spread(a_scales, a.shape)) @ (b.float() * spread(b_scales, b.shape))
    out.copy_(product if bias is None else product + bias)


@kernel("_C::static_scaled_fp8_quant")
def _(result, values, scale, *_):
    result.copy_((values.float() / scale).clamp(-448, 448))


@kernel("_C::dynamic_scaled_fp8_quant")
def _(result, values, scale):
    result.copy_((values.float() / scale.copy_(values.abs().max().float() / 448)).clamp(-448, 448))


def attend(
    *, q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, window_size, s_aux=None, **options
):
    for index, (length, pages) in enumerate(zip(seqused_k.tolist(), block_table, strict=True)):
        rows = slice(*cu_seqlens_q[index : index + 2].tolist())
        queries, keys, values = q[rows], *[each[pages].flatten(0, 1)[:length] for each in (k, v)]
        age = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)
        mask = (age >= 0) & (age <= (window_size[0] if window_size[0] >= 0 else length))
        keys, values = [
            each.float().repeat_interleave(q.shape[1] // k.shape[2], 1) for each in (keys, values)
        ]
        logits = torch.einsum("qhd,khd->hqk", queries.float(), keys) * softmax_scale
        if cap := options.get("softcap"):
            logits = (logits / cap).tanh() * cap
        sinks = torch.full((q.shape[1],), -torch.inf) if s_aux is None else s_aux.float()
        logits = torch.cat([logits.where(mask, -torch.inf), sinks.view(-1, 1, 1).expand(-1, len(age), 1)], -1)
        out[rows] = torch.einsum("hqk,khd->qhd", logits.softmax(-1)[..., :-1], values)


def experts(self, hidden_states, w1, w2, topk_weights, topk_ids, activation, *_, **options):
    """As vLLM's Triton kernels, which round after each step. In FP8 they also quantise x."""
    settings = self.fused_experts.quant_config

    def product(x, weights, scales, biases, number):
        if weights.dtype != FP8:
            return F.linear(x, weights[number], None if biases is None else biases[number])
        groups = x.float().unflatten(-1, (-1, 128 if settings.block_shape else x.shape[-1]))
        step = groups.abs().amax(-1, keepdim=True) / 448
        rounded = ((groups / step).to(FP8).float() * step).flatten(-2)
        return F.linear(rounded, weights[number].float() * spread(scales[number], weights.shape[1:])).to(
            x.dtype
        )

    if options.get("apply_router_weight_on_input"):  # each token has one expert then
        hidden_states = hidden_states * topk_weights.to(hidden_states.dtype)
        topk_weights = torch.ones_like(topk_weights)
    total = 0
    for number in range(len(w1)):
        both = product(hidden_states, w1, settings.w1_scale, settings.w1_bias, number)
        gated = SwigluOAIAndMul if activation.value == "swigluoai" else SiluAndMul
        hidden = gated.forward_native(*[GPT_OSS_GATE] * (gated is SwigluOAIAndMul), both)
        share = topk_weights.where(topk_ids == number, 0).sum(-1, keepdim=True)
        total = total + share * product(hidden, w2, settings.w2_scale, settings.w2_bias, number)
    return total.to(hidden_states.dtype)


flash_attn.flash_attn_varlen_func = attend
modular_kernel.FusedMoEKernel.apply = experts

SEEN = []


@torch.library.custom_op("tests::attention", mutates_args=["output"])
def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, output: torch.Tensor) -> None:
    """Notes its operands. vLLM's own would need a whole model."""
    SEEN.append([each.clone() for each in (query, key, value)])
