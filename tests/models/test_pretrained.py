"""Real weights from Hugging Face, before and after, on padded batches."""

import pytest
import torch
import transformers as hf

import fused_vendor as fv
from tests.support import pretrained

pytestmark = pytest.mark.download


TEXTS = ["The fastest way to multiply two matrices is", "Hello", "A kernel that reads its input once will"]


@torch.no_grad()
def test_distilgpt2_gives_the_same_logits_and_greedy_tokens(calls):
    tokenizer = pretrained(hf.AutoTokenizer, "distilbert/distilgpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = pretrained(hf.AutoModelForCausalLM, "distilbert/distilgpt2")
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")

    def answers():
        tokens = model.generate(
            **batch, max_new_tokens=16, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        return model(**batch).logits[batch.attention_mask.bool()], tokens

    logits, tokens = answers()
    assert not fv.optimize(model).skipped
    fused_logits, fused_tokens = answers()
    assert torch.equal(fused_tokens, tokens)
    torch.testing.assert_close(fused_logits, logits, rtol=1e-5, atol=5e-4)
    assert {activation for _, activation, _ in calls} == {None, "gelu_tanh"}


@torch.no_grad()
def test_minilm_gives_the_same_embeddings(calls):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = pretrained(hf.AutoModel, name)
    batch = pretrained(hf.AutoTokenizer, name)(TEXTS, padding=True, return_tensors="pt")
    expected = model(**batch).last_hidden_state
    assert not fv.optimize(model).skipped
    torch.testing.assert_close(model(**batch).last_hidden_state, expected, rtol=1e-5, atol=1e-5)
    assert [activation for _, activation, _ in calls if activation] == ["gelu"] * 6
