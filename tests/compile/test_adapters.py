"""A layer with an unmerged LoRA keeps its fusions."""

import copy

import peft
import pytest
import torch
from peft.utils import hotswap
from torch import nn

import fused_vendor as fv
from fused_vendor.policy import rewrites
from tests.compile.support import only_rewritten, rewritten
from tests.models import zoo
from tests.programs.counting import fused_calls, plans_run
from tests.support import GPU

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


def lora(**settings):
    usual = {"r": 4, "lora_alpha": 7, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**usual | settings)


def adapted_mlp(dtype=torch.float32, **settings):
    return peft.get_peft_model(Mlp().to(dtype), lora(target_modules=["up", "down"], **settings)).eval()


FUSED_MLP = {"linear + adapter + gelu": 1, "linear + adapter + residual": 1}


def with_steps(outcomes):
    return {what: count for what, count in rewritten(outcomes).items() if what.count("+") > 1}


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        pytest.param("all-linear", {"_adapted_qkv_linear", "_adapted_linear"}, marks=pytest.mark.thorough),
        (["v_proj", "up_proj"], {"_adapted_qkv_linear", "_adapted_gated_linear", "linear"}),
    ],
    ids=["all", "some"],
)
@torch.no_grad()
def test_optimize_fuses_a_decoder_and_follows_its_adapters(targets, expected):
    model, inputs = zoo.build("llama")
    model = peft.get_peft_model(model, lora(target_modules=targets, lora_dropout=0.5)).eval()
    plain = copy.deepcopy(model)
    fv.optimize(model, force=True)

    def ops():
        with fused_calls() as calls:
            torch.testing.assert_close(zoo.run(model, inputs), zoo.run(plain, inputs), **CLOSE)
        return {each.op for each in calls}

    assert expected <= ops()
    if targets == "all-linear":
        return
    with model.disable_adapter(), plain.disable_adapter():
        assert {"_qkv_linear", "gated_linear"} <= ops()
    assert expected <= ops()


@torch.no_grad()
def test_optimize_follows_a_merge_and_its_undoing():
    model, x = adapted_mlp(), torch.randn(3, 5, 32)
    expected = model(x)
    fv.optimize(model.get_base_model(), force=True)
    for change, op in (
        (model.eval, "_adapted_linear"),
        (model.merge_adapter, "linear"),
        (model.unmerge_adapter, "_adapted_linear"),
    ):
        change()
        with fused_calls() as calls:
            torch.testing.assert_close(model(x), expected, **CLOSE)
        assert [each.op for each in calls].count(op) == 2


@torch.no_grad()
def test_several_adapters_share_one_product():
    model, x = adapted_mlp(), torch.randn(3, 5, 32)
    model.add_adapter("other", lora(r=6, use_rslora=True, target_modules=["up", "down"]))
    model.base_model.set_adapter(["default", "other"])
    fused, outcomes = only_rewritten(model.eval())
    with fused_calls() as calls:
        torch.testing.assert_close(fused(x), model(x), **CLOSE)
    assert with_steps(outcomes) == FUSED_MLP
    assert sum(each.op == "_adapted_linear" for each in calls) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_float32_adapter_needs_no_wide_copy_of_x_and_loses_nothing(dtype):
    model, x = adapted_mlp(dtype), torch.randn(300, 32, dtype=dtype)
    assert model.up.lora_A.default.weight.dtype == torch.float32
    graphs = []

    def noting(match):
        graphs.append(match.root.graph)

    fused, outcomes = only_rewritten(model, noting)
    exact = copy.deepcopy(model).double()(x.double())
    assert (fused(x) - exact).norm() <= 1.1 * (model(x) - exact).norm()
    assert with_steps(outcomes) == FUSED_MLP
    values = [each.meta.get("example_value") for each in graphs[0].nodes if each.op.startswith("call_")]
    full_size = [each for each in values if each.shape[0] == 300 and each.shape[-1] >= 32]
    assert {each.dtype for each in full_size} == {dtype}


@pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("dtype", "of_a", "of_b"),
    [
        (torch.float16, 1e4, 1e-3),
        (torch.float32, 1e6, 1e-6),
        (torch.float32, 1e-6, 1e6),
        (torch.float32, 1, 0),
    ],
    ids=str,
)
@torch.no_grad()
def test_a_float16_layer_stays_finite_where_eager_does(dtype, of_a, of_b, device):
    model = adapted_mlp(torch.float16, lora_alpha=64).to(device)
    for layer in (model.up, model.down):
        layer.lora_A.to(dtype).default.weight.mul_(of_a if layer is model.up else 1)
        layer.lora_B.to(dtype).default.weight.mul_(of_b if layer is model.up else 1e-2)
    x = torch.randn(300, 32, dtype=torch.float16, device=device)
    x[0] = torch.nan  # as padding may be
    fused, outcomes = only_rewritten(model)
    exact = copy.deepcopy(model).double()(x.double())
    with plans_run() as plans:
        assert (fused(x) - exact)[1:].norm() <= 1.1 * (model(x) - exact)[1:].norm() < torch.inf
    assert {each.backend for each in plans} == {"torch" if device == "cpu" else "native"}
    assert with_steps(outcomes) == FUSED_MLP


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}], ids=["dora", "bias"])
@torch.no_grad()
def test_other_kinds_of_adapter_stay_right(settings):
    model, x = adapted_mlp(**settings), torch.randn(3, 5, 32)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) / 8)
    fused, outcomes = only_rewritten(model, fullgraph=False)  # Dynamo cannot trace all of peft's DoRA
    torch.testing.assert_close(fused(x), model(x), **CLOSE)
    assert rewritten(outcomes) and not any("adapter" in each for each in rewritten(outcomes))


@torch.no_grad()
def test_swapping_an_adapter_compiles_nothing():
    model, x = adapted_mlp(), torch.randn(3, 5, 32)
    hotswap.prepare_model_for_compiled_hotswap(model, target_rank=8)
    fused, outcomes = only_rewritten(model)
    before = fused(x)
    other = {name: each for name, each in adapted_mlp(r=6).state_dict().items() if "lora_" in name}
    hotswap.hotswap_adapter_from_state_dict(model, other, "default", lora(r=6, lora_alpha=1))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(fused(x), model(x), **CLOSE)
    assert with_steps(outcomes) == FUSED_MLP and not torch.allclose(before, model(x))


@torch.no_grad()
def test_the_policy_takes_an_adapter_unforced():
    model, x = adapted_mlp(torch.bfloat16), torch.randn(300, 32, dtype=torch.bfloat16)
    fused, outcomes = only_rewritten(model, rewrites.why_not_in_eager)
    fused(x)
    assert with_steps(outcomes) == FUSED_MLP
