"""The first layers of a real Llama, on padded batches."""

from collections import Counter

import pytest
import torch
import transformers as hf

from fused_vendor.compile import backend
from tests.compile.support import QUICK, compiled, reported, rewritten
from tests.support import pretrained

NAME, LAYERS = "HuggingFaceTB/SmolLM2-135M", 3  # each of its 30 layers would be traced alike
TEXTS = ["The fastest way to multiply two matrices is", "Hello", "A kernel that reads its input once will"]
LAYER = {
    "attention + grouped heads": 1,
    "gated_linear + silu": 1,
    "linear + residual": 2,
    "rms_norm": 2,
}

pytestmark = [pytest.mark.download, pytest.mark.xdist_group("smollm")]


@pytest.fixture(scope="module")
def model():
    return pretrained(hf.AutoModelForCausalLM, NAME, dtype=torch.float32, num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def batch():
    tokenizer = pretrained(hf.AutoTokenizer, NAME, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer(TEXTS, padding=True, return_tensors="pt")


@torch.no_grad()
def test_logits_agree_with_each_layer_compiled(model, batch, monkeypatch):
    def logits():
        return model(**batch, use_cache=False).logits[batch.attention_mask.bool()]

    expected = logits()
    for layer in model.model.layers:
        monkeypatch.setattr(layer, "forward", compiled(layer.forward))
    with reported() as outcomes:
        torch.testing.assert_close(logits(), expected, rtol=1e-5, atol=5e-4)
    assert rewritten(outcomes) == LAYER | {"qkv + rotary": 1}


def test_generate_with_a_static_cache_gives_the_same_tokens(model, batch):
    settings = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    config = hf.CompileConfig(backend=backend, mode=None, options=QUICK, fullgraph=True)
    config._compile_all_devices = True  # transformers otherwise compiles only on a GPU
    with reported() as outcomes:
        tokens = model.generate(**batch, **settings, cache_implementation="static", compile_config=config)
    assert torch.equal(tokens, model.generate(**batch, **settings))
    extra = {"linear": 1, "rms_norm": 1, "qkv + rotary + cache": LAYERS, "linear + rms_norm": 1}
    assert rewritten(outcomes) == Counter({what: LAYERS * n for what, n in LAYER.items()}) + Counter(extra)
