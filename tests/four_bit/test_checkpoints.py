"""Checkpoints load packed, with their own libraries' values. make_samples.py made the samples."""

import contextlib
import copy
import functools
import json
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
from fused_vendor.integrations.verdicts import Left
from fused_vendor.policy import backends
from fused_vendor.runtime import dispatch, plan_cache
from tests.compile.support import only_rewritten, rewritten
from tests.four_bit.make_samples import PATH, SHAPES, digest
from tests.support import GPU

transformers = pytest.importorskip("transformers")
save_file = pytest.importorskip("safetensors.torch").save_file
SAMPLES = torch.load(PATH)
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"head_dim": 32, "num_hidden_layers": 1, "vocab_size": 40, "pad_token_id": 0}
LAYER = "model.layers.0."
TOKENS = torch.arange(3, 13).view(2, 5)
Auto = transformers.AutoModelForCausalLM


def plain_model(family, **settings):
    return Auto.from_config(transformers.AutoConfig.for_model(family, **SIZES | settings)).eval()


def save(folder, model, settings, packed, replaced):
    """The model's tensors, but for those whose names hold one of `replaced`, and the packed ones."""
    kept = {
        name: each for name, each in model.state_dict().items() if not any(part in name for part in replaced)
    }
    save_file(
        {name: each.contiguous().clone() for name, each in (kept | packed).items()},
        folder / "model.safetensors",
    )
    (folder / "config.json").write_text(
        json.dumps(model.config.to_dict() | {"quantization_config": settings})
    )
    return folder


def values_of(kind, layer):
    layout, tensors = checkpoints.layout_of(SAMPLES[kind]["settings"]), SAMPLES[kind]["tensors"]
    return layout.read(torch.float32, *[tensors.get(layer + each) for each in layout.suffixes]).dequantize()


@torch.no_grad()
def llama(folder, kind, change=lambda tensors: None, **settings):
    """The checkpoint's folder, and a plain model with its values."""
    model, packed = (
        plain_model("llama"),
        {LAYER + name: each for name, each in SAMPLES[kind]["tensors"].items()},
    )
    for layer in SHAPES:
        model.get_submodule(LAYER + layer).weight.copy_(values_of(kind, layer))
    change(packed)
    return save(folder, model, SAMPLES[kind]["settings"] | settings, packed, ["_proj"]), model


def generated(model, **options):
    return model.generate(
        TOKENS.to(model.device), max_new_tokens=3, min_new_tokens=3, do_sample=False, **options
    )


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
def test_on_a_gpu_every_way_runs_on_triton(kind, dtype, tmp_path):
    folder, plain = llama(tmp_path, kind)
    model, tokens = fv.load_packed(Auto, folder, dtype=dtype, device_map=GPU), TOKENS.to(GPU)
    exact = plain.to(GPU)(tokens).logits
    allowed = 1.5 * (plain.to(dtype)(tokens).logits - exact).norm()  # of so few values
    weight = model.model.layers[0].mlp.up_proj.quantized()
    assert fv.explain(fv.linear, model.model.embed_tokens(tokens), weight).backend == "triton"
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
def test_their_plain_experts_run_on_moe_only_when_forced_or_preferred(build, name, force, ran, monkeypatch):
    layer, x = getattr(build().model.layers[0], name), torch.randn(2, 5, 64)
    expected = layer(x)
    assert "not known to be faster" in fv.optimize(layer).skipped["experts"]
    fv.restore(layer)
    monkeypatch.setattr(backends, "PREFERS_NEW_NATIVE_EXPERTS", not force)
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


def with_weights(**changes):
    groups = copy.deepcopy(SAMPLES["compressed-tensors-zeros"]["settings"]["config_groups"])
    groups["group_0"]["weights"] |= changes
    return {"config_groups": groups}


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("auto-gptq", {"bits": 8}, "its bits is 8, and not 4"),
        ("auto-gptq", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "its bits is 8"),
        ("auto-gptq", {"group_size": 96}, "its group_size is 96, and not 128 or 64 or 32 or -1"),
        ("auto-gptq", {"checkpoint_format": "marlin"}, "its checkpoint_format is 'marlin'"),
        ("auto-gptq", {"quant_method": "bitsandbytes"}, "its quant_method is 'bitsandbytes'"),
        ("awq", {"version": "GEMV"}, "its version is 'gemv', and not 'gemm'"),
        ("compressed-tensors", with_weights(num_bits=8), "its num_bits is 8"),
        ("compressed-tensors", with_weights(type="float"), "its type is 'float'"),
        (
            "compressed-tensors",
            {"config_groups": {"a": {"weights": {"num_bits": 4}, "input_activations": {"num_bits": 8}}}},
            "it has input_activations",
        ),
        ("compressed-tensors", {"transform_config": {"config_groups": {"u": {}}}}, "it has transform_config"),
    ],
)
def test_other_widths_and_schemes_are_left(kind, changes, reason):
    with pytest.raises(Left, match=f"^{reason}"):
        checkpoints.layout_of(SAMPLES[kind]["settings"] | changes)


class Library:
    """Loads as transformers does only what we have claimed."""

    @staticmethod
    def from_pretrained(name, **options):
        return Auto.from_pretrained(name, **options) if "config" in options else options


def test_what_is_left_goes_to_transformers_with_a_warning(tmp_path):
    def embedding(tensors):
        tensors["model.embed_tokens.qweight"] = torch.zeros(5, 64).int()

    def activation(tensors):
        tensors[f"{LAYER}mlp.act_fn.scales"] = torch.ones(128)

    def joined(tensors):
        tensors[f"{LAYER}self_attn.qkv_proj.qweight"] = torch.zeros(64, 16).int()

    for how, reason in [
        ({"change": joined}, "model.layers.0.self_attn.qkv_proj is quantised, but is neither"),
        ({"bits": 3}, "its bits is 3"),
        ({"change": embedding}, "model.embed_tokens is quantised, but is neither"),
        ({"change": activation}, "it has model.layers.0.mlp.act_fn.scales"),
    ]:
        with pytest.warns(UserWarning, match=f"to transformers: {reason}"):
            assert fv.load_packed(Library, llama(tmp_path, "awq", **how)[0], use_cache=False) == {
                "use_cache": False
            }


def test_a_damaged_checkpoint_or_a_wrong_call_gets_a_clear_error(tmp_path):
    q = f"{LAYER}self_attn.q_proj"
    for change, message in [
        (lambda tensors: tensors.pop(f"{q}.qzeros"), f"the checkpoint lacks {q}.qzeros"),
        (lambda tensors: tensors.pop(f"{q}.qweight"), f"the checkpoint lacks {q}.qweight"),
        (lambda tensors: tensors.update({f"{q}.bias": torch.ones(1)}), r"bias must have shape \[64\]"),
        (
            lambda tensors: tensors.update({f"{q}.qweight": torch.zeros(16, 64).int()}),
            r"qweight must have shape \[8, 64\]",
        ),
        (
            lambda tensors: tensors.update({f"{q}.g_idx": torch.zeros(64).int()}),
            f"{q} cannot be read: g_idx must give",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            fv.load_packed(Auto, llama(tmp_path, "auto-gptq-desc-act", change)[0])
    with pytest.raises(ValueError, match=f"the checkpoint lacks {q}.weight_zero_point"):
        fv.load_packed(
            Auto,
            llama(
                tmp_path, "compressed-tensors-zeros", lambda tensors: tensors.pop(f"{q}.weight_zero_point")
            )[0],
        )
    with pytest.raises(ValueError, match="cannot be offloaded"):
        fv.load_packed(Auto, tmp_path, device_map={"model": "cpu", "lm_head": "disk"})
    with pytest.raises(TypeError, match="model_class must be a class such as"):
        fv.load_packed(tmp_path, Auto)


@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "place", "settings", "wider"),
    [
        ("auto-gptq", "quantize_config.json", {"bits": 4, "desc_act": False}, {"bits": 8}),
        ("awq", "quant_config.json", {"w_bit": 4, "version": "GEMM"}, {"w_bit": 8}),
        ("compressed-tensors", "compression_config", None, with_weights(num_bits=8)),
    ],
)
def test_settings_that_transformers_does_not_read_give_no_random_model(
    kind, place, settings, wider, tmp_path
):
    folder, plain = llama(tmp_path, kind)

    def load(changes):
        config = plain.config.to_dict()
        if settings:
            (folder / place).write_text(json.dumps(settings | changes))
        else:
            config[place] = SAMPLES[kind]["settings"] | changes
        (folder / "config.json").write_text(json.dumps(config))
        return fv.load_packed(Auto, folder, dtype=torch.float32)

    torch.testing.assert_close(load({})(TOKENS).logits, plain(TOKENS).logits)
    with pytest.raises(ValueError, match=f"bits is 8, and not 4. transformers does not read its {place}"):
        load(wider)


def test_a_plain_checkpoint_is_left(tmp_path):
    plain_model("llama").config.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="it is not quantised"):
        assert fv.load_packed(Library, tmp_path) == {}


def tensors_of(kind, layer, path):
    tensors = SAMPLES[kind]["tensors"].items()
    return {path + name.removeprefix(layer): each for name, each in tensors if name.startswith(layer)}


@torch.no_grad()
def test_a_packed_head_keeps_its_values_though_the_config_ties_it(tmp_path):
    plain = plain_model("llama", vocab_size=128, tie_word_embeddings=True)
    plain.lm_head.weight = torch.nn.Parameter(values_of("awq", "mlp.up_proj"))
    head = tensors_of("awq", "mlp.up_proj", "lm_head")
    folder = save(tmp_path, plain, SAMPLES["awq"]["settings"], head, ["lm_head"])
    model = fv.load_packed(Auto, folder, dtype=torch.float32)
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)
    assert not hasattr(model.lm_head, "weight")


def test_experts_with_groups_of_several_sizes_are_left(tmp_path):
    plain, packed = (
        plain_model("qwen3_moe", num_experts=2, num_experts_per_tok=2, moe_intermediate_size=128),
        {},
    )
    for number in range(2):
        for name in ("gate_proj", "up_proj", "down_proj"):
            packed |= tensors_of("awq", f"mlp.{name}", f"{LAYER}mlp.experts.{number}.{name}")
    for part in ("scales", "qzeros"):
        name = f"{LAYER}mlp.experts.1.down_proj.{part}"
        packed[name] = packed[name][:1]
    with pytest.warns(UserWarning, match="differ in their group size"):
        fv.load_packed(Library, save(tmp_path, plain, SAMPLES["awq"]["settings"], packed, ["experts"]))
