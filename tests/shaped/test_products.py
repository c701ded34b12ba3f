"""Contractions, convolutions and recurrent cells."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from torch import nn

import fused_vendor as fv
from fused_vendor import extras
from fused_vendor.core.layouts import channels_last_order, in_order
from fused_vendor.core.op import OPS
from fused_vendor.runtime.dispatch import bind
from tests.support import RESTRIDES, on_triton

drawn = hypothesis.settings(derandomize=True, deadline=None, max_examples=20, database=None)


def trits(target, *shape):
    """Their sums are exact, so any difference is a wrong index."""
    return torch.randint(-1, 2, shape, device=target.device).to(target.dtype)


def assert_exact(target, function, *args, **kwargs):
    op = OPS[function.__name__]
    tensors, options = bind(op, *args, **kwargs)
    config = kwargs.pop("config", None)
    exact = op.reference(*[t if t is None else t.double() for t in tensors], *options)
    assert torch.equal(target.run(function, *args, **kwargs, config=config), exact.to(target.dtype))


@on_triton((torch.float16,))
@drawn
@hypothesis.given(data=st.data())
def test_random_equations(target, data):
    sizes = {label: data.draw(st.sampled_from([1, 2, 3, 17])) for label in "abcd"}
    terms = [data.draw(st.text("abcd", max_size=4)) for _ in range(2)]
    used = sorted(set("".join(terms)))
    result = "".join(data.draw(st.permutations(used))[: data.draw(st.integers(0, len(used)))])
    a, b = (trits(target, *[sizes[label] for label in term]) for term in terms)
    a = RESTRIDES[data.draw(st.sampled_from(sorted(RESTRIDES)))](a) if a.dim() else a
    assert_exact(target, extras.einsum, f"{terms[0]},{terms[1]}->{result}", a, b)


@on_triton((torch.float16,))
@drawn
@hypothesis.given(data=st.data())
def test_random_convolutions(target, data):
    dims, groups = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3))
    taps, stride, padding, dilation, spare = (
        [data.draw(st.integers(least, least + 2)) for _ in range(dims)] for least in (1, 1, 0, 1, 0)
    )
    channels, filters = (data.draw(st.sampled_from([1, 3, 8, 24])) for _ in range(2))
    sizes = [(taps[d] - 1) * dilation[d] + 1 + 2 * spare[d] for d in range(dims)]
    x, weight = trits(target, 2, groups * channels, *sizes), trits(target, groups * filters, channels, *taps)
    x, weight = (
        in_order(t, channels_last_order(t.dim())) if data.draw(st.booleans()) else t for t in (x, weight)
    )
    arguments = (x, weight, trits(target, groups * filters), stride, padding, dilation, groups)
    function = OPS[f"conv{dims}d"].function
    assert_exact(
        target, function, *arguments, config=data.draw(st.sampled_from(target.configs(function, *arguments)))
    )


@on_triton(interpreted=False)
@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["bmm", "conv2d", "rnn_cell"])
def test_every_config_on_exact_integers(target, name):
    shapes = {
        "bmm": [(3, 300, 264), (3, 264, 280)],
        "conv2d": [(3, 40, 13, 16), (280, 40, 3, 3), (280,)],
        "rnn_cell": [(150, 264), (150, 136), (136, 264), (136, 136), (136,)],
    }[name]
    options = {"conv2d": {"padding": 1}, "rnn_cell": {"nonlinearity": "relu"}}.get(name, {})
    arguments = [trits(target, *shape) for shape in shapes]
    for config in target.configs(OPS[name].function, *arguments, **options):
        assert_exact(target, OPS[name].function, *arguments, **options, config=config)


@on_triton(interpreted=False)
@pytest.mark.sanitize
def test_every_lstm_config(target):
    state = target.make(2, 150, 72).unbind()
    arguments = (target.make(150, 264), state, *OPS["lstm_cell"].parameters(target.make, 264, 72))
    for config in target.configs(extras.lstm_cell, *arguments):
        target.check(extras.lstm_cell, *arguments, config=config)


@on_triton(opencl=True)
def test_a_convolutions_residual_is_added_after_its_activation(target):
    x, weight, bias = target.full((1, 8, 4), 0), target.make(8, 8, 3), target.full((8,), 1)
    options = {"activation": "gelu_tanh", "residual": target.full((1,), -1)}
    result = target.run(extras.conv1d, x, weight, bias, **options)
    torch.testing.assert_close(result, target.full((1, 8, 2), -0.1588))


@on_triton()
def test_an_epilogue_operand_that_no_matrix_describes_is_copied(target):
    x, weight = target.make(2, 8, 4, 5, 6), target.make(8, 8, 1, 1, 1)
    residual = target.make(2, 1, 1, 5, 1)
    target.check(extras.conv3d, x, weight, residual=residual)
    assert fv.explain(extras.conv3d, x, weight, residual=residual, backend="triton").meta["launches"] == 2


@on_triton((torch.float32,))
@pytest.mark.parametrize("kind", ["tanh", "relu", "lstm"])
def test_cells_follow_torchs_modules_for_many_steps(target, kind):
    module = (nn.LSTMCell(24, 40) if kind == "lstm" else nn.RNNCell(24, 40, nonlinearity=kind)).to(
        target.device
    )
    function, options = (
        (extras.lstm_cell, {}) if kind == "lstm" else (extras.rnn_cell, {"nonlinearity": kind})
    )
    ours = theirs = target.make(2, 3, 40).unbind() if kind == "lstm" else target.make(3, 40)
    with torch.no_grad():
        for x in target.make(5, 3, 24):
            ours, theirs = target.run(function, x, ours, *module.parameters(), **options), module(x, theirs)
    torch.testing.assert_close(ours, theirs)


@on_triton((torch.float32,))
def test_tanh_is_accurate_from_tiny_to_huge(target):
    x = torch.logspace(-20, 30, 2000, device=target.device)
    x, one = torch.cat([x, -x, target.tensor([torch.nan])])[:, None], target.full((1, 1), 1)
    result = target.run(extras.rnn_cell, x, torch.zeros_like(x), one, one)
    torch.testing.assert_close(result, x.tanh(), rtol=2e-6, atol=0, equal_nan=True)
