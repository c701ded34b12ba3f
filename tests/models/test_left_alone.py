"""What must not be bypassed, whether it is there before `optimize` or comes afterwards."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils import parametrize

import fused_vendor as fv
from fused_vendor.core.torch_private import FakeTensorMode
from fused_vendor.models import blocks
from fused_vendor.policy import rewrites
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


# By the module of a ViT layer that it affects, and the words that the report gives as the reason, if any.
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
        None,
        lambda layer: setattr(layer.attention, "o_proj", Lora(layer.attention.o_proj).eval()),
    ),
    "quantised": (
        "mlp.fc2",
        "quantised",
        lambda layer: set_weight(layer.mlp.fc2, layer.mlp.fc2.weight.as_subclass(Rounded)),
    ),
    "parametrised": (
        "",
        None,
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
        assert report.fused["layers.0.mlp.fc2"] == "linear + residual"
    else:
        fv.optimize(model)
        run(model)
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
    assert [op for op, _, _ in calls if "linear" in op] == ["_qkv_linear", "linear", "gated_linear"]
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
@pytest.mark.unforced
@torch.no_grad()
def test_the_original_code_runs_where_no_win_is_known(name, device, dtype, calls, traced):
    model, inputs = zoo.build(name)
    model, inputs = model.to(device, dtype), zoo.moved(inputs, device, dtype)
    expected = zoo.run(model, inputs)
    report = fv.optimize(model)
    assert torch.equal(zoo.run(model, inputs), expected)
    assert not calls and not traced
    assert "The original code runs until" in str(report)


class HidesWeight:
    """As a tool that shards or casts weights puts on top of a module's class."""

    weight = property(lambda self: 2 * self._parameters["weight"])


WAYS_TO_HIDE_A_WEIGHT = {
    "none": lambda layer: None,
    "instance": lambda layer: vars(layer).update(weight=2 * layer.weight),
    "bias": lambda layer: vars(layer).update(bias=layer.bias + 1),
    "class": lambda layer: setattr(layer, "__class__", type("Both", (type(layer), HidesWeight), {})),
    "parametrization": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("way", WAYS_TO_HIDE_A_WEIGHT)
@torch.no_grad()
def test_a_layer_uses_the_weight_that_its_attribute_gives(way, calls):
    plain, x = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).eval(), torch.randn(3, 8)
    model = copy.deepcopy(plain)
    fv.optimize(model)
    model(x)
    for layer in (*plain[::2], *model[::2]):
        WAYS_TO_HIDE_A_WEIGHT[way](layer)
    calls.clear()
    torch.testing.assert_close(model(x), plain(x), **CLOSE)
    assert calls


CHANGES_TO_TORCH = {
    "a child's forward": (nn.Linear, "forward", lambda self, x: x + 1),
    "the block's forward": (nn.Sequential, "forward", lambda self, x: x + 1),
    "a child's __call__": (nn.GELU, "__call__", lambda self, x: x + 1),
    "a property": (nn.Linear, "bias", property(lambda self: self._parameters["bias"] + 1)),
    "a function": (nn.functional, "gelu", lambda x, approximate: x + 1),
}


@pytest.mark.parametrize("change", CHANGES_TO_TORCH)
@torch.no_grad()
def test_a_later_change_to_a_class_or_a_function_takes_effect(change, monkeypatch):
    plain, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).eval(), torch.randn(3, 8)
    model = copy.deepcopy(plain)
    fv.optimize(model)
    before = model(x)
    monkeypatch.setattr(*CHANGES_TO_TORCH[change], raising=False)
    assert not torch.allclose(plain(x), before)
    torch.testing.assert_close(model(x), plain(x))


@pytest.mark.gpu
def test_it_is_idle_while_gradients_are_needed(calls):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU()).to(GPU, torch.bfloat16).eval()
    x = torch.ones(3, 64, device=GPU, dtype=torch.bfloat16)
    fv.optimize(model)
    assert model(x).requires_grad and not calls
    assert not model.requires_grad_(False)(x).requires_grad and len(calls) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.unforced
@torch.no_grad()
def test_tracers_get_the_plain_graph_where_no_win_is_known(dtype):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).to(dtype).eval()
    x = torch.randn(3, 8, dtype=dtype)
    expected = model(x)
    fv.optimize(model)
    exported = [torch.export.export(model, (x,), strict=strict).module() for strict in (False, True)]
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for traced in (*exported, compiled, torch.fx.symbolic_trace(model)):
        assert torch.equal(traced(x), expected)
    assert torch.equal(torch.fx.symbolic_trace(model[0])(x), model[0](x))


@torch.no_grad()
def test_a_forward_that_outlasts_restore_runs_the_original_code(calls):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).eval(), torch.randn(3, 8)
    fv.optimize(model)
    held = [each.forward for each in (model, model[0], model[2])]
    fv.restore(model)
    for forward in held:
        forward(x)
    assert not calls


@pytest.mark.parametrize("has_kernels", [False, True])
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_where_a_win_is_known(device, dtype, is_autocast, has_kernels, monkeypatch):
    monkeypatch.setattr(rewrites, "_has_kernels", lambda device: has_kernels)
    with FakeTensorMode():
        weight = torch.empty(4, 4, dtype=dtype, device=device)
    torch.set_autocast_enabled("cuda", is_autocast)  # the context manager wants a GPU
    try:
        gains = rewrites.is_in_place_to_gain(weight)
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert gains == (device != "cpu" and has_kernels and (dtype != torch.float32 or is_autocast))


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear1, self.linear2 = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.linear2(self.linear1(x).relu())


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("table, layers", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
@torch.no_grad()
def test_a_block_is_judged_by_its_largest_weight(table, layers, is_compiled, calls, monkeypatch):
    """Wan's blocks start with a small table that stays in float32."""
    monkeypatch.setattr(blocks, "is_in_place_to_gain", lambda weight: weight.dtype != torch.float32)
    block = TwoLayers().to(layers).eval()
    block.table = nn.Parameter(torch.randn(1, 6, 8, dtype=table))
    fv.optimize(block)
    run = torch.compile(block, backend="eager", fullgraph=True) if is_compiled else block
    run(torch.randn(3, 8, dtype=layers))
    assert bool(calls) == (layers == torch.bfloat16)


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("make", [TwoLayers, lambda: nn.TransformerEncoderLayer(8, 2, 16)])
@pytest.mark.parametrize("comes_first", [False, True])
@torch.no_grad()
def test_a_layer_in_torchscript_is_called(make, comes_first):
    block, x = make().eval(), torch.randn(3, 2, 8)
    expected, scripted = block(x), torch.jit.script(block.linear1)
    if not comes_first:
        fv.optimize(block)
    block.linear1 = scripted
    if comes_first:
        fv.optimize(block)
    torch.testing.assert_close(block(x), expected)
