"""Small models that each spell one thing."""

import pickle

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import fused_vendor as fv


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(16, 16) for _ in range(3))
        self.gamma, self.wide = nn.Parameter(torch.randn(16)), nn.Parameter(torch.randn(2, 5, 16))
        self.relu, self.history, self.flag = nn.ReLU(inplace=True), [], True


def tanh_gelu(self, x):
    return self.b(F.gelu(self.a(x), approximate="tanh"))


def scaled_residual(self, x):
    return x + self.gamma * F.dropout(self.b(self.relu(self.a(x))), 0.5, self.training)


def gated(self, x):
    return self.c(self.b(x) * F.silu(self.a(x)))


def used_twice(self, x):
    hidden = self.a(x)
    return torch.relu(hidden) * hidden


def wider_addend(self, x):
    return self.a(x) + self.wide


def input_changed_meanwhile(self, x):
    hidden = self.a(x)
    x.mul_(2)
    return F.gelu(hidden)


def input_changed_afterwards(self, x):
    hidden = F.silu(self.a(x))
    x += self.b(x).tanh()
    return hidden * x


def added_in_place(self, x):
    alias = x
    x += self.a(x)
    return alias


def keeps_state(self, x):
    self.last = F.gelu(self.a(x))
    return self.last


def keeps_history(self, x):
    self.history.append(x)
    return F.gelu(self.a(x))


def branches(self, x):
    return F.gelu(self.a(x)) if self.flag else self.a(x).tanh()


def changes_input_on_one_branch(self, x):
    hidden = self.a(x)
    if x.shape[0] == 5:
        x.mul_(2)
    return F.gelu(hidden)


def changes_input_if_asked(self, x, factor=None):
    hidden = self.a(x[:])
    if factor is not None:
        x.mul_(factor)
    return F.gelu(hidden)


def adds_in_place_to_the_product(self, x):
    hidden = alias = self.a(x)
    hidden += x
    return alias


def activates_in_place(self, x):
    hidden = self.a(x)
    self.relu(hidden)
    return hidden + x


def keeps_the_product(self, x):
    self.history.append(hidden := self.a(x))
    return F.gelu(hidden)


def asks_for_the_type(self, x):
    hidden = self.a(x)
    return x + (hidden.sin() if isinstance(hidden, torch.Tensor) else hidden)


def asks_for_the_shape(self, x):
    hidden = self.a(x)
    assert hidden.shape[-1] == hidden.size(hidden.dim() - 1) == 16 and hidden.dtype == x.dtype
    return hidden + x


def asks_for_a_class(self, x):
    return F.gelu(self.a(x)) if isinstance(self.a, nn.Linear) else x


def scaled_by_a_number(self, x):
    return x + self.a(x) * 0.125


def scale_would_be_rounded(self, x):
    return x + self.a(x) * 0.3


def spelled_out(self, x):
    hidden = self.a(x)
    return hidden * hidden.sigmoid()


def two_products_added(self, x):
    return self.a(x) + self.b(x)


def packed(self, x):
    gate, up = torch.chunk(self.a(x), 2, dim=-1)
    return F.silu(gate) * up


def packed_and_changed(self, x):
    both = self.a(x)
    gate, up = both.chunk(2, dim=-1)
    gate.mul_(2)
    return both + torch.cat([up, gate], -1)


def channels_first(self, x):
    pixels = x.view(1, 5, 1, 16)
    return self.a(pixels).permute(0, 3, 1, 2) * self.gamma.view(-1, 1, 1) + pixels.permute(0, 3, 1, 2)


def leaves_no_grad(self, x):
    with torch.no_grad():
        hidden = self.a(x)
    return hidden + x


@pytest.mark.parametrize(
    ("forward", "fused"),
    [
        (tanh_gelu, ["gelu_tanh"]),
        (scaled_residual, ["relu", "output_scale", "residual"]),
        (input_changed_afterwards, ["silu"]),
        (gated, ["silu", "up_weight"]),
        *[(each, ["gelu"]) for each in (keeps_state, keeps_history, branches, asks_for_a_class)],
        *[
            (each, ["residual"])
            for each in (adds_in_place_to_the_product, asks_for_the_shape, two_products_added)
        ],
        *[(each, ["output_scale", "residual"]) for each in (scaled_by_a_number, channels_first)],
        (activates_in_place, ["relu", "residual"]),
        (packed, ["silu", "up_weight"]),
        (changes_input_if_asked, ["gelu"]),
        (spelled_out, ["silu"]),
        *[
            (each, [])
            for each in (
                used_twice,
                wider_addend,
                input_changed_meanwhile,
                added_in_place,
                changes_input_on_one_branch,
                keeps_the_product,
                asks_for_the_type,
                scale_would_be_rounded,
                packed_and_changed,
                leaves_no_grad,
            )
        ],
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@torch.no_grad()
def test_only_what_is_safe_is_fused(forward, fused, calls):
    model, x = type("Model", (Base,), {"forward": forward})().eval(), torch.randn(5, 16)
    attributes = set(vars(model))
    report = fv.optimize(model)
    str(report)
    assert (set(vars(model)), model.history) == (attributes, [])
    result = model(x.clone())
    extras = [
        [activation, *sorted(given & {"output_scale", "residual", "up_weight"})]
        for _, activation, given in calls
    ]
    assert [each for parts in extras for each in parts if each] == fused
    assert type(result) is torch.Tensor and bool(report.share) == bool(fused)
    fv.restore(model)
    torch.testing.assert_close(result, model(x.clone()))


class Inheriting(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@torch.no_grad()
def test_a_forward_may_call_super(calls):
    model, x = Inheriting(nn.Linear(8, 8), nn.GELU()).eval(), torch.randn(3, 8)
    expected = model(x)
    fv.optimize(model)
    torch.testing.assert_close(model(x), expected)
    assert calls == [("linear", "gelu", {"x", "weight", "bias", "residual"})]
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)


@torch.no_grad()
def test_a_sequential_may_be_sliced_and_extended(calls):
    layers = [nn.Linear(16, 16), nn.GELU(), nn.Dropout(), nn.RMSNorm(16), nn.Linear(16, 16), nn.SiLU()]
    model, x = nn.Sequential(*layers).eval(), torch.randn(5, 16)
    expected = [model(x), model[:1](x), model[1:](x), model(x).tanh()]
    assert fv.optimize(model).fused == {"0": "linear + gelu", "3": "rms_norm", "4": "linear + silu"}
    results = [model(x)]
    assert [call[:2] for call in calls] == [("linear", "gelu"), ("rms_norm", None), ("linear", "silu")]
    results += [model[:1](x), model[1:](x), model.append(nn.Tanh())(x)]
    torch.testing.assert_close(results, expected)


@torch.no_grad()
def test_norms_over_several_dimensions_are_reported():
    model = nn.ModuleList(
        [nn.LayerNorm((4, 8)), timm.layers.LayerNorm2d(8), nn.LayerNorm(8, bias=False)]
    ).eval()
    report = fv.optimize(model)
    assert (list(report.skipped), report.fused) == (["0"], {"1": "layer_norm", "2": "layer_norm"})
    with pytest.raises((RuntimeError, ValueError)):
        model[2](torch.ones(3, 7))


@torch.no_grad()
def test_a_convolution_that_cuts_patches_becomes_a_linear():
    embed = pytest.importorskip("timm.layers").PatchEmbed
    model = nn.ModuleList(
        [embed(None, (4, 2), 3, 16), embed(None, 4, 3, 16, flatten=False), nn.Conv2d(3, 16, 4, 4)]
    )
    image = torch.randn(2, 3, 11, 9)  # with pixels left over
    expected = model.eval()[0](image)
    assert sorted(fv.optimize(model).fused) == ["0.proj", "1.proj", "2"]
    torch.testing.assert_close(model[0](image), expected)
    assert model[2](image).is_contiguous()


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: -grad)


class Head(nn.Module):
    def forward(self, x):
        return Reversed.apply(x)


class WithHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.head = nn.Linear(8, 8), nn.Sequential(Head())
        self.register_buffer("count", torch.zeros(()))

    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        self.count.add_(1)
        return self.head(F.relu(self.a(x)))


def test_buffers_autocast_and_a_custom_gradient_keep_their_effect():
    model, x = WithHead().eval(), torch.randn(4, 8)
    (expected,) = torch.autograd.grad(model(x).sum(), model.a.weight)
    assert fv.optimize(model, force=True).fused == {}
    assert model.count == 1
    with torch.autocast("cpu"):
        result = model(x)
    assert result.dtype == torch.float32
    torch.testing.assert_close(torch.autograd.grad(result.sum(), model.a.weight)[0], expected)


@torch.no_grad()
def test_an_activation_replaced_by_one_of_its_class_takes_effect():
    block = nn.Sequential(nn.Linear(8, 8), nn.GELU("tanh"))
    layer, x = nn.TransformerEncoderLayer(8, 2, 64, activation=nn.GELU("tanh")), 3 * torch.randn(9, 4, 8)
    models = nn.ModuleList([block, layer]).eval()
    fv.optimize(models)
    block[1] = layer.activation = nn.GELU().eval()
    results = [model(x) for model in models]
    fv.restore(models)
    torch.testing.assert_close(results, [model(x) for model in models], rtol=0, atol=1e-5)


class OwnRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.normalized_shape, self.eps, self.weight = 8, 1e-6, nn.Parameter(torch.ones(8))

    def forward(self, x):
        return F.rms_norm(x, [self.normalized_shape], self.weight, self.eps)


def test_a_norm_whose_shape_is_an_int():
    assert fv.optimize(OwnRMSNorm().eval()).fused == {"": "rms_norm"}


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.eps, self.gain = formula, 0.5, nn.Parameter(torch.randn(8))

    def forward(self, x):
        return self.formula(x, self.gain, self.eps)


def rms(x, eps, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


@pytest.mark.parametrize(
    ("formula", "is_fused"),
    [
        (lambda x, gain, eps: gain * rms(x, eps), True),
        (lambda x, gain, eps: (rms(x.float(), eps) * (1 + gain.float())).type_as(x), True),
        (lambda x, gain, eps: F.layer_norm(x, x.shape[-1:], None, gain, eps), True),
        (lambda x, gain, eps: rms(x, 0.25), True),
        (lambda x, gain, eps: gain * rms(x, eps, dim=2), False),
        (lambda x, gain, eps: (2 + gain) * rms(x, eps), True),
        (lambda x, gain, eps: gain * rms(x, eps) * 2, True),
        (lambda x, gain, eps: gain * rms(x.clamp(max=1), eps), True),
        (lambda x, gain, eps: rms(x.float(), eps), True),
    ],
)
@torch.no_grad()
def test_a_norm_is_known_by_its_formula(formula, is_fused, calls):
    model, x = Formula(formula).eval(), torch.randn(2, 3, 8, 8)
    fv.optimize(model)
    for model.eps in (0.75, np.float32(0.25)):
        torch.testing.assert_close(model(x), formula(x, model.gain, model.eps))
    assert bool(calls) == is_fused


def test_a_traced_module_still_pickles():
    model, x = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval()), torch.randn(2, 8)
    fv.optimize(model)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), model(x))
