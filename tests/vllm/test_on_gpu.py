"""Real engines, with the flag and without it. Each engine's scores are held to float32 on its own tokens."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.support import pretrained

pytestmark = [pytest.mark.vllm, pytest.mark.gpu]

# With these the prompts share a prefix, are read in chunks, and repeat themselves for the n-gram drafter.
LENGTHS = (70, 3, 33, 120, 16, 95)
# Groups of 64 divide SmolLM2's 576 columns.
PACKINGS = {"gptq": ("gptq", 64), "awq": ("awq", 64, True), "compressed": ("compressed-tensors", 32)}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = Path(__file__).parents[2] / "benchmarks" / "perplexity.txt"
ATTENTION = ("qkv_linear_into_pages", "paged_attention")
FEATURES = {
    "eager": {"enforce_eager": True},
    "float16": {"dtype": "float16"},
    "chunks": {"max_num_batched_tokens": 32},
    "preemption": {"num_gpu_blocks_override": 20, "enable_prefix_caching": False},
    "speculation": {
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    },
    "fp8-cache": {"kv_cache_dtype": "fp8"},
    "quantised-on-loading": {"quantization": "fp8_per_tensor"},
}


def prompts():
    (tokens,) = importlib.import_module("tests.vllm.checkpoints").prompts(45)
    return [(tokens.tolist()[index % 2 :] * 3)[:length] for index, length in enumerate(LENGTHS)]


@torch.no_grad()
def error_of(result, reference):
    errors = []
    for tokens, steps in zip(result["tokens"], result["scores"], strict=True):
        expected = reference(torch.tensor([tokens[:-1]]), logits_to_keep=len(steps)).logits[0].log_softmax(-1)
        for row, step in zip(expected, steps, strict=True):
            errors.append(torch.tensor([*step.values()]) - row[[*step]])
    return torch.cat(errors).square().mean().sqrt().item()


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def check(folder, reference, options, ops, reloaded=None, texts=None):
    generate = importlib.import_module("tests.vllm.real_engine").generate
    given = texts or prompts(), options, reloaded
    stock, ours = [in_new_process(generate, folder, each, *given) for each in ("stock", "plugin")]
    assert error_of(ours, reference) <= 1.1 * error_of(stock, reference) < 0.5
    # A product may have taken the norm before it, whose back end then comes first.
    natives = {
        op.removeprefix("_rms").lstrip("_") for op, backend in ours["ran"] if backend.endswith("native")
    }
    assert {*ops} <= natives
    assert not [op for op, backend in ours["ran"] if "torch" in backend]
    assert any("fv::" in name for name in ours["kernels"]) and not any(
        "fv::" in name for name in stock["kernels"]
    )
    assert not ours["built_late"]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3-moe", "mistral", "gemma3", "phi3"])
def test_each_family_is_as_right_as_in_stock_vllm(save, tmp_path, family):
    feed_forward = ["router", "moe"] if "moe" in family else ["gated_linear"]
    check(tmp_path, save(family), {}, ["linear", *ATTENTION, *feed_forward])


def test_shared_experts_run_beside_ours_on_their_own_stream(save, tmp_path):
    check(tmp_path, save("llama4"), {}, ["linear", "paged_attention", "extended_moe"])


def test_linear_attention_stays_right(save, tmp_path):
    without_a_build = {"gdn_prefill_backend": "triton"}
    check(tmp_path, save("qwen3-next"), without_a_build, ["linear"])


@pytest.mark.parametrize(("fp8", "op"), [(None, "linear"), ("block", "fp8_linear")])
def test_latent_attention_stays_right(save, tmp_path, fp8, op):
    check(tmp_path, save("deepseek", fp8), {}, [op])


def test_latent_attention_reads_its_packed_weights(save, packing, tmp_path):
    reference = packing.save_packed(tmp_path, save("deepseek"), packing.Packing(*PACKINGS["compressed"]))
    check(tmp_path, reference, {}, ["int4_linear"])


@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
@pytest.mark.parametrize("scheme", ["tensor", "row", "block"])
def test_fp8_checkpoints(save, tmp_path, family, scheme):
    options, op = ({"moe_backend": "triton"}, "fp8_moe") if "moe" in family else ({}, "fp8_gated_linear")
    check(tmp_path, save(family, scheme), options, ["fp8_linear", op])


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature(save, tmp_path, feature):
    check(tmp_path, save("qwen3"), FEATURES[feature], ["linear"])


@pytest.mark.parametrize("fp8", [None, "row"])
def test_captured_graphs_follow_reloaded_weights(save, tmp_path, fp8):
    save("qwen3", fp8)
    check(
        tmp_path,
        save("qwen3", fp8, seed=1, folder=tmp_path / "new"),
        {},
        ["linear"],
        reloaded=tmp_path / "new",
    )


def test_a_sliding_window_in_chunks(save, tmp_path):
    check(tmp_path, save("gemma3"), FEATURES["chunks"], ATTENTION)


@pytest.fixture
def packing():
    return importlib.import_module("tests.vllm.packing")


@pytest.mark.parametrize("kind", PACKINGS)
@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe"])
def test_packed_checkpoints(save, packing, tmp_path, family, kind):
    reference = packing.save_packed(tmp_path, save(family), packing.Packing(*PACKINGS[kind]))
    check(tmp_path, reference, {}, ["int4_moe" if "moe" in family else "int4_linear"])


@pytest.mark.parametrize("op", ["mxfp4_extended_moe", "extended_moe"])
def test_gpt_oss(save, packing, tmp_path, op):
    reference = packing.save_mxfp4(tmp_path, save("gpt-oss")) if "mxfp4" in op else save("gpt-oss")
    check(tmp_path, reference, {}, ["router", op])


@pytest.fixture
def smollm(tmp_path):
    """In float32, and saved in bfloat16."""
    kind = importlib.import_module("transformers").AutoModelForCausalLM
    pretrained(kind, SMOLLM, dtype=torch.bfloat16).save_pretrained(tmp_path)
    return kind.from_pretrained(tmp_path, dtype=torch.float32)


@pytest.fixture
def texts():
    """A trained model's error varies by a third between prompts of nonsense, so it gets many, of prose."""
    tokenizer = pretrained(importlib.import_module("transformers").AutoTokenizer, SMOLLM)
    tokens = tokenizer(PROSE.read_text(encoding="utf-8")).input_ids
    return [tokens[40 * index :][: 36 + index] for index in range(40)]


@pytest.mark.download
def test_real_weights(smollm, texts, tmp_path):
    check(tmp_path, smollm, {}, ["linear", *ATTENTION, "gated_linear"], texts=texts)


@pytest.mark.download
@pytest.mark.parametrize("feature", ["eager", "chunks", "preemption", "speculation"])
def test_real_weights_under_each_feature(smollm, texts, tmp_path, feature):
    check(tmp_path, smollm, FEATURES[feature], ["linear", "paged_attention"], texts=texts)


@pytest.mark.download
def test_real_weights_after_a_reload(smollm, texts, tmp_path):
    type(smollm)(smollm.config).bfloat16().save_pretrained(tmp_path / "untrained")
    check(tmp_path / "untrained", smollm, {}, ["linear", *ATTENTION], reloaded=tmp_path, texts=texts)


@pytest.mark.download
@pytest.mark.parametrize("kind", PACKINGS)
def test_real_weights_in_four_bits(smollm, texts, packing, tmp_path, kind):
    reference = packing.save_packed(tmp_path / "packed", smollm, packing.Packing(*PACKINGS[kind]))
    check(tmp_path / "packed", reference, {}, ["int4_linear", "int4_gated_linear"], texts=texts)
