"""4-bit checkpoints, and experts with biases and clamps, in vLLM's own layers and graphs.

vLLM's 4-bit kernels cannot run on a CPU. So the stock engine here has the same values in 16 bits.
"""

import importlib
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks import vllm_engine
from benchmarks.vllm_cases import MODELS
from fused_vendor.policy import backends
from tests.vllm.test_models import NORMED, TURNED, bytes_of, dense, in_format, mixture

pytestmark = pytest.mark.vllm

PACKINGS = {
    "gptq": ("gptq", 128),
    "gptq-v2-rows": ("gptq_v2", -1),
    "gptq-desc-act": ("gptq", 32, False, True),
    "awq": ("awq", 64, True),
    "compressed": ("compressed-tensors", 128),
    "compressed-zeros": ("compressed-tensors", 32, True),
    "compressed-actorder": ("compressed-tensors", 64, False, True),
}


@pytest.fixture
def packing(engines):
    return importlib.import_module("tests.vllm.packing")


@pytest.fixture
def pack(packing, save, tmp_path):
    def pack(family, kind, folder=tmp_path, **settings):
        chosen = packing.Packing(*PACKINGS.get(kind, kind))
        if chosen.desc_act and not importlib.import_module("vllm").__version__.startswith("0.26"):
            pytest.skip("vLLM itself refuses an order of the columns from 0.36 on")
        return packing.save_packed(folder, save(family, folder=folder, **settings), chosen)

    return pack


def compared(engines, packing, folder, reference, **options):
    packing.save_in_16_bits(folder / "wide", reference)
    stock = engines.Engine(folder / "wide", flag=False, compilation=engines.EAGER)
    ours, theirs = engines.Engine(folder, **options), engines.error_of(stock.log_probabilities(), reference)
    assert engines.error_of(ours.log_probabilities(), reference) <= 1.1 * theirs < 0.04
    # No second copy: only zero points, which grow to a byte, add to the checkpoint's size.
    assert bytes_of(ours.model, buffers=False) < 1.04 * (folder / "model.safetensors").stat().st_size
    return ours


@pytest.mark.parametrize("kind", PACKINGS)
def test_each_packing_is_joined_and_right(engines, packing, pack, tmp_path, log, kind):
    family, heads = ("qwen2", TURNED) if kind.startswith("gptq") else ("qwen3", NORMED)
    calls = dense(heads)
    is_reordered = packing.Packing(*PACKINGS[kind]).desc_act
    if is_reordered:  # that step lies between a norm and its product
        del calls[f"rms_{heads}"], calls["rms_gated_linear"]
        calls |= {heads: 2, "gated_linear": 2, "rms_norm": 4}
    assert compared(engines, packing, tmp_path, pack(family, kind)).calls == in_format("int4", calls)
    assert not re.search(r"joins: .*rms_norm \+ int4", log())
    apart = "rms_norm + int4_gated_linear (2), rms_norm + int4_qkv_linear (1), because before 4-bit weights"
    assert is_reordered or f"does not join: {apart}" in log()


@pytest.mark.parametrize("kind", [kind for kind, fields in PACKINGS.items() if len(fields) < 4])
def test_packed_experts(engines, packing, pack, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("fused_vendor.integrations.vllm.four_bit._CODES_AT_ONCE", 3 * 2**17)  # of 4 experts
    engine = compared(engines, packing, tmp_path, pack("qwen3-moe", kind), compilation=engines.EAGER)
    assert engine.calls == {"int4_linear": 4, "int4_moe": 2, "paged_attention": 2, "linear": 1}


@pytest.mark.parametrize("is_packed", [True, False], ids=["mxfp4", "16"])
def test_gpt_oss(engines, packing, save, tmp_path, is_packed):
    reference = packing.save_mxfp4(tmp_path, save("gpt-oss")) if is_packed else save("gpt-oss")
    calls = compared(engines, packing, tmp_path, reference).calls
    assert calls == mixture(TURNED, "mxfp4_extended_moe" if is_packed else "extended_moe")


def test_packed_experts_join_their_router_and_residual(engines, packing, pack, tmp_path):
    calls = compared(engines, packing, tmp_path, pack("qwen3-moe", "awq")).calls
    assert calls == in_format("int4", mixture(NORMED, "int4_moe"))


@pytest.mark.parametrize("kind", ["auto-gptq", "awq", "compressed-tensors", "compressed-tensors-zeros"])
def test_the_values_are_those_of_each_librarys_own_packer(engines, tmp_path, kind):
    samples = importlib.import_module("tests.four_bit.test_checkpoints")
    samples.llama(tmp_path, kind, desc_act=False)
    engine = engines.Engine(
        tmp_path,
        dtype="float16",
        compilation=engines.EAGER,
        hf_overrides={"architectures": ["LlamaForCausalLM"]},
    )
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        layer = engine.model.get_submodule(samples.LAYER + name)
        values = layer.quant_method.apply(layer, torch.eye(samples.SHAPES[name][1]).half()).T
        assert samples.digest(values) == samples.SAMPLES[kind]["digests"][name]


@pytest.mark.parametrize(("family", "kind"), [("qwen3", "awq"), ("qwen3-moe", "compressed-zeros")])
def test_reloaded_weights_are_repacked_at_the_old_addresses(engines, pack, tmp_path, family, kind):
    pack(family, kind)
    engine = engines.Engine(tmp_path, compilation=engines.EAGER)
    addresses = [each.data_ptr() for each in engine.model.parameters()]
    for seed, is_direct in ((1, True), (2, False)):
        reference = pack(family, kind, tmp_path / str(seed), seed=seed)
        engine.reload(tmp_path / str(seed), is_direct)
        assert engines.error_of(engine.log_probabilities(), reference) < 0.02
        assert [each.data_ptr() for each in engine.model.parameters()] == addresses


@pytest.mark.parametrize(
    ("kind", "is_preferred", "reason"),
    [
        ("gptq", False, "not known to be faster"),
        (("gptq", 128, False, False, 8), True, "its bits is 8, and not 4"),
        (("compressed-tensors", 128, False, False, 8), True, "its num_bits is 8, and not 4"),
    ],
    ids=["policy", "gptq-8", "compressed-8"],
)
def test_what_is_left_is_repacked_by_vllm(
    engines, pack, tmp_path, log, monkeypatch, kind, is_preferred, reason
):
    from vllm.model_executor.kernels.linear import MacheteLinearKernel

    if not is_preferred:
        monkeypatch.setitem(backends.RULES, "int4_linear", lambda op, problem: ("triton",))
    monkeypatch.setattr(MacheteLinearKernel, "process_weights_after_loading", repack := mock.Mock())
    pack("qwen3", kind)
    layer = engines.Engine(tmp_path).model.model.layers[0].mlp.down_proj
    assert repack.call_count == 8 and "apply" not in vars(layer.quant_method)
    assert "leaves to vLLM: packed linear (8)" in log() and reason in log()


def test_a_product_is_not_joined_into_an_op_that_would_not_be_native(
    engines, pack, tmp_path, log, monkeypatch
):
    for name in ("_int4_qkv_linear", "int4_gated_linear"):
        monkeypatch.setitem(backends.RULES, name, lambda op, problem: ("triton",))
    reference, engine = pack("qwen3", "gptq"), engines.Engine(tmp_path)
    assert engines.error_of(engine.log_probabilities(), reference) < 0.02
    assert not [name for name in engine.calls if "qkv" in name or "gated" in name]
    assert engine.calls["int4_linear + residual"] == 4
    assert "int4_gated_linear + silu (2), because our kernels for it are not known to be faster" in log()


@pytest.mark.parametrize("name", ["llama-int4", "gpt-oss-20b"])
def test_the_benchmarks_random_weights_are_taken_and_give_varied_logits(engines, tmp_path, name):
    small = engines.checkpoints.COMMON | {"num_hidden_layers": 1, "num_local_experts": 4}
    model = replace(MODELS[name], described=MODELS[name].described | small)
    vllm_engine.register_loader()
    engine = engines.Engine(model.save(tmp_path), load_format="random", compilation=engines.EAGER)
    assert 0.5 < engine.log_probabilities().std() < 2
    assert engine.calls["int4_linear"] == 4 or engine.calls["mxfp4_extended_moe"] == 1
