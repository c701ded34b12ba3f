"""transformers' mixtures of experts, through `optimize` and through its registry."""

import copy
import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.distributed import DistributedConfig

import fused_vendor as fv
import fused_vendor.experts
from fused_vendor.integrations.transformers import experts
from tests.compile import zoo
from tests.models.test_traces import Noting
from tests.support import run_python

SIZES = zoo.SIZES | {"num_key_value_heads": 4, "num_experts_per_tok": 2, "initializer_range": 0.2}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": LATENT
    | {
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
    },
}


def build(family, **settings):
    return zoo.transformer(
        family, "AutoModelForCausalLM", **SIZES | FAMILIES.get(family, {}) | settings
    ).eval()


def by_optimize(model):
    return fv.optimize(model, force=True)


def by_registry(model):
    model.set_experts_implementation("fused_vendor")


@torch.no_grad()
@pytest.mark.parametrize("fuse", [by_optimize, by_registry])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_generated_tokens_stay(family, fuse, calls):
    model, inputs = build(family), zoo.padded_tokens()

    def answers():
        return model(**inputs).logits, model.generate(
            **inputs, max_new_tokens=4, min_new_tokens=4, do_sample=False
        )

    expected = answers()
    report = fuse(model)
    torch.testing.assert_close(answers(), expected, rtol=1e-4, atol=1e-4)
    assert [call[:2] for call in calls if call[0] == "moe"] == [("moe", "silu")] * 5
    assert report is None or (not report.skipped and "moe with silu" in report.fused.values())


@torch.no_grad()
@pytest.mark.parametrize("fuse", [by_optimize, by_registry])
def test_the_layer_compiles_to_one_op(fuse):
    model, graphs = build("mixtral"), []
    block, x = model.model.layers[0].mlp, torch.randn(2, 5, zoo.WIDTH)
    expected = block(x)
    fuse(model)
    compiled = torch.compile(
        block, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True
    )
    torch.testing.assert_close(compiled(x), expected)
    assert "fused_vendor.moe" in graphs[0]


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("mixtral", {"hidden_act": "mish"}, "activation"),
    ],
)
def test_other_experts_are_left_to_transformers_and_reported(family, settings, reason, calls):
    model, inputs = build(family, **settings), zoo.padded_tokens()
    expected = model(**inputs).logits
    report = fv.optimize(model, force=True)
    assert reason in report.skipped["model.layers.0.mlp.experts"] and report.share < 0.2
    by_registry(model)
    with pytest.warns(UserWarning, match=f"to transformers: .*{reason}"):
        torch.testing.assert_close(model(**inputs).logits, expected, rtol=1e-4, atol=1e-4)
    assert "moe" not in [op for op, _, _ in calls]


@torch.no_grad()
@pytest.mark.parametrize("fuse", [by_optimize, by_registry])
def test_an_activation_that_is_a_function_is_fused(fuse, calls):
    model, inputs = build("mixtral"), zoo.padded_tokens()
    layer = model.model.layers[0].mlp.experts
    del layer.act_fn
    layer.act_fn = torch.nn.functional.gelu
    expected = model(**inputs).logits
    fuse(model)
    torch.testing.assert_close(model(**inputs).logits, expected, rtol=1e-4, atol=1e-4)
    assert ("moe", "gelu") in [call[:2] for call in calls]


@torch.no_grad()
@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_an_id_that_names_no_expert_does_what_it_did(family, implementation, calls):
    model, x, weights = build(family), torch.randn(2, zoo.WIDTH), torch.rand(2, 2)
    model.set_experts_implementation(implementation)

    def outcome(stray):
        try:
            return model.model.layers[0].mlp.experts(x, torch.tensor([[0, 1], [stray, 2]]), weights)
        except (IndexError, RuntimeError):
            return None

    strays = (3, -1, -3, -5, 4, 5, 99)
    expected = [*map(outcome, strays)]
    by_optimize(model)
    torch.testing.assert_close([*map(outcome, strays)], expected, rtol=1e-4, atol=1e-4)
    assert len(calls) == sum(each is not None for each in expected)


@torch.no_grad()
def test_ids_from_the_blocks_own_router_cost_no_check(calls):
    model, x = build("mixtral"), torch.randn(2, 5, zoo.WIDTH)
    model.set_experts_implementation("batched_mm")
    expected = (block := model.model.layers[0].mlp)(x)
    by_optimize(block)
    with Noting() as mode:
        torch.testing.assert_close(block(x), expected)
    assert "moe" in mode.names and not {"clamp", "arange", "index"} & {*mode.names[: mode.names.index("moe")]}


@torch.no_grad()
def test_a_hook_on_the_activation_still_runs():
    model, inputs = build("mixtral"), zoo.padded_tokens()
    model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda module, given, result: result * 3)
    expected = model(**inputs).logits
    by_registry(model)
    with pytest.warns(UserWarning, match="to transformers: .*hooks"):
        torch.testing.assert_close(model(**inputs).logits, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("fuse", [by_optimize, by_registry])
def test_block_scaled_fp8_experts(fuse, calls):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    exact = build("qwen3_moe", hidden_size=256, moe_intermediate_size=128, initializer_range=0.05)
    model = copy.deepcopy(exact)
    replace_with_fp8_linear(
        model, ["lm_head", "model.layers.0.self_attn"], FineGrainedFP8Config(), pre_quantized=True
    )
    block, wide = (each.model.layers[0].mlp for each in (model, exact))
    for name in ("gate_up_proj", "down_proj"):
        weight = fv.quantize(getattr(wide.experts, name).mul_(torch.arange(1.0, 5).view(4, 1, 1)), "block")
        getattr(wide.experts, name).copy_(weight.dequantize())
        setattr(block.experts, name, torch.nn.Parameter(weight.data, False))
        setattr(block.experts, f"{name}_scale_inv", torch.nn.Parameter(weight.scale, False))
    fuse(model.eval())
    x = torch.randn(2, 9, 256)
    assert (block(x) - wide(x)).norm() < 0.08 * wide(x).norm()
    assert [op for op, _, _ in calls] == ["fp8_moe"]
    block.experts._apply_gate = lambda both: both[..., ::2]
    assert "computes more" in experts.why_not_experts(block.experts)


@torch.no_grad()
def check_one_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    torch.manual_seed(0)
    inputs, load = zoo.padded_tokens(), functools.partial(AutoModelForCausalLM.from_pretrained, folder)
    split = DistributedConfig(tp_size=2, enable_expert_parallel=True)
    model = load(distributed_config=split, experts_implementation="fused_vendor")
    with mock.patch.object(experts, "moe", wraps=fv.moe) as moe:
        torch.testing.assert_close(model(**inputs).logits, load()(**inputs).logits, rtol=1e-4, atol=1e-4)
    _, gate_up, _, ids, _ = moe.call_args.args
    assert len(gate_up) == 2 and 2 in ids  # which marks the other rank's tokens
    dist.destroy_process_group()


@pytest.mark.timeout(300)
@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would give each rank a GPU of its own")
def test_experts_split_between_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    build("qwen3_moe").save_pretrained(tmp_path)
    assert torch.multiprocessing.spawn(check_one_rank, (tmp_path,), nprocs=2) is None


def test_importing_the_package_does_not_import_transformers():
    run_python("-c", "import sys, fused_vendor; assert 'transformers' not in sys.modules")


def test_registering_the_name_is_silent():
    done = run_python("-c", "import fused_vendor.experts")
    assert done.stdout + done.stderr == ""
