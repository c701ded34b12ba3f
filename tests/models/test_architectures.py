"""`optimize` on today's architectures, none of which it knows by name, and what it reports."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fused_vendor as fv
from fused_vendor.models import kinds
from tests.compile import zoo
from tests.compile.test_models import EXPECTED, PATCHES


def name_in_compiled_reports(op, activation, given):
    steps = [activation, "output_scale" in given and "scale", "residual" in given and "residual"]
    return " + ".join([op, *filter(None, steps)])


@torch.no_grad()
@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_it_fuses_each_norm_and_epilogue_that_the_compile_back_end_does(name, calls):
    model, inputs = zoo.build(name)
    expected = tree_leaves(model(**inputs))[0]
    report = fv.optimize(model)
    torch.testing.assert_close(tree_leaves(model(**inputs))[0], expected, rtol=2e-5, atol=2e-5)
    ran = [name_in_compiled_reports(*call) for call in calls]
    wanted = {
        what: count for what, count in EXPECTED[name].items() if "attention" not in what and what != PATCHES
    }
    assert {what: ran.count(what) for what in ran if what not in ("linear", "_rotary")} == wanted
    assert not report.skipped


def test_the_share_counts_weights_with_an_epilogue_and_the_rest_is_grouped():
    with torch.device("meta"):
        model = zoo.transformer("llama", "AutoModelForCausalLM", num_key_value_heads=8).eval()
    model.model.layers[3].mlp.register_forward_hook(lambda *_: None)
    report = fv.optimize(model)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    bare = ("q_proj", "k_proj", "v_proj", "lm_head", ".3.mlp.down_proj")
    total, fused = (
        sum(each.weight.numel() for name, each in layers.items() if not name.endswith(ends))
        for ends in ((), bare)
    )
    assert report.share == fused / total
    text = str(report)
    assert text.startswith(f"{fused / total:.1%} of the linear weights")
    assert "model.layers.3.mlp.down_proj: mlp is in the way: it has hooks" in text
    assert len(text.splitlines()) < 16


def test_a_plain_linear_layer_is_no_part_of_the_share():
    report = fv.optimize(nn.Linear(8, 8))
    assert (report.share, report.fused) == (0, {"": "linear"})


def test_training_mode_is_mentioned_only_if_a_fusion_waits_for_it():
    model, _ = zoo.build("gpt2")
    wrapper = nn.Sequential(model)  # as sentence-transformers leaves its own
    assert "training mode" not in str(fv.optimize(wrapper))
    report = fv.optimize(wrapper.train())
    assert "0.h.0" in report.fused and "training mode" in str(report)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.SiLU(inplace=True), "silu"),
        (nn.ReLU6(), None),
        (nn.LeakyReLU(0.0), None),
    ],
)
def test_an_activation_is_known_by_its_trace(module, name):
    assert kinds.activation_of(module) == name
