"""`optimize` on today's architectures, none of which it knows by name, and what it reports."""

import pickle
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fused_vendor as fv
from tests.compile import zoo
from tests.compile.test_models import EXPECTED, FURTHER, PATCHES

# They differ from the others in their weights' sizes or in a setting, and not in their blocks' code.
LIKE_ANOTHER = ("llama-eager-attention", "mistral", "qwen2", "gemma2", "clip", "sd3")


@torch.no_grad()
@pytest.mark.parametrize("name", [each for each in zoo.BUILDERS if each not in LIKE_ANOTHER])
def test_it_makes_the_rewrites_that_the_compile_back_end_does(name, calls):
    model, inputs = zoo.build(name)
    expected = tree_leaves(model(**inputs))[0]
    report = fv.optimize(model)
    torch.testing.assert_close(tree_leaves(model(**inputs))[0], expected, rtol=2e-5, atol=2e-5)
    ran, wanted = Counter(op for op, _, _ in calls), Counter(EXPECTED[name])
    assert not report.skipped
    assert ran["gated_linear"] == sum(count for what, count in wanted.items() if "gated" in what)
    residuals = sum(count for what, count in wanted.items() if "residual" in what)
    assert sum("residual" in given for _, _, given in calls) == residuals
    norms_in_qkv = 2 * sum("q_norm" in given for _, _, given in calls)
    norms_in_rotary = sum(op == "_normed_rotary" and "weight" in given for op, _, given in calls)
    assert ran["rms_norm"] + norms_in_qkv + norms_in_rotary == wanted["rms_norm"]
    assert ran["layer_norm"] + ran["_modulated_norm"] == wanted["layer_norm"]
    activations = Counter(what.split(" + ")[-1] for what in wanted.elements() if "lu" in what.split()[-1])
    assert Counter(activation for _, activation, _ in calls if activation) == activations
    # Its heads of 8 features are too narrow for the steps to join the launch, so they are ops of their own.
    further = FURTHER.get(name, {})
    is_partial = name in ("phi3", "gpt-neox")  # they read from a table's shape how many features to turn
    assert is_partial or bool(ran["_rotary"] + ran["_normed_rotary"]) == any(
        "rotary" in what for what in further
    )
    is_packed = name in ("phi3", "modernbert")  # their q, k and v are one product already
    assert bool(ran["_qkv_linear"]) == (any("qkv" in what for what in further) and not is_packed)
    assert (PATCHES in str(report)) == (PATCHES in wanted)


def test_the_report_speaks_before_the_first_call_and_groups_the_rest():
    with torch.device("meta"):
        model = zoo.transformer("llama", "AutoModelForCausalLM", num_key_value_heads=8).eval()
    model.model.layers[3].mlp.register_forward_hook(lambda *_: None)
    report = fv.optimize(model)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    bare = ("lm_head", ".3.mlp.down_proj", ".3.self_attn.o_proj")
    total, fused = (
        sum(each.weight.numel() for name, each in layers.items() if not name.endswith(ends))
        for ends in ((), bare)
    )
    assert report.share == fused / total
    assert report.fused["model.layers.0.self_attn.q_proj"] == "qkv + rotary"
    text = str(report)
    assert text.startswith(f"{fused / total:.1%} of the linear weights")
    assert "model.layers.3.self_attn.o_proj: mlp is in the way: it has hooks" in text
    assert len(text.splitlines()) < 20
    assert str(pickle.loads(pickle.dumps(report))) == text


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, pair):
        return self.fc(pair["first"]) + pair["second"]


@torch.no_grad()
def test_the_report_follows_real_calls_where_it_could_not_guess():
    model = Unusual().eval()
    report = fv.optimize(model)
    assert report.share == 0 and "print this again after the model's first call" in str(report)
    model({"first": torch.ones(2, 8), "second": torch.ones(2, 8)})
    assert (report.share, report.fused) == (1, {"fc": "linear + residual"})


def test_a_plain_linear_layer_is_no_part_of_the_share():
    report = fv.optimize(nn.Linear(8, 8))
    assert (report.share, report.fused) == (0, {"": "linear"})


def test_training_mode_is_mentioned_only_if_a_fusion_waits_for_it():
    model, _ = zoo.build("gpt2")
    wrapper = nn.Sequential(model)  # as sentence-transformers leaves its own
    assert not fv.optimize(wrapper).in_training_mode
    report = fv.optimize(wrapper.train())
    assert report.fused["0.h.0.mlp.c_proj"] == "linear + residual" and "training mode" in str(report)
    assert all(each.training for each in wrapper.modules())
