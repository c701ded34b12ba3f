"""Real engines, with the flag and without it. Each engine's scores are held to float32 on its own tokens."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.support import pretrained

pytestmark = [pytest.mark.vllm, pytest.mark.gpu]

# With these the prompts share a prefix, are read in chunks, and repeat themselves for the n-gram drafter.
LENGTHS = (70, 3, 33, 120, 16, 95)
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
        expected = reference(torch.tensor([tokens[:-1]])).logits[0, -len(steps) :].log_softmax(-1)
        for row, step in zip(expected, steps, strict=True):
            errors.append(torch.tensor([*step.values()]) - row[[*step]])
    return torch.cat(errors).square().mean().sqrt().item()


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def check(folder, reference, options, ops, side="plugin", reloaded=None):
    generate = importlib.import_module("tests.vllm.real_engine").generate
    stock, ours = [
        in_new_process(generate, folder, each, prompts(), options, reloaded) for each in ("stock", side)
    ]
    assert error_of(ours, reference) <= 1.1 * error_of(stock, reference) < 0.5
    assert {(op, "native") for op in ops} <= ours["ran"]
    assert not [op for op, backend in ours["ran"] if backend == "torch"]
    assert any("fv::" in name for name in ours["kernels"]) and not any(
        "fv::" in name for name in stock["kernels"]
    )
    assert not ours["built_late"]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3-moe", "mistral", "gemma3", "phi3"])
def test_each_family_is_as_right_as_in_stock_vllm(save, tmp_path, family):
    check(tmp_path, save(family), {}, ["linear", "_qkv_linear", "moe" if "moe" in family else "gated_linear"])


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


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_native_attention(save, tmp_path, family):
    check(tmp_path, save(family), FEATURES["chunks"], ["paged_attention"], "native")


@pytest.mark.download
def test_real_weights(tmp_path):
    kind = importlib.import_module("transformers").AutoModelForCausalLM
    model = pretrained(kind, "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    reference = kind.from_pretrained(tmp_path, dtype=torch.float32)
    check(tmp_path, reference, {}, ["linear", "_qkv_linear", "gated_linear"])
