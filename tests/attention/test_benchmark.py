"""The suite's cases and FlashAttention-3's calls, as far as they can be checked with no GPU and no vLLM."""

import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks import attention_cases, attention_peers
from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools.workloads import problem_of, tensor_maker
from tests.attention import oracle
from tests.support import H100


def test_our_kernel_takes_every_case():
    for case in attention_cases.CASES:
        sample, _ = case.make_inputs(tensor_maker(torch.bfloat16, "meta"))
        case.op.check(*sum(bind(case.op, *sample.args, **sample.kwargs), ()))
        assert case.op.implementation("triton").decline(problem_of(case.op, sample, H100)) is None


def flash_attn_varlen_func(
    q, k, v, *, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, softmax_scale,
    causal, window_size, softcap, block_table=None, scheduler_metadata=None, fa_version, s_aux,
):  # fmt: skip
    """With the names and meanings that vLLM 0.26 and 0.36 have."""
    window = [None if side == -1 else side for side in window_size]
    options = {"causal": causal, "scale": softmax_scale, "window": window, "softcap": softcap or None}
    if block_table is None:
        return oracle.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, sinks=s_aux, **options)
    return oracle.paged_attention(q, k, v, block_table, cu_seqlens_q, seqused_k, 0, sinks=s_aux, **options)


@pytest.mark.parametrize(
    "case",
    [
        attention_cases.attention_case("dense", (2, 4, 9, 8), causal=True, kv_heads=2, by_token=True),
        attention_cases.packed_case("varlen", [9, 5], [9, 5], (4, 2), 8, paged=False, window=3),
        attention_cases.packed_case("paged", [2, 1], [40, 17], (4, 2), 8, window=20),
    ],
    ids=lambda case: case.name,
)
def test_flash_attention_is_asked_for_the_same_function(case, monkeypatch):
    def is_supported(version):
        torch.backends.cuda.enable_cudnn_sdp(False)  # as loading vLLM's platform does
        return version == 3

    module = SimpleNamespace(
        flash_attn_varlen_func=flash_attn_varlen_func,
        is_fa_version_supported=is_supported,
        get_scheduler_metadata=lambda **sizes: None,
    )
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", module)
    sample, _ = case.make_inputs(tensor_maker(torch.float32, "cpu"))
    arguments = sum(bind(case.op, *sample.args, **sample.kwargs), ())
    *_, finder = attention_peers.FINDERS[case.op.name].values()
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    result = finder(case.op, *arguments)(*arguments)
    torch.testing.assert_close(result.float(), case.op.function(*sample.args, **sample.kwargs))
    assert torch.backends.cuda.cudnn_sdp_enabled() == was_enabled
