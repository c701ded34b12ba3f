"""Each family gives the same answers, and really takes the fused calls."""

import copy

import pytest
import torch

import fused_vendor as fv
from tests.models import zoo
from tests.support import GPU, HALF_DTYPES

every_family = pytest.mark.parametrize("name", zoo.ZOO)
some_families = pytest.mark.parametrize(
    "name", ["distilbert", "llama", "timm_layer_scale", "torch_post_norm"]
)
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


@every_family
@torch.no_grad()
def test_the_answers_stay_and_every_epilogue_is_fused(name, calls):
    model, inputs = zoo.build(name)
    entry, expected = zoo.ZOO[name], zoo.run(model, inputs)
    report = fv.optimize(model)
    assert not report.skipped
    torch.testing.assert_close(zoo.run(model, inputs), expected, **CLOSE)

    assert [(op == "gated_linear", activation) for op, activation, _ in calls if activation] == [
        (entry.gated, entry.activation)
    ] * 2
    assert sum("residual" in given for _, _, given in calls) == entry.residuals
    assert (
        sum({"output_scale", "residual"} <= given for _, _, given in calls) == entry.residuals * entry.scaled
    )
    assert sum(op.endswith("_norm") for op, _, _ in calls) >= 4
    assert entry.activation in str(report)
    has_patches = any(isinstance(module, torch.nn.Conv2d) for module in model.modules())
    assert ("patch embedding" in str(report)) == has_patches

    fv.restore(model)
    calls.clear()
    assert torch.equal(zoo.run(model, inputs), expected)
    assert not calls


@some_families
@torch.no_grad()
def test_it_compiles_whole_with_the_fused_ops_inside(name):
    model, inputs = zoo.build(name)
    expected = zoo.run(model, inputs)
    fv.optimize(model)
    targets = []

    def backend(graph, _):
        targets.extend(node for node in graph.graph.nodes if "fused_vendor" in str(node.target))
        return graph

    torch.compiler.reset()
    torch.testing.assert_close(
        zoo.run(torch.compile(model, fullgraph=True, backend=backend), inputs), expected, **CLOSE
    )
    products = [node for node in targets if str(node.target) == "fused_vendor.linear.default"]
    assert sum(node.args[4] is not None for node in products) == zoo.ZOO[name].residuals


@some_families
def test_gradients_in_eval_mode(name, calls):
    model, inputs = zoo.build(name)
    optimized = copy.deepcopy(model)
    fv.optimize(optimized, force=True)
    seed = torch.randn_like(zoo.run(model, inputs))
    for each in (model, optimized):
        zoo.run(each, inputs).backward(seed)
    torch.testing.assert_close(
        *[{key: p.grad for key, p in each.named_parameters()} for each in (optimized, model)],
        rtol=1e-3,
        atol=1e-3,
    )
    assert calls


def error(result, exact):
    return float((result.float() - exact).norm() / exact.norm())


@some_families
@pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
@torch.no_grad()
def test_autocast(name, device):
    model, inputs = zoo.build(name)
    model, inputs = model.to(device), zoo.moved(inputs, device)
    exact = zoo.run(model, inputs)
    with torch.autocast(device, torch.bfloat16):
        eager = zoo.run(model, inputs)
        fv.optimize(model)
        fused = zoo.run(model, inputs)
    assert fused.dtype == eager.dtype
    assert error(fused, exact) <= 1.1 * error(eager, exact)


@every_family
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@torch.no_grad()
def test_our_kernels_run_and_are_as_accurate_as_eager(name, dtype):
    model, inputs = zoo.build(name)
    model, inputs = model.to(GPU), zoo.moved(inputs, GPU)
    exact = zoo.run(model, inputs)
    model.to(dtype)
    inputs = zoo.moved(inputs, GPU, dtype)
    eager = zoo.run(model, inputs)
    fv.optimize(model)
    zoo.run(model, inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fused = zoo.run(model, inputs)
        torch.cuda.synchronize()
    assert error(fused, exact) <= 1.1 * error(eager, exact)
    kernels = [
        event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    assert sum("tiled_gemm" in each or "streaming_gemm" in each for each in kernels) >= 8, kernels
    assert kernels.count("norm") >= 4, kernels
    assert not [each for each in kernels if "nvjet" in each or "layer_norm_kernel" in each]


@torch.no_grad()
@pytest.mark.filterwarnings("error:fused_vendor ran")
def test_a_table_whose_width_is_traced_as_a_formula():
    """Ernie 4.5 repeats half of its rotary table, so the width is twice a half."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 40}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("ernie4_5", **sizes)).eval()
    expected = model(tokens := torch.arange(3, 13).view(2, 5)).last_hidden_state
    report = fv.optimize(model, force=True)
    torch.testing.assert_close(model(tokens).last_hidden_state, expected, **CLOSE)
    assert not report.skipped and "qkv + rotary" in report.fused.values()


@torch.no_grad()
def test_a_model_on_the_meta_device_still_runs():
    model, inputs = zoo.build("vit")
    shape = zoo.run(model, inputs).shape
    fv.optimize(model.to("meta"))
    assert zoo.run(model, zoo.moved(inputs, "meta")).shape == shape


@torch.no_grad()
def test_an_attention_function_can_keep_state_on_its_module():
    from transformers import AttentionInterface

    def keeping(module, query, *args, **kwargs):
        module.last_query = query
        return AttentionInterface()["sdpa"](module, query, *args, **kwargs)

    AttentionInterface.register("keeping", keeping)
    model, inputs = zoo.build("vit")
    model.set_attn_implementation("keeping")
    fv.optimize(model)
    zoo.run(model, inputs)
    assert sum(hasattr(module, "last_query") for module in model.modules()) == 2


@pytest.mark.gpu
@torch.inference_mode()
def test_an_optimized_model_replays_in_a_graph():
    model, inputs = zoo.build("vit")
    model, inputs = model.to(GPU, torch.bfloat16), zoo.moved(inputs, GPU, torch.bfloat16)
    fv.optimize(model)
    zoo.run(model, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = zoo.run(model, inputs)
    inputs["pixel_values"].normal_()
    graph.replay()
    torch.testing.assert_close(replayed, zoo.run(model, inputs), rtol=0, atol=2**-4)
