"""The flag, what is left to vLLM, and what the log says about it."""

import re
from unittest import mock

import pytest
import torch

import fused_vendor as fv
from fused_vendor.integrations import vllm as plugin
from fused_vendor.models import warming
from tests.support import ROOT, run_python

needs_vllm = pytest.mark.vllm


def test_the_entry_point_loads_nothing_heavy():
    (target,) = re.findall(r'general_plugins"]\nfused_vendor = "(.*)"', (ROOT / "pyproject.toml").read_text())
    script = f"""
import pkgutil, sys, torch
before = set(sys.modules)
assert callable(pkgutil.resolve_name({target!r}))
heavy = ("vllm", "triton", "transformers", "torch._inductor", "fused_vendor.integrations.vllm.")
assert not [name for name in set(sys.modules) - before if name.startswith(heavy)]
"""
    run_python("-c", script)


def test_only_the_known_versions_are_served():
    versions = ["0.25.1", "0.26.0", "0.26.1rc1.dev3+g12", "0.30.0", "0.36.0", "0.100.2", "1.0", "dev"]
    served = [each for each in versions if not plugin.why_not_version(each)]
    assert served == ["0.26.0", "0.26.1rc1.dev3+g12", "0.36.0", "0.100.2", "1.0"]


def test_each_kind_of_call_is_built_ahead_once(monkeypatch, cold_plans):
    monkeypatch.setattr(warming, "_build", built := mock.Mock())
    weights = torch.randn(32, 16), torch.randn(48, 16)
    with warming.building_ahead(set()):
        for rows in (300, 1, 7):
            results = [fv.linear(torch.ones(rows, 16), weight) for weight in weights]
    fv.linear(torch.ones(2, 16), torch.randn(64, 16))
    torch.testing.assert_close(results[1][0], weights[1].sum(1))
    assert [each.args[0][0][0][1][1].shape for each in built.call_args_list] == [(32, 16), (48, 16)]


@needs_vllm
def test_the_flag_chooses_the_worker_and_nothing_else_does(engines, save, tmp_path, log):
    save("qwen3")
    plugin.register()  # vLLM may load a plugin twice

    def worker(**options):
        return engines.configure(tmp_path, **options).parallel_config.worker_cls

    assert worker() == plugin.OUR_WORKER
    assert worker(flag=False) == worker(additional_config={"fused_vendor": False}) == plugin.VLLMS_WORKER
    assert worker(additional_config={"fused-vendor": "True"}) == plugin.OUR_WORKER
    assert worker(additional_config={"fused-vendor": "false"}) == plugin.VLLMS_WORKER
    assert not log()
    with pytest.raises(ValueError, match="got True and False"):
        worker(additional_config={"fused_vendor": True, "fused-vendor": False})
    with pytest.raises(ValueError, match="must be true or false, got 'yes'"):
        worker(additional_config={"fused_vendor": "yes"})
    assert worker(worker_cls="my.Worker") == "my.Worker" and "this engine has my.Worker" in log()
    with mock.patch("vllm.__version__", "0.30.0"):
        assert worker() == plugin.VLLMS_WORKER and "but this is 0.30.0" in log()


@needs_vllm
def test_an_executor_that_takes_only_vllms_worker_keeps_it(engines, save, tmp_path, log):
    module = pytest.importorskip("vllm.v1.executor.cuda_checkpoint_executor")  # 0.26 has none
    save("qwen3")
    config = engines.configure(tmp_path, distributed_executor_backend=module.CUDACheckpointExecutor)
    assert config.parallel_config.worker_cls == plugin.VLLMS_WORKER and "CUDA checkpoints" in log()


@needs_vllm
def test_our_version_is_in_the_key_of_compiled_graphs(engines, save, tmp_path, monkeypatch):
    save("qwen3")
    given, keys = {"fused_vendor": True}, []
    for version in ("0.2.0", "0.2.0", "9.0"):
        monkeypatch.setattr(fv, "__version__", version)
        keys.append(engines.cache_key(engines.Engine(tmp_path, additional_config=given).config))
    assert keys[0] == keys[1] != keys[2] and given == {"fused_vendor": True}


@needs_vllm
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"is_hopper": False}, "only on Hopper GPUs, but this is cpu"),
        ({"enable_lora": True}, "LoRA"),
        ({"cpu_offload_gb": 1}, "offloaded"),
    ],
    ids=["gpu", "lora", "offloading"],
)
def test_an_engine_that_cannot_be_served_runs_as_without_us(engines, save, tmp_path, log, options, reason):
    save("qwen3")
    ours, stock = [
        engines.Engine(tmp_path, flag=each, compilation=engines.EAGER, **options) for each in (True, False)
    ]
    assert torch.equal(ours.log_probabilities(), stock.log_probabilities()) and not ours.calls
    assert log().startswith("fused_vendor is off") and reason in log() and "\n" not in log()


@needs_vllm
def test_the_log_says_what_runs_where(engines, save, tmp_path, log):
    save("qwen3-moe", head_dim=96)
    engine = engines.Engine(tmp_path)
    engine.log_probabilities()
    engine.warm_up()
    *lines, last = log().splitlines()
    assert lines == [
        f"fused_vendor {fv.__version__} takes: "
        "embedding or head (2), linear (4), attention (2), experts (2).",
        "fused_vendor leaves to vLLM: linear (2), because the weight is too narrow for our tiles.",
        "fused_vendor joins: linear + residual (2), rms_norm + router + experts + residual (2), "
        "rms_norm (2), rms_norm + linear (1).",
        "fused_vendor does not join: qkv (2), because our kernel works on heads of 32 or 64 or 128 features.",
    ]
    assert last.startswith("fused_vendor is warmed up:") and "moe on torch" in last


@needs_vllm
@pytest.mark.parametrize(
    ("options", "captured", "ranks", "sizes"),
    [
        ({}, 0, 1, [192, 128, 64]),
        ({}, 128, 1, [192]),
        ({"max_num_batched_tokens": 130}, 0, 1, [128, 64]),
        ({}, 0, 2, []),
        ({"is_hopper": False}, 0, 1, []),
    ],
)
def test_steps_that_no_graph_covers_are_warmed_up(engines, save, tmp_path, options, captured, ranks, sizes):
    save("qwen3", max_position_embeddings=256)
    limits = {"max_model_len": 200, "max_num_batched_tokens": 512}
    engine = engines.Engine(tmp_path, compilation=engines.EAGER, **limits | options)
    engine.config.compilation_config.max_cudagraph_capture_size = captured
    engine.config.parallel_config.data_parallel_size = ranks
    engine.warm_up()
    assert [each.args[0] for each in engine.worker.model_runner._dummy_run.call_args_list] == sizes


def renamed(owner, name):
    owner.__class__ = type(name, (type(owner),), {})


def experts_of(layer):
    return layer.mlp.experts.routed_experts


def kernel_of(layer):
    return experts_of(layer).quant_method.moe_kernel.fused_experts


@needs_vllm
@pytest.mark.parametrize(("name", "value"), [("post_gemm2_hook", print), ("defer_finalize", True)])
def test_experts_whose_results_the_model_sums_are_left(engines, save, tmp_path, log, name, value):
    from fused_vendor.integrations.vllm import takeover

    save("qwen3-moe", num_hidden_layers=1)
    engine = engines.Engine(tmp_path, flag=False, compilation=engines.EAGER, moe_backend="triton")
    setattr(kernel_of(layer := engine.model.model.layers[0]), name, value)
    takeover.take(engine.model, engine.config, {})
    assert "sums the experts' results itself" in log() and "apply" not in vars(experts_of(layer).quant_method)


@needs_vllm
def test_triton_only_goes_first_and_only_for_experts_that_we_expect_to_take(
    engines, save, tmp_path, monkeypatch
):
    from fused_vendor.integrations.vllm import experts

    save("qwen3-moe", num_hidden_layers=1)
    engine = engines.Engine(tmp_path, compilation=engines.EAGER)
    assert engine.config.kernel_config.moe_backend == "auto"
    config, kinds = (
        experts_of(engine.model.model.layers[0]).moe_config,
        experts.unquantized.UnquantizedMoeBackend,
    )
    theirs = [kinds.FLASHINFER_CUTLASS, kinds.TRITON, kinds.BATCHED_TRITON]
    monkeypatch.setattr(experts, "_get_priority_backends", lambda _: theirs)
    with experts.keeping_weights_plain():
        assert experts.unquantized._get_priority_backends(config) == [theirs[each] for each in (1, 0, 2)]
        config.moe_parallel_config.use_ep = True
        assert experts.unquantized._get_priority_backends(config) == theirs


@needs_vllm
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda layer: renamed(layer.self_attn.o_proj.quant_method, "Gptq"), "the weights of Gptq"),
        (lambda layer: renamed(layer.self_attn.o_proj.quant_method.fp8_linear, "Marlin"), "Marlin has laid"),
        (lambda layer: setattr(layer.self_attn.o_proj, "weight_block_size", [64, 64]), "not 128 x 128"),
        (lambda layer: setattr(layer.self_attn.o_proj, "logical_widths", [250]), "padded or packed"),
        (lambda layer: delattr(layer.self_attn.o_proj.quant_method, "fp8_linear"), "not as we know it"),
        (lambda layer: setattr(layer.self_attn.attn.impl, "kv_cache_dtype", "fp8"), "the cache is in fp8"),
        (lambda layer: renamed(layer.self_attn.attn.impl, "FlashMLAImpl"), "not for FlashMLAImpl"),
        (lambda layer: setattr(experts_of(layer).moe_config, "swiglu_limit", -1.0), "silu with limit -1.0"),
        (lambda layer: renamed(kernel_of(layer), "X"), "X may lay"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_layer_that_we_do_not_know_keeps_its_own_code(
    engines, save, tmp_path, log, monkeypatch, change, reason
):
    from fused_vendor.integrations.vllm import takeover

    save("qwen3-moe", "block", num_hidden_layers=1)
    engine = engines.Engine(tmp_path, flag=False, compilation=engines.EAGER)
    change(engine.model.model.layers[0])
    takeover.take(engine.model, engine.config, {})
    owners = [
        getattr(each, name, each) for each in engine.model.modules() for name in ("quant_method", "impl")
    ]
    taken = {id(each) for each in owners if each is not None and vars(each).keys() & {"apply", "forward"}}
    assert (
        reason in log() and len(taken) == 5
    )  # of the embedding, two products, attention, experts and the head
