"""An optimized model is an ordinary module to the tools that people use with it."""

import copy
import io

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn

import fused_vendor as fv
from tests.compile import zoo as architectures
from tests.compile.support import compiled, reported, rewritten
from tests.models import zoo

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def residuals(calls):
    count = sum("residual" in given for _, _, given in calls)
    calls.clear()
    return count


def hook_every_module(model):
    for module in model.modules():
        add_hook_to_module(module, ModelHook())


def wrap_in_closures(model):
    for module in model.modules():
        module.forward = (lambda inner: lambda *args, **kwargs: inner(*args, **kwargs))(module.forward)


def offload(model):
    accelerate.cpu_offload(model, torch.device("cpu"))


@pytest.mark.parametrize("wrap", [hook_every_module, offload, wrap_in_closures])
def test_restore_reaches_under_whatever_wrapped_the_model(wrap, calls):
    model, inputs = zoo.build("llama")
    expected = zoo.run(model, inputs)
    fv.optimize(model)
    wrap(model)
    torch.testing.assert_close(zoo.run(model, inputs), expected, **CLOSE)
    assert calls
    fv.restore(model)
    calls.clear()
    assert torch.equal(zoo.run(model, inputs), expected) and not calls


def test_hooks_that_were_removed_are_in_nobodys_way(calls):
    model, inputs = zoo.build("llama")
    hook_every_module(model)
    remove_hook_from_module(model, recurse=True)
    assert not fv.optimize(model).skipped
    zoo.run(model, inputs)
    assert residuals(calls) == 4


def test_an_offloaded_model_is_fused_as_far_as_its_hooks_allow(calls):
    by_weight, inputs = zoo.build("llama")
    by_layer, expected = copy.deepcopy(by_weight), zoo.run(by_weight, inputs)
    offload(by_weight)
    for layer in by_layer.model.layers:
        add_hook_to_module(layer, AlignDevicesHook("cpu", offload=True, place_submodules=True))

    report = fv.optimize(by_weight)
    assert report.share == 0 and report.skipped["model.layers.0.mlp.down_proj"] == "it has hooks"
    torch.testing.assert_close(zoo.run(by_weight, inputs), expected, **CLOSE)
    assert [op for op, _, _ in calls] == ["rms_norm"] * 5 + ["linear"]  # the head is a block of its own

    assert not fv.optimize(by_layer).skipped
    torch.testing.assert_close(zoo.run(by_layer, inputs), expected, **CLOSE)
    assert residuals(calls) == 4


@pytest.mark.parametrize("when", ["before", "after"])
def test_peft_adapters_apply_and_merge(when, calls):
    import peft

    model, inputs = zoo.build("llama")
    if when == "after":
        fv.optimize(model)
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
    ).eval()
    if when == "before":
        fv.optimize(model)
    result = zoo.run(model, inputs)
    assert residuals(calls) == 4  # the layer's own product takes the adapter's as its residual
    fv.restore(model)
    torch.testing.assert_close(result, zoo.run(model, inputs), **CLOSE)
    merged = model.merge_and_unload()
    assert fv.optimize(merged).share
    torch.testing.assert_close(zoo.run(merged, inputs), result, **CLOSE)
    assert residuals(calls) == 4


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_fsdp(one_rank, calls):
    from torch.distributed.fsdp import fully_shard

    model, inputs = zoo.build("timm")
    expected = zoo.run(model, inputs)
    fv.optimize(model)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=one_rank)
    torch.testing.assert_close(zoo.run(model, inputs), expected, **CLOSE)
    assert residuals(calls) == 4
    fv.restore(model)
    assert torch.equal(zoo.run(model, inputs), expected) and not calls


def test_diffusers_group_offloading(calls):
    model, inputs = architectures.build("flux")
    expected = zoo.run(model, inputs)
    fv.optimize(model, exclude="single_transformer_blocks")
    model.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)
    torch.testing.assert_close(zoo.run(model, inputs), expected, **CLOSE)
    assert residuals(calls) == 5


def test_fx_traces_the_plain_graph():
    model, _ = zoo.build("timm")
    plain = torch.fx.symbolic_trace(model.blocks[0], {"attn_mask": None, "is_causal": False}).code
    fv.optimize(model)
    assert torch.fx.symbolic_trace(model.blocks[0], {"attn_mask": None, "is_causal": False}).code == plain


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_gets_the_plain_graph(dynamo, tmp_path):
    import onnx

    def exported():
        torch.onnx.export(model, (torch.randn(2, 8),), tmp_path / "model.onnx", dynamo=dynamo, verbose=False)
        return [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]

    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.LayerNorm(8)).eval()
    plain = exported()
    fv.optimize(model)
    assert exported() == plain


def test_a_pickled_model_loads_with_weights_only(calls):
    model, x, file = (
        nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).eval(),
        torch.randn(2, 8),
        io.BytesIO(),
    )
    classes = [type(each) for each in model.modules()]
    fv.optimize(model)
    torch.save(model, file)
    with torch.serialization.safe_globals(classes):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(loaded(x), model(x))
    assert [call[:2] for call in calls] == [("linear", "gelu"), ("layer_norm", None)] * 2
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_many_kinds_of_block_are_each_compiled_by_themselves():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

        def forward(self, x):
            return x + self.layer(x)

    graphs = []
    torch.compiler.reset()
    for number in range(10):
        block = type(f"Block{number}", (Block,), {})().eval()
        fv.optimize(block)
        block.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        block(torch.randn(2, 8))
    assert len(graphs) == 10 and all("fused_vendor" in each.code for each in graphs)


def test_the_back_end_loses_nothing_on_an_optimized_model():
    model, inputs = zoo.build("llama")
    found = []
    for _ in range(2):
        torch.compiler.reset()
        with reported() as outcomes:
            zoo.run(compiled(model), inputs)
        found.append(rewritten(outcomes))
        fv.optimize(model)
    assert found[0] == found[1] and found[1]["qkv + rotary"] == 2


def test_another_back_end_gets_no_op_for_what_is_excluded():
    model = nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)) for _ in range(2)])
    fv.optimize(model.eval(), exclude=["0", "1.2"])
    graphs = []
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(torch.randn(2, 8))
    assert graphs[0].code.count("torch.ops.fused_vendor.linear") == 1
