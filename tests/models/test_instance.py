"""An optimized model is still the model that it was."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn

import fused_vendor as fv
from tests.models import zoo

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def optimized(name):
    model, inputs = zoo.build(name)
    plain = copy.deepcopy(model)
    fv.optimize(model)
    return model, plain, inputs


@pytest.mark.parametrize("name", ["gpt2", "llama", "timm", "torch_post_norm"])
def test_parameters_modules_and_other_instances_are_untouched(name, calls):
    model, inputs = zoo.build(name)
    other = copy.deepcopy(model)
    before = [(key, id(value)) for key, value in (*model.named_parameters(), *model.named_modules())]
    text, signatures = repr(model), [inspect.signature(each.forward) for each in model.modules()]
    fv.optimize(model)
    assert [(key, id(value)) for key, value in (*model.named_parameters(), *model.named_modules())] == before
    assert (repr(model), [inspect.signature(each.forward) for each in model.modules()]) == (text, signatures)
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
    zoo.run(other, inputs)
    assert not calls


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(assign):
    model, _, inputs = optimized("gpt2")
    zoo.run(model, inputs)
    source, _ = zoo.build("gpt2")
    model.load_state_dict(source.state_dict(), assign=assign)
    torch.testing.assert_close(zoo.run(model, inputs), zoo.run(source, inputs), **CLOSE)


def test_float64_runs_the_original_code_and_float32_resumes(calls):
    model, plain, inputs = optimized("gpt2")
    assert torch.equal(zoo.run(model.double(), inputs), zoo.run(plain.double(), inputs))
    assert not calls
    zoo.run(model.float(), inputs)
    assert calls


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("name", ["vit", "torch_post_norm"])
def test_a_copy_is_optimized_and_independent(name, duplicate, calls):
    model, plain, inputs = optimized(name)
    twin = duplicate(model)
    fv.restore(model)
    for parameter in model.parameters():
        parameter.zero_()
    torch.testing.assert_close(zoo.run(twin, inputs), zoo.run(plain, inputs), **CLOSE)
    assert any("residual" in given for _, _, given in calls)


def test_optimizing_twice_needs_one_restore():
    model, plain, _ = optimized("bert")
    fv.optimize(model)
    fv.restore(model)
    assert [type(each) for each in model.modules()] == [type(each) for each in plain.modules()]


def test_weights_are_freed_without_the_garbage_collector():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU()).eval()
    report = fv.optimize(model)
    model(torch.ones(2, 8))
    assert report.share == 1
    gc.collect()  # making a trace leaves cycles
    gc.disable()
    try:
        model(torch.ones(2, 8))
        weight = weakref.ref(model[0].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_it_can_be_optimized_on_the_meta_device():
    with torch.device("meta"):
        report = fv.optimize(zoo.ZOO["llama"].build().eval())
    assert report.fused == fv.optimize(zoo.ZOO["llama"].build().eval()).fused


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_hidden_states_and_attentions(name):
    model, plain, inputs = optimized(name)
    outputs = []
    for each in (model, plain):
        each.set_attn_implementation("eager")
        output = each(**inputs, output_hidden_states=True, output_attentions=True)
        outputs.append((output.hidden_states, output.attentions))
    torch.testing.assert_close(*outputs, **CLOSE)
    assert {*fv.optimize(model).skipped.values()} == {"it has hooks"}  # transformers leaves them on


def test_training_mode_runs_the_original_code(calls):
    model, plain, inputs = optimized("gpt2")
    results = []
    for each in (model, plain):
        torch.manual_seed(1)
        results.append(zoo.run(each.train(), inputs))
    assert torch.equal(*results)
    assert not calls


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, plain, inputs = optimized("timm_layer_scale")
    program = torch.export.export(model, (inputs["x"],), strict=strict)
    ours = [node for node in program.graph.nodes if str(node.target) == "fused_vendor.linear.default"]
    assert sum(node.args[4] is not None for node in ours) == 4
    torch.testing.assert_close(program.module()(inputs["x"]), zoo.run(plain, inputs), **CLOSE)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.filterwarnings("ignore:.*nested")
def test_torchs_encoder_with_padding(batch_first, nested):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested).eval()
    x, padding = torch.randn(3, 3, 32), torch.tensor([[0, 0, 0], [0, 0, 1], [0, 1, 1]]).bool()
    masks = [None, torch.rand(12, 3, 3).triu(1) > 0.5]
    expected = [model(x, mask, padding, is_causal=False) for mask in masks]
    fv.optimize(model)
    torch.testing.assert_close(
        [model(x, mask, padding, is_causal=False) for mask in masks], expected, **CLOSE
    )


def test_only_modules_are_accepted():
    with pytest.raises(TypeError, match="force must be True or False, got 'no'"):
        fv.optimize(nn.Linear(8, 8), force="no")
    for function in (fv.optimize, fv.restore):
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
            function({})


class Pooler(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = torch.nn.Linear(64, 32)

    def forward(self, hidden):
        return self.dense(hidden[:, 0])


def test_a_pooler_exports_for_any_length():
    model, short = Pooler().eval(), torch.randn(3, 2, 64)
    expected = model(short)
    assert fv.optimize(model).fused
    lengths = ({1: torch.export.Dim("length", max=512)},)
    program = torch.export.export(model, (torch.randn(3, 20, 64),), dynamic_shapes=lengths)
    torch.testing.assert_close(program.module()(short), expected)


class ByLength(Pooler):
    def forward(self, hidden):
        return self.dense(hidden).relu() if hidden.shape[1] > 10 else self.dense(hidden)


def test_export_still_sees_a_branch_on_the_length():
    model = ByLength().eval()
    fv.optimize(model)
    lengths = ({1: torch.export.Dim("length", max=512)},)
    with pytest.raises(Exception, match="Constraints violated"):
        torch.export.export(model, (torch.randn(3, 20, 64),), dynamic_shapes=lengths)


@pytest.mark.parametrize("mode", ["no_grad", "enable_grad"])
def test_torchs_encoder_layer_keeps_what_its_fast_path_ignores(mode, calls):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    plain, x = copy.deepcopy(layer), torch.randn(2, 5, 32)
    fv.optimize(layer, force=True)
    layer(x)
    assert sum("residual" in given for _, _, given in calls) == 2
    layer.activation = plain.activation = torch.tanh
    with getattr(torch, mode)():
        torch.testing.assert_close(layer(x), plain(x), **CLOSE)
