"""What must not be bypassed, whether it is there before `optimize` or comes afterwards."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils import parametrize

import fused_vendor as fv
from fused_vendor.models import guards, layers, warming
from tests.models import zoo
from tests.support import GPU

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        self.lora_A, self.lora_B = nn.Linear(base.in_features, 4), nn.Linear(4, base.out_features)

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x))


class Rounded(torch.Tensor):
    """Like a quantised weight, it has a matmul of its own."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return function(args[0], (args[1].as_subclass(torch.Tensor) * 8).round() / 8, *args[2:])
        return super().__torch_function__(function, types, args, kwargs)


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def bending_hook(module, args, output):
    first = output[0] if isinstance(output, tuple) else output
    assert all(type(each) is torch.Tensor for each in (first, *args[:1]))
    return (first.sin(), *output[1:]) if isinstance(output, tuple) else first.sin()


def replace_forward(module):
    inner = module.forward
    module.forward = lambda x: 2 * inner(x)


def set_weight(module, weight):
    module.weight = nn.Parameter(weight, requires_grad=False)


# By the module of a ViT layer that it affects, and the words that the report gives as the reason.
# With none, that module is still fused.
CHANGES = {
    "hook_on_linear": ("mlp.fc1", "hooks", lambda layer: layer.mlp.fc1.register_forward_hook(bending_hook)),
    "hook_on_activation": (
        "mlp.activation_fn",
        "hooks",
        lambda layer: layer.mlp.activation_fn.register_forward_hook(bending_hook),
    ),
    "hook_on_dropout": ("dropout", "hooks", lambda layer: layer.dropout.register_forward_hook(bending_hook)),
    "hook_on_attention": (
        "attention",
        "hooks",
        lambda layer: layer.attention.register_forward_hook(bending_hook),
    ),
    "hook_on_block": ("", None, lambda layer: layer.register_forward_hook(bending_hook)),
    "pre_hook": (
        "mlp.fc2",
        "hooks",
        lambda layer: layer.mlp.fc2.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    ),
    "forward": ("mlp", "replaced", lambda layer: replace_forward(layer.mlp)),
    "lora": (
        "attention.o_proj",
        "LoRA",
        lambda layer: setattr(layer.attention, "o_proj", Lora(layer.attention.o_proj).eval()),
    ),
    "quantised": (
        "mlp.fc2",
        "quantised",
        lambda layer: set_weight(layer.mlp.fc2, layer.mlp.fc2.weight.as_subclass(Rounded)),
    ),
    "parametrised": (
        "mlp.fc1",
        "subclass",
        lambda layer: parametrize.register_parametrization(layer.mlp.fc1, "weight", Doubled()),
    ),
    "dropout": ("", None, lambda layer: setattr(layer.dropout.train(), "p", 0.5)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["before", "after"])
@torch.no_grad()
def test_a_change_takes_effect(change, when):
    path, reason, apply = CHANGES[change]
    model, inputs = zoo.build("vit")
    plain, unchanged = copy.deepcopy(model), zoo.run(model, inputs)

    def changed(each):
        torch.manual_seed(1)
        apply(each.layers[1])

    def run(each):
        torch.manual_seed(2)
        return zoo.run(each, inputs)

    if when == "before":
        changed(model)
        report = fv.optimize(model)
        name = f"layers.1.{path}".rstrip(".")
        assert reason is None or reason in report.skipped[name]
        assert (name in report.fused) == (reason is None)
        assert "layers.0" in report.fused
    else:
        fv.optimize(model)
        changed(model)
    changed(plain)
    assert not torch.allclose(run(plain), unchanged, **CLOSE)
    torch.testing.assert_close(run(model), run(plain), **CLOSE)
    fv.restore(model)
    assert torch.equal(run(model), run(plain))


@torch.no_grad()
def test_a_global_hook_sees_every_module():
    model, inputs = zoo.build("vit")
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        zoo.run(model, inputs)
        expected = seen.copy()
        seen.clear()
        fv.optimize(model)
        zoo.run(model, inputs)
    assert seen == expected


@pytest.mark.filterwarnings("ignore")
def test_a_dynamically_quantised_layer():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval())
    report = fv.optimize(model)
    assert (report.fused, list(report.skipped)) == ({}, ["0"])


@pytest.mark.parametrize("activation", ["gelu_10", "relu6", "leaky_relu", "mish", "relu2"])
@torch.no_grad()
def test_an_activation_with_no_fused_form_is_kept(activation, calls):
    model = hf.ViTModel(
        hf.ViTConfig(**zoo.SIZES, **zoo.IMAGE, hidden_act=activation, initializer_range=0.5)
    ).eval()
    inputs = zoo.images()
    expected = zoo.run(model, inputs)
    fv.optimize(model)
    torch.testing.assert_close(zoo.run(model, inputs), expected, rtol=1e-3, atol=1e-3)
    assert calls
    fused_part = {"gelu_10": {"gelu"}, "relu2": {"relu"}}.get(activation, set())  # before a clip, or a square
    assert {name for _, name, _ in calls if name} == fused_part


@torch.no_grad()
def test_excluded_modules_keep_their_class_and_are_really_called(calls):
    model, inputs = zoo.build("llama")
    expected = zoo.run(model, inputs)
    report = fv.optimize(model, exclude=["*.layers.0", "*.down_proj", "lm_head"])
    names = ["model.layers.0", "model.layers.1.mlp.down_proj", "lm_head"]
    assert report.skipped == dict.fromkeys(names, "it is excluded")
    assert not [each for each in report.fused if each.startswith(tuple(names))]
    torch.testing.assert_close(zoo.run(model, inputs), expected, **CLOSE)
    assert [op for op, _, _ in calls if "linear" in op] == ["linear"] * 4 + ["gated_linear"]
    assert list(fv.optimize(model, exclude="lm_head").skipped) == ["lm_head"]


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        (["down_proj"], r"matches no module's whole name; '\*.down_proj' would"),
        ([3], "got int"),
        (None, "got None"),
    ],
)
def test_a_wrong_exclusion_is_named_and_changes_nothing(exclude, message):
    model, _ = zoo.build("llama")
    fv.optimize(model)
    classes = [type(each) for each in model.modules()]
    with pytest.raises((TypeError, ValueError), match=message):
        fv.optimize(model, exclude=exclude)
    assert [type(each) for each in model.modules()] == classes


@pytest.mark.parametrize("name", ["llama", "vit", "torch_post_norm"])
@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.bfloat16), pytest.param(GPU, torch.float32, marks=pytest.mark.gpu)]
)
@torch.no_grad()
def test_the_original_code_runs_where_no_win_is_known(name, device, dtype, calls, monkeypatch):
    monkeypatch.setattr(guards, "FORCED", False)
    model, inputs = zoo.build(name)
    model, inputs = model.to(device, dtype), zoo.moved(inputs, device, dtype)
    expected = zoo.run(model, inputs)
    assert "The original code runs until" in str(fv.optimize(model))
    assert torch.equal(zoo.run(model, inputs), expected)
    assert not calls


@torch.no_grad()
def test_a_small_norm_stays_torchs_but_is_warmed_up(calls, monkeypatch):
    monkeypatch.setattr(guards, "FORCED", False)
    monkeypatch.setattr(layers, "gains_from_fusing", lambda _: True)  # as on an H100
    model = nn.Sequential(nn.LayerNorm(1024)).eval()
    fv.optimize(model)
    rows = guards.LEAST_NORM_VALUES // 1024
    model(torch.randn(rows - 1, 1024))
    assert not calls
    model(torch.randn(rows, 1024))
    assert [op for op, _, _ in calls] == ["layer_norm"]
    assert [call[0].name for call, _ in warming.rehearse(model, torch.randn(1, 1024))] == ["layer_norm"]
