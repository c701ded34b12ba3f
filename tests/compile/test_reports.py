"""What the user is told of the work that is left."""

import types
import warnings

import pytest
import torch
import torch.nn.functional as F

import fused_vendor as fv
from fused_vendor.backends.native import Native
from fused_vendor.core.device import KNOWN_GPUS
from fused_vendor.policy import rewrites
from tests.compile import zoo
from tests.compile.support import compiled, only_rewritten
from tests.compile.test_effects import doubles
from tests.models.test_experts import build
from tests.support import H100

A100 = KNOWN_GPUS["sm_80"]
pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize(
    ("device", "dtype", "needs_grad", "force", "reason"),
    [
        (A100, torch.bfloat16, False, False, "no file to keep its outcome in"),
        (H100, torch.float32, False, False, "only in 16 bits"),
        (H100, torch.bfloat16, True, False, "needs gradients"),
        (H100, torch.bfloat16, False, False, None),
        (A100, torch.float32, False, True, None),
    ],
)
def test_a_back_end_that_can_rewrite_nothing_says_why_once(
    device, dtype, needs_grad, force, reason, monkeypatch
):
    def two_graphs(x, w):
        hidden = F.linear(x, w).relu()
        torch._dynamo.graph_break()
        return F.silu(F.linear(hidden, w))

    monkeypatch.setattr(rewrites, "facts_of", lambda _: device)
    monkeypatch.setattr(Native, "missing_tool", lambda _: None)
    ours = compiled(two_graphs, {"fused_vendor.force": force}, fullgraph=False)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        ours(*torch.randn(2, 32, 32, dtype=dtype, requires_grad=needs_grad))
    told = [str(each.message) for each in warned if "fused_vendor" in str(each.message)]
    assert [reason in each for each in told] == [True] * bool(reason)


def gpt_oss():
    return build("gpt_oss", num_local_experts=4, head_dim=8).bfloat16()


@torch.no_grad()
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_the_back_end_names_attention_and_experts_that_no_pattern_fits(implementation):
    model = gpt_oss()
    model.set_experts_implementation(implementation)
    ours, outcomes = only_rewritten(model)
    ours(**zoo.padded_tokens(), use_cache=False)
    left = [(each.module, each.what) for each in outcomes if each.is_unfamiliar]
    assert left == [("model.layers.0.self_attn", "attention"), ("model.layers.0.mlp.experts", "moe")]


def test_it_names_another_librarys_operator_and_no_bare_softmax():
    ours, outcomes = only_rewritten(lambda x: doubles(x) or x.softmax(-1))
    ours(torch.ones(2, 3, 4))
    assert [each.what for each in outcomes] == ["fused_vendor_tests.doubles.default"]


@torch.no_grad()
def test_optimize_names_packed_experts_and_attention_with_sinks():
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    model = gpt_oss()
    mlp = model.model.layers[0].mlp
    mlp.experts = Mxfp4GptOssExperts(model.config).eval()
    # As transformers leaves it after loading. Its kernels need a GPU.
    for name, shape in (("gate_up_proj", (4, 32, 96)), ("down_proj", (4, 48, 32))):
        delattr(mlp.experts, name)
        setattr(mlp.experts, name, types.SimpleNamespace(shape=torch.Size(shape)))
    mlp.forward = lambda x: (x, None)
    report = fv.optimize(model, force=True)
    model(**zoo.padded_tokens(), use_cache=False)
    assert "packed" in report.skipped["model.layers.0.mlp.experts"]
    assert "layers.0.self_attn: attention: it has more steps" in str(report)
    assert "mlp.experts" in str(report).splitlines()[1]  # the largest share of the weights


@torch.no_grad()
def test_optimize_says_that_wans_float32_gates_are_fused():
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    block = WanTransformerBlock(32, 48, 2).bfloat16().eval()
    x, text, gates = [torch.randn(1, length, 32).bfloat16() for length in (8, 5, 6)]
    report = fv.optimize(block, force=True)
    block(x, text, gates, None)
    for layer in ("attn1.to_out.0", "ffn.net.2"):
        assert report.fused[layer] == "linear + scale + residual"
