"""Odd, old and damaged checkpoints load with the right values, are left to transformers, or are refused."""

import copy
import json
from unittest import mock

import pytest
import torch

import fused_vendor as fv
from fused_vendor.integrations import checkpoints
from fused_vendor.integrations.packed import PackedExperts
from fused_vendor.integrations.verdicts import Left
from tests.four_bit.saved import (
    LAYER,
    SAMPLES,
    SIZES,
    TOKENS,
    Auto,
    llama,
    plain_model,
    save,
    tensors_of,
    transformers,
    values_of,
)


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
        if "config" in options:
            return Auto.from_pretrained(name, **options)
        del options["output_loading_info"]
        return options, {"unexpected_keys": ()}


def test_no_kernel_is_fetched_from_the_hub_unless_asked_for(tmp_path):
    folder, _ = llama(tmp_path, "awq")
    with mock.patch.object(Auto, "from_pretrained", side_effect=EOFError) as load:
        for options in ({}, {"use_kernels": True}):
            with pytest.raises(EOFError):
                fv.load_packed(Auto, folder, **options)
    assert [each.kwargs["use_kernels"] for each in load.call_args_list] == [False, True]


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


def with_one_packed(folder, plain, path=f"{LAYER}self_attn.o_proj"):
    """A float16 checkpoint under transformers' own names, which it may convert, and that of `plain`."""
    plain.half().save_pretrained(folder / "plain")
    tensors = transformers.modeling_utils.load_state_dict(folder / "plain" / "model.safetensors")
    del tensors[f"{path}.weight"]
    tensors |= tensors_of("awq", "self_attn.o_proj", path)
    return save(folder, plain, SAMPLES["awq"]["settings"], tensors, [""]), folder / "plain"


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "model_class", "settings"),
    [
        ("mixtral", Auto, {"num_local_experts": 2}),
        ("gpt_neox", Auto, {}),
        ("qwen2", transformers.AutoModel, {}),
        ("llama", Auto, {"tie_word_embeddings": True}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, "auto"], ids=str)
def test_plain_layers_get_the_dtype_that_is_asked_for(family, model_class, settings, dtype, tmp_path):
    path = "gpt_neox.layers.0.attention.dense" if family == "gpt_neox" else f"{LAYER}self_attn.o_proj"
    folder, _ = with_one_packed(tmp_path, plain_model(family, **settings), path)
    config = json.loads((folder / "config.json").read_text())
    config["dtype"] = "bfloat16" if dtype == "auto" else "float16"
    (folder / "config.json").write_text(json.dumps(config))
    model = fv.load_packed(model_class, folder, dtype=dtype)
    for name, each in model.named_parameters():
        if each.is_floating_point():
            assert each.dtype == (torch.float16 if name.endswith("_scale") else torch.bfloat16), name
    assert model(TOKENS)[0].dtype == torch.bfloat16
    if family == "llama":
        assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    "model_class", [Auto, transformers.AutoModel, transformers.AutoModelForSequenceClassification]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_what_transformers_keeps_in_float32_is_kept_but_for_scales(model_class, dtype, tmp_path, monkeypatch):
    folder, plain = with_one_packed(tmp_path, plain_model("llama", tie_word_embeddings=True))
    base = transformers.LlamaPreTrainedModel
    monkeypatch.setattr(base, "_keep_in_fp32_modules", ["mlp"])
    monkeypatch.setattr(base, "_keep_in_fp32_modules_strict", ["norm", "o_proj", "lm_head", "score"])
    found = fv.load_packed(model_class, folder, dtype=dtype).state_dict()
    for name, each in model_class.from_pretrained(plain, dtype=dtype).state_dict().items():
        if "o_proj" in name:
            assert found[f"{name}_scale"].dtype == torch.float16
        else:
            assert found[name].dtype == each.dtype, name


def test_a_plain_layer_of_the_wrong_shape_is_refused(tmp_path):
    folder, _ = with_one_packed(tmp_path, plain_model("mixtral", num_local_experts=2))
    with pytest.raises(ValueError, match=r"embed_tokens.weight must have shape \[200, 64\], got \[40, 64\]"):
        fv.load_packed(Auto, folder, vocab_size=200)
    with pytest.raises(ValueError, match=r"gate_up_proj must have shape \[2, 64, 64\], got \[2, 256, 64\]"):
        fv.load_packed(Auto, folder, intermediate_size=32)
    classifier = transformers.AutoModelForSequenceClassification
    folder, _ = with_one_packed(tmp_path, classifier.from_config(plain_model("llama").config))
    with pytest.raises(
        ValueError, match=r"score.weight .* \[5, 64\], got \[2, 64\].*ignore_mismatched_sizes"
    ):
        fv.load_packed(classifier, folder, num_labels=5, ignore_mismatched_sizes=True)


def cast(suffix, dtype):
    return lambda tensors: tensors.update(
        {name: each.to(dtype) for name, each in tensors.items() if name.endswith(suffix)}
    )


@pytest.mark.parametrize(
    ("kind", "suffix", "dtype", "taken"),
    [
        ("auto-gptq", "qweight", torch.int16, "int32"),
        ("auto-gptq", "qzeros", torch.float16, "int32"),
        ("auto-gptq", "g_idx", torch.float16, "int32 or torch.int64"),
        ("awq", "qweight", torch.float32, "int32"),
        ("awq", "scales", torch.int32, "float16 or torch.bfloat16 or torch.float32"),
        ("compressed-tensors", "weight_packed", torch.int16, "int32"),
        ("compressed-tensors-zeros", "weight_zero_point", torch.uint8, "int32 or torch.int8"),
    ],
    ids=str,
)
def test_a_packed_tensor_of_the_wrong_dtype_is_refused(kind, suffix, dtype, taken, tmp_path):
    with pytest.raises(ValueError, match=f"_proj.{suffix} must have dtype torch.{taken}, got {dtype}"):
        fv.load_packed(Auto, llama(tmp_path, kind, cast(suffix, dtype))[0])


@pytest.mark.parametrize("suffix", ["_blocks", "_scales"])
def test_mxfp4_must_be_stored_as_bytes(suffix, tmp_path):
    plain, packed = plain_model("gpt_oss", num_local_experts=2, num_experts_per_tok=2), {}
    for name, n, k in (("gate_up_proj", 256, 64), ("down_proj", 64, 128)):
        packed[f"{LAYER}mlp.experts.{name}_blocks"] = torch.zeros(2, n, k // 32, 16).byte()
        packed[f"{LAYER}mlp.experts.{name}_scales"] = torch.zeros(2, n, k // 32).byte()
    cast(suffix, torch.float16)(packed)
    with pytest.raises(ValueError, match=f"_proj{suffix} must have dtype torch.uint8, got torch.float16"):
        fv.load_packed(Auto, save(tmp_path, plain, {"quant_method": "mxfp4"}, packed, []))


@torch.no_grad()
def test_g_idx_may_be_int64(tmp_path):
    folder, plain = llama(tmp_path, "auto-gptq-desc-act", cast("g_idx", torch.int64))
    model = fv.load_packed(Auto, folder, dtype=torch.float32)
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)


def test_a_plain_checkpoint_is_left(tmp_path):
    plain_model("llama").config.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="does not say that it is quantised"):
        assert fv.load_packed(Library, tmp_path) == {}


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


@torch.no_grad()
def with_split_experts(plain, path, is_transposed):
    """Packed tensors for its two experts, whose own weights get the same values."""
    experts, packed, own = plain.get_submodule(path), {}, ("gate", "up", "down")
    for number, sources in enumerate((own, ("up", "gate", "down"))):
        gate, up, down = [values_of("awq", f"mlp.{each}_proj") for each in sources]
        for stack, values in ((experts.gate_up_proj, torch.cat([gate, up])), (experts.down_proj, down)):
            stack[number] = values.T if is_transposed else values
        for source, name in zip(sources, own, strict=True):
            packed |= tensors_of("awq", f"mlp.{source}_proj", f"{path}.{number}.{name}_proj")
    return packed


@torch.no_grad()
def test_experts_are_joined_though_transformers_has_no_rule_for_it(tmp_path):
    text = SIZES | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    plain = transformers.AutoModelForImageTextToText.from_config(config).eval()
    packed = with_split_experts(plain, "model.language_model.layers.0.mlp.experts", False)
    folder = save(tmp_path, plain, SAMPLES["awq"]["settings"], packed, ["experts"])
    options = {"dtype": torch.float32, "text_config": {"attention_dropout": 0.25}}
    model = fv.load_packed(transformers.AutoModelForImageTextToText, folder, **options)
    assert type(model.model.language_model.layers[0].mlp.experts) is PackedExperts
    assert model.config.text_config.attention_dropout == 0.25
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)


@torch.no_grad()
def test_llama_4s_experts_stay_packed(tmp_path):
    plain = plain_model("llama4_text", num_local_experts=2, num_experts_per_tok=1, intermediate_size_mlp=32)
    packed = with_split_experts(plain, f"{LAYER}feed_forward.experts", True)
    folder = save(tmp_path, plain, SAMPLES["awq"]["settings"], packed, [".experts"])
    model, x = fv.load_packed(Auto, folder, dtype=torch.float32), torch.randn(2, 5, 64)
    layer, expected = model.model.layers[0].feed_forward, plain.model.layers[0].feed_forward(x)
    assert isinstance(layer.experts, PackedExperts)
    torch.testing.assert_close(layer(x), expected)
    assert not fv.optimize(layer, force=True).skipped
    torch.testing.assert_close(layer(x), expected)


@torch.no_grad()
def test_a_subclass_of_linear_is_taken_only_if_it_is_a_product(tmp_path, monkeypatch):
    settings = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 40}
    plain = Auto.from_config(transformers.AutoConfig.for_model("falcon", **settings)).eval()
    layer = plain.get_submodule(path := "transformer.h.0.self_attention.dense")
    layer.weight.copy_(values_of("awq", "self_attn.o_proj"))
    packed = tensors_of("awq", "self_attn.o_proj", path)
    folder = save(tmp_path, plain, SAMPLES["awq"]["settings"], packed, [path])
    model = fv.load_packed(Auto, folder, dtype=torch.float32)
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)

    monkeypatch.setattr(type(layer), "forward", lambda self, x: (x @ self.weight.T).clamp(max=1e4))
    with pytest.warns(UserWarning, match="dense is quantised, but is neither"):
        fv.load_packed(Library, folder)


def moved(old, new):
    def change(tensors):
        for name in [each for each in tensors if old in each]:
            tensors[name.replace(old, new)] = tensors.pop(name)

    return change


@torch.no_grad()
def test_a_packed_weight_is_renamed_as_its_plain_one_would_be(tmp_path):
    folder, plain = llama(tmp_path, "awq", moved("mlp.down_proj", "other.out.dense"))
    rule = {r"other\.out\.dense\.weight": "mlp.down_proj.weight"}
    model = fv.load_packed(Auto, folder, dtype=torch.float32, key_mapping=rule)
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)
    with pytest.raises(
        ValueError, match=r"dense.qweight would be dropped, and \S+down_proj.weight be random"
    ):
        fv.load_packed(Auto, folder)


@pytest.mark.filterwarnings("ignore:fused_vendor leaves")
def test_packed_weights_with_no_settings_give_no_random_model(tmp_path):
    folder, plain = llama(tmp_path, "auto-gptq")
    plain.config.save_pretrained(folder)
    with pytest.raises(ValueError, match=r"does not say that it is quantised. \S+ would be dropped"):
        fv.load_packed(Auto, folder)
    (folder / "quantize_config.json").write_text('{"bits": 4}')
    with pytest.raises(ValueError, match=r"tp_plan was given\. transformers does not read"):
        fv.load_packed(Auto, folder, tp_plan="auto")


@torch.no_grad()
def test_auto_gptqs_own_files(tmp_path):
    folder, plain = llama(tmp_path, "auto-gptq")
    plain.config.save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit.safetensors")
    (folder / "quantize_config.json").write_text('{"bits": 4, "model_file_base_name": "gptq_model-4bit"}')
    model = fv.load_packed(Auto, folder, dtype=torch.float32)
    again = fv.load_packed(Auto, folder, dtype=torch.float32, config=model.config)
    for each in (model, again):
        torch.testing.assert_close(each(TOKENS).logits, plain(TOKENS).logits)

    (folder / "gptq_model-4bit.safetensors").unlink()
    plain.save_pretrained(folder)  # the settings are now left over
    with pytest.warns(UserWarning, match="none of its weights is packed"):
        assert torch.equal(fv.load_packed(Auto, folder)(TOKENS).logits, plain(TOKENS).logits)


def test_each_layer_is_held_to_its_own_settings(tmp_path):
    up = f"{LAYER}mlp.up_proj"
    groups = with_weights()["config_groups"]
    groups["other"] = with_weights(symmetric=True)["config_groups"]["group_0"] | {"targets": ["re:.*q_proj"]}

    def load(kind, change, **settings):
        return fv.load_packed(Auto, llama(tmp_path, kind, change, **settings)[0])

    def without(name):
        return lambda tensors: tensors.pop(name)

    def with_one_group(tensors):
        for name in (f"{LAYER}mlp.down_proj.{each}" for each in ("scales", "qzeros")):
            tensors[name] = tensors[name][:1]

    kind, dynamic = "compressed-tensors-zeros", {"+:.*mlp.*": {"desc_act": True}}
    model = load(kind, without(f"{LAYER}self_attn.q_proj.weight_zero_point"), config_groups=groups)
    assert model.model.layers[0].self_attn.q_proj.weight_zeros is None
    with pytest.raises(ValueError, match=f"lacks {up}.weight_zero_point"):
        load(kind, without(f"{up}.weight_zero_point"), config_groups=groups)
    with pytest.raises(ValueError, match=f"lacks {up}.g_idx"):
        load("gptqmodel-gptq", without(f"{up}.g_idx"), desc_act=False, dynamic=dynamic)
    with pytest.raises(
        ValueError, match="down_proj cannot be read: its group_size makes 2 groups, but it has 1"
    ):
        load("awq", with_one_group)


def test_layers_that_share_an_order_can_be_loaded_with_different_ones(tmp_path):
    model = fv.load_packed(Auto, llama(tmp_path, "gptqmodel-gptq")[0])
    attention, state = model.model.layers[0].self_attn, copy.deepcopy(model.state_dict())
    model.load_state_dict(state)
    assert attention.q_proj.weight_order is attention.v_proj.weight_order
    for name in ("q", "v"):
        state[f"{LAYER}self_attn.{name}_proj.weight_order"] = torch.randperm(64).int()
    model.load_state_dict(state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
