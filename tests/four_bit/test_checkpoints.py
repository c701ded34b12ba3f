"""Checkpoints load packed, with their own libraries' values. make_samples.py made the samples."""

import contextlib
import copy
import functools
import pickle
import sys
import weakref

import pytest
import torch

import fused_vendor as fv
from fused_vendor.compile import backend
from fused_vendor.core.formats import FORMATS
from fused_vendor.integrations import checkpoints
from fused_vendor.integrations.packed import PackedExperts, PackedLinear
from fused_vendor.runtime import dispatch, plan_cache
from tests.compile.support import only_rewritten, rewritten
from tests.four_bit.make_samples import SHAPES, digest
from tests.four_bit.saved import (
    LAYER,
    SAMPLES,
    TOKENS,
    Auto,
    generated,
    llama,
    plain_model,
    save,
    transformers,
    values_of,
)
from tests.support import GPU


@pytest.fixture
def ran(monkeypatch):
    """The name of each op that runs."""
    names, real = [], plan_cache.run

    def spy(op, *arguments):
        names.append(op.name)
        return real(op, *arguments)

    monkeypatch.setattr(plan_cache, "run", spy)
    monkeypatch.setattr(dispatch, "_run_plan", spy)
    return names


@torch.no_grad()
@pytest.mark.parametrize("kind", SAMPLES)
def test_the_values_are_the_librarys_own_and_only_the_packed_ones_stay(kind, tmp_path):
    folder, plain = llama(tmp_path, kind)
    model, info = fv.load_packed(Auto, folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()) and "gptqmodel" not in sys.modules
    for name, expected in SAMPLES[kind]["digests"].items():
        layer = model.get_submodule(LAYER + name)
        weight = layer.quantized()
        assert type(layer) is PackedLinear and layer.bias is None and weight.scale.dtype == torch.float16
        assert digest(weight.dequantize(torch.float32)) == expected
        assert (weight.order is not None) == bool(SAMPLES[kind]["settings"].get("desc_act"))
        assert (weight.zeros is None) == (kind in ("auto-gptq", "compressed-tensors"))
        assert {*layer.state_dict()} <= {
            "packed_layout",
            *[f"weight_{each}" for each in ("data", "scale", "zeros", "order")],
        }
        assert not hasattr(layer, "weight")
    attention = model.model.layers[0].self_attn
    assert attention.q_proj.weight_order is attention.v_proj.weight_order
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)


def test_one_weight_at_a_time_is_unpacked(tmp_path, monkeypatch):
    earlier, real = [], checkpoints.pack

    def pack(codes):
        assert codes.dtype == torch.uint8 and not any(each() is not None for each in earlier)
        earlier.append(weakref.ref(codes))
        return real(codes)

    folder, _ = llama(tmp_path, "awq")
    monkeypatch.setattr(checkpoints, "pack", pack)
    fv.load_packed(transformers.AutoModel, folder)  # whose names lack the checkpoint's prefix
    assert len(earlier) == len(SHAPES)


@torch.no_grad()
def test_no_cast_rounds_the_scales_and_what_is_saved_names_its_layout(tmp_path, monkeypatch):
    model = fv.load_packed(Auto, llama(tmp_path, "awq")[0], dtype=torch.bfloat16, attention_dropout=0.25)
    assert model.dtype == torch.bfloat16 and model.config.attention_dropout == 0.25
    layer = model.to(torch.float32).bfloat16().model.layers[0].mlp.up_proj
    assert digest(layer.quantized().dequantize(torch.float32)) == SAMPLES["awq"]["digests"]["mlp.up_proj"]
    assert copy.deepcopy(layer).to("meta", torch.bfloat16).weight_scale.is_meta
    pickled, state = pickle.dumps(model), model.state_dict()
    (again := pickle.loads(pickled)).load_state_dict(state)
    assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path / "again")
    monkeypatch.setattr(FORMATS["int4"], "layout", 2)
    for load in (functools.partial(pickle.loads, pickled), functools.partial(model.load_state_dict, state)):
        with pytest.raises(ValueError, match="saved in layout 1, but"):
            load()


@torch.no_grad()
def test_optimize_the_back_end_and_generate(tmp_path, ran):
    folder, plain = llama(tmp_path, "gptqmodel-gptq")
    model = fv.load_packed(Auto, folder, dtype=torch.float32)
    assert torch.equal(generated(model), generated(plain))
    compiled, outcomes = only_rewritten(model)
    torch.testing.assert_close(compiled(TOKENS, use_cache=False).logits, plain(TOKENS).logits)
    assert {"int4_qkv + rotary", "int4_gated_linear + silu", "int4_linear + residual"} <= {
        *rewritten(outcomes)
    }

    ran.clear()
    report = fv.optimize(model, force=True)
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)
    assert [each for each in ran if "int4" in each] == [
        "_int4_qkv_linear",
        "int4_linear",
        "int4_gated_linear",
        "int4_linear",
    ]
    assert not report.skipped and report.share > 0.9


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize("kind", ["gptqmodel-gptq", "awq", "compressed-tensors"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_on_a_gpu_every_way_runs_on_our_kernels(kind, dtype, tmp_path):
    folder, plain = llama(tmp_path, kind)
    model, tokens = fv.load_packed(Auto, folder, dtype=dtype, device_map=GPU), TOKENS.to(GPU)
    exact = plain.to(GPU)(tokens).logits
    allowed = 1.5 * (plain.to(dtype)(tokens).logits - exact).norm()  # of so few values
    weight = model.model.layers[0].mlp.up_proj.quantized()
    assert fv.explain(fv.linear, model.model.embed_tokens(tokens), weight).backend == "native"
    assert (model(tokens).logits - exact).norm() <= allowed
    assert (torch.compile(model, backend=backend)(tokens).logits - exact).norm() <= allowed
    fv.optimize(model)
    assert (model(tokens).logits - exact).norm() <= allowed
    assert generated(model, cache_implementation="static").shape == (2, 8)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["gptqmodel-gptq_v2", "compressed-tensors"])
def test_experts_that_are_stored_one_by_one_are_stacked(kind, tmp_path):
    plain, packed = (
        plain_model("qwen3_moe", num_experts=2, num_experts_per_tok=2, moe_intermediate_size=128),
        {},
    )
    experts, own = plain.model.layers[0].mlp.experts, ("gate", "up", "down")
    for number, sources in enumerate((own, ("up", "gate", "down"))):
        gate, up, down = [values_of(kind, f"mlp.{each}_proj") for each in sources]
        experts.gate_up_proj[number], experts.down_proj[number] = torch.cat([gate, up]), down
        for source, name in zip(sources, own, strict=True):
            for key, each in SAMPLES[kind]["tensors"].items():
                if key.startswith(f"mlp.{source}_"):
                    packed[LAYER + key.replace(f"mlp.{source}", f"mlp.experts.{number}.{name}")] = each
    model = fv.load_packed(
        Auto, save(tmp_path, plain, SAMPLES[kind]["settings"], packed, ["experts"]), dtype=torch.float32
    )
    layer = model.model.layers[0].mlp.experts
    assert type(layer) is PackedExperts and not [*layer.children()]
    assert torch.equal(layer.quantized("gate_up_proj").dequantize(torch.float32), experts.gate_up_proj)
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)


def gpt_oss():
    model = plain_model("gpt_oss", num_local_experts=3, num_experts_per_tok=2, intermediate_size=32)
    experts = model.model.layers[0].mlp.experts
    for each in (experts.gate_up_proj, experts.gate_up_proj_bias, experts.down_proj_bias):
        each.data.normal_()  # so large that the clamp matters
    return model


@torch.no_grad()
def test_gpt_oss_loads_packed(tmp_path, ran):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain, packed = gpt_oss(), {}
    experts = plain.model.layers[0].mlp.experts
    for name in ("gate_up_proj", "down_proj"):
        count, k, n = getattr(experts, name).shape
        blocks, scales = (
            torch.randint(256, (count, n, k // 32, 16)).byte(),
            torch.randint(123, 127, (count, n, k // 32)).byte(),
        )
        getattr(experts, name).copy_(convert_moe_packed_tensors(blocks, scales))
        path = f"{LAYER}mlp.experts.{name}"
        packed |= {
            f"{path}_blocks": blocks,
            f"{path}_scales": scales,
            f"{path}_bias": getattr(experts, f"{name}_bias"),
        }
    model = fv.load_packed(
        Auto, save(tmp_path, plain, {"quant_method": "mxfp4"}, packed, ["experts"]), dtype=torch.float32
    )
    layer = model.model.layers[0].mlp.experts
    assert torch.equal(layer.quantized("down_proj").dequantize(torch.float32), experts.down_proj.mT)
    assert torch.equal(generated(model), generated(plain)) and "mxfp4_extended_moe" in ran
    report = fv.optimize(model.model.layers[0].mlp, force=True)
    assert report.fused["experts"].startswith("moe") and not report.skipped
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)


def llama_4():
    model = plain_model("llama4_text", num_local_experts=4, num_experts_per_tok=2, intermediate_size_mlp=32)
    for each in model.model.layers[0].feed_forward.parameters():
        each.data.normal_(std=0.2)
    return model


@torch.no_grad()
@pytest.mark.usefixtures("as_on_a_hopper")
@pytest.mark.parametrize(("build", "name"), [(gpt_oss, "mlp"), (llama_4, "feed_forward")])
@pytest.mark.parametrize("force", [True, False], ids=["forced", "preferred"])
def test_their_plain_experts_run_on_moe_unforced_too(build, name, force, ran):
    layer, x = getattr(build().model.layers[0], name), torch.randn(2, 5, 64)
    expected = layer(x)
    assert fv.optimize(layer, force=force).fused["experts"].startswith("moe with")
    torch.testing.assert_close(layer(x), expected)
    assert ran.count("extended_moe") == 1
    torch.testing.assert_close(only_rewritten(layer)[0](x), expected)
    assert ran.count("extended_moe") == 2


@torch.no_grad()
def test_the_registered_name_takes_gpt_oss_and_follows_its_settings(ran):
    import fused_vendor.experts  # noqa: F401

    model, x = gpt_oss(), torch.randn(2, 5, 64)
    layer = model.model.layers[0].mlp
    for name, value, is_taken in (
        ("limit", 7.0, True),
        ("limit", 2, True),
        ("alpha", 1.0, True),
        ("alpha", 1.5, False),
    ):
        setattr(layer.experts, name, value)
        model.set_experts_implementation("eager")
        expected = layer(x)
        model.set_experts_implementation("fused_vendor")
        ran.clear()
        with contextlib.nullcontext() if is_taken else pytest.warns(UserWarning, match="to transformers"):
            torch.testing.assert_close(layer(x), expected)
        assert ran == ["extended_moe"] * is_taken


@torch.no_grad()
def test_llama_4_is_left_once_its_router_chooses_more_than_the_layer_says(ran):
    layer, x = llama_4().model.layers[0].feed_forward, torch.randn(2, 5, 64)
    layer.router.top_k = 3
    expected = layer(x)
    layer.router.top_k = 2
    fv.optimize(layer, force=True)
    layer.router.top_k = 3
    torch.testing.assert_close(layer(x), expected)
    assert "extended_moe" not in ran
