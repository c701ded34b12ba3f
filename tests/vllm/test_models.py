"""Whole models in vLLM's own layers and graphs, with and without the flag, against transformers in float32.

On the CPU our ops run as plain torch. So these show that the right ops get the right operands.
"""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from fused_vendor.ops.linear import LINEAR
from fused_vendor.runtime import torch_ops
from tests.support import ROOT

pytestmark = pytest.mark.vllm

# Of two layers. The norm after the embedding stays vLLM's, and the last has no product to join.
DENSE = {"paged_attention": 2, "linear + residual": 4, "rms_gated_linear": 2, "rms_norm": 1, "linear": 1}
MIXTURE = {"paged_attention": 2, "linear + residual": 2, "rms_router": 2, "rms_norm": 1, "linear": 1}
# Its q and k go through steps that we do not join, and its shared experts run outside the graph.
LLAMA4 = {"paged_attention": 2, "linear + residual": 2, "rms_norm": 2, "extended_moe": 2, "linear": 7}
TURNED, NORMED = "qkv_linear_into_pages + cos", "qkv_linear_into_pages + q_norm + cos"


def dense(qkv):
    return DENSE | {qkv: 1, f"rms_{qkv}": 1}


def mixture(qkv, experts="moe"):
    return MIXTURE | {qkv: 1, f"rms_{qkv}": 1, f"{experts} + residual": 2}


def in_format(format, calls):
    """All products but the head. FP8 has no q/k/v op of its own."""
    products = r"(gated_linear|linear \+|qkv_linear)" if format != "fp8" else r"(gated_linear|linear \+)"
    return {re.sub(products, rf"{format}_\1", name): count for name, count in calls.items()}


def compared(engines, folder, reference, stock=None, **options):
    """Gives the engine with the flag, which must be as near to the reference as one without it."""
    stock = engines.Engine(folder, flag=False, **options | {"compilation": stock or engines.EAGER})
    theirs = engines.error_of(stock.log_probabilities(), reference)
    ours = engines.Engine(folder, **options)
    assert engines.error_of(ours.log_probabilities(), reference) <= 1.1 * theirs
    assert theirs < (0.15 if ours.config.quant_config else 0.02)  # or the test's own stand-ins are wrong
    assert not stock.calls
    assert bytes_of(ours.model) == bytes_of(stock.model)
    return ours


def bytes_of(model, buffers=True):
    held = [*model.parameters(), *(model.buffers() if buffers else ())]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in held}.values())


@pytest.mark.parametrize(
    ("family", "fp8", "calls"),
    [
        ("llama", None, dense(TURNED)),
        ("qwen2", None, dense(TURNED)),
        ("qwen3", None, dense(NORMED)),
        ("phi3", None, dense(TURNED)),
        ("gemma3", None, {NORMED: 2, "paged_attention": 2, "gated_linear": 2, "linear": 5}),
        ("gemma2", None, {TURNED: 2, "paged_attention": 2, "gated_linear": 2, "linear": 5}),
        ("qwen3-moe", None, mixture(NORMED)),
        ("mixtral", None, mixture(TURNED)),
        ("llama4", None, LLAMA4),
        ("llama", "tensor", in_format("fp8", dense(TURNED))),
        ("qwen3", "row", in_format("fp8", dense(NORMED))),
        ("qwen3", "block", in_format("fp8", DENSE) | {"fp8_linear": 1, "rms_fp8_linear": 1}),
    ],
    ids=lambda each: "" if isinstance(each, dict) else each or "16",
)
def test_a_traced_model_is_joined_and_right(engines, save, tmp_path, family, fp8, calls):
    assert compared(engines, tmp_path, save(family, fp8)).calls == calls


@pytest.mark.parametrize(
    ("family", "fp8", "options", "calls"),
    [
        ("mistral", None, {"dtype": "float16"}, {"linear": 9}),
        ("qwen3", None, {"quantization": "fp8_per_tensor"}, {"fp8_linear": 8, "linear": 1}),
        *[
            ("qwen3-moe", each, {"moe_backend": "triton"}, {"fp8_linear": 4, "fp8_moe": 2, "linear": 1})
            for each in ("tensor", "row", "block")
        ],
    ],
    ids=["float16", "quantised-on-loading", "experts-tensor", "experts-row", "experts-block"],
)
def test_with_no_graph_the_layers_are_taken(engines, save, tmp_path, log, family, fp8, options, calls):
    engine = compared(engines, tmp_path, save(family, fp8), compilation=engines.EAGER, **options)
    assert engine.calls == calls | {"paged_attention": 2}
    assert "only in a graph that vLLM compiles" in log()


@pytest.mark.parametrize(("family", "fp8"), [("qwen3", "row"), ("qwen3-moe", None), ("qwen3-moe", "block")])
def test_reloaded_weights_are_used(engines, save, tmp_path, family, fp8):
    save(family, fp8)
    engine = engines.Engine(tmp_path, compilation=engines.EAGER if fp8 == "block" else engines.TRACED)
    before = engine.log_probabilities()
    reference = save(family, fp8, seed=1, folder=tmp_path / "new")
    engine.reload(tmp_path / "new")
    assert engines.error_of(engine.log_probabilities(), reference) < (0.15 if fp8 else 0.02)
    assert engines.error_of(before, reference) > 1
    assert engine.calls.total() >= 7


def test_rotary_tables_with_an_axis_for_the_heads_are_joined(engines, save, tmp_path, log):
    """ERNIE's code in transformers makes them so, and vLLM runs that code from 0.36 on."""
    reference = save("ernie")
    reference.model.do_not_compile = True  # vLLM may wrap this class, and then reads that
    calls = compared(engines, tmp_path, reference).calls
    assert calls[TURNED] + calls[f"rms_{TURNED}"] == 2, log()


def test_attention_that_is_no_submodule_is_taken_and_warmed_up(engines, save, tmp_path, log):
    reference = save("smollm3")
    reference.model.do_not_compile = True  # vLLM is about to wrap this class, and then reads that
    engine = compared(engines, tmp_path, reference, model_impl="transformers")
    assert engine.calls["paged_attention"] == 2 and "attention (2)" in log()
    with mock.patch("fused_vendor.integrations.vllm.attention.paged_attention") as attend:
        engine.warm_up()
    assert attend.called


def test_the_cache_write_of_a_layer_that_we_do_not_know_is_left(engines, save, tmp_path, log):
    lacking = AttributeError("no dcp_world_size")
    with mock.patch("fused_vendor.integrations.vllm.attention.check_plain", side_effect=lacking):
        engine = compared(engines, tmp_path, save("qwen3"))
    assert not [name for name in engine.calls if "page" in name]
    assert "the write into the cache (2), because this vLLM's layer is not as we know it" in log()


def test_warming_attention_up_leaves_the_cache_alone(engines, save, tmp_path):
    engine = compared(engines, tmp_path, save("gemma3"), compilation=engines.EAGER)
    assert engine.calls["paged_attention"] == 2
    caches = [each.kv_cache.clone() for each in engine.layers]
    engine.warm_up()
    torch.testing.assert_close([each.kv_cache for each in engine.layers], caches, equal_nan=True)


def test_padding_writes_nowhere_in_the_cache(engines, save, tmp_path):
    engine = compared(engines, tmp_path, save("qwen3"))
    for layer in engine.layers:
        assert layer.kv_cache[:, 0, :, 0].isfinite().sum() == sum(map(len, engines.PROMPTS))


@pytest.mark.parametrize("family", ["qwen3", "gpt-oss"])
def test_all_layers_share_one_lookup_of_the_rotary_tables(engines, save, tmp_path, family):
    save(family)
    engine = engines.Engine(tmp_path)
    engine.log_probabilities()
    with torch.profiler.profile() as profile:
        engine.log_probabilities()
    assert [each.name for each in profile.events()].count("aten::stack") == len(engines.STEPS)


def test_two_ranks_keep_a_residual_after_the_all_reduce_and_take_packed_shards(engines, save, tmp_path):
    from tests.vllm.packing import Packing, save_packed

    reference, folder = save("qwen3"), tmp_path / "packed"
    in_four_bits = save_packed(folder, save("qwen3-moe", folder=folder), Packing("awq", has_zeros=True))
    subprocess.run(
        [sys.executable, "-m", "tests.vllm.two_ranks", tmp_path], cwd=ROOT, check=True, timeout=900
    )
    for rank in range(2):
        stock, ours, calls, packed, packed_calls = torch.load(tmp_path / f"rank{rank}.pt")
        assert engines.error_of(ours, reference) <= 1.1 * engines.error_of(stock, reference) < 0.025
        assert calls == {NORMED: 2, "paged_attention": 2, "gated_linear": 2, "linear": 5}
        assert engines.error_of(packed, in_four_bits) < 0.02
        assert (packed_calls["int4_linear"], packed_calls["int4_moe"]) == (4, 2)


@pytest.mark.skipif(
    not os.environ.get("VLLM_WITH_INDUCTOR"), reason="takes minutes: set VLLM_WITH_INDUCTOR=1"
)
@pytest.mark.parametrize(("family", "fp8"), [("qwen3", None), ("llama", "row"), ("qwen3-moe", None)])
def test_inductor_compiles_the_joined_graph_and_the_cache_serves_it(engines, save, tmp_path, family, fp8):
    reference, results = save(family, fp8), []
    torch_ops._key_compile_caches(LINEAR)  # as the first trace will, and 0.36 has that setting in its key
    for _ in range(2):
        torch.compiler.reset()
        engine = engines.Engine(tmp_path, compilation={"mode": 3, "backend": "inductor"})
        results.append(engine.log_probabilities())
        plain = (mixture if "moe" in family else dense)(NORMED)
        assert engine.calls == (in_format("fp8", dense(TURNED)) if fp8 else plain)
    assert torch.equal(*results) and engines.error_of(results[0], reference) < (0.15 if fp8 else 0.02)
    assert fp8 or engine.model.model.was_aot_compile_fn_loaded_from_disk
