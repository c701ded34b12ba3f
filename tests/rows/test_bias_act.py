import pytest
import torch
import triton.language

import fused_vendor as fv
from fused_vendor.core.activations import ACTIVATIONS, activate
from tests.support import HALF_DTYPES, all_values, assert_within_one_ulp, on_row_targets

TRITON = ["triton"]


@on_row_targets(HALF_DTYPES, TRITON, opencl=True)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_value_through_each_activation(target, activation):
    x = all_values(target.dtype, target.device)
    assert_within_one_ulp(target.run(fv.bias_act, x, activation=activation), activate(x.double(), activation))


@on_row_targets(backends=TRITON, opencl=True)
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
@pytest.mark.parametrize("spread", [0.1, 1, 5])
def test_an_activation_alone_is_as_accurate_as_torchs(target, activation, spread):
    target.check(fv.bias_act, target.make(64, 512, scale=spread), activation=activation)


@on_row_targets(backends=TRITON, opencl=True)
def test_residual_is_added_after_the_activation(target):
    x, bias, residual = target.full((4, 8), 0), target.full((8,), 1), target.full((4, 8), -1)
    result = target.run(fv.bias_act, x, bias, activation="gelu_tanh", residual=residual)
    torch.testing.assert_close(result, target.full((4, 8), -0.1588), rtol=0, atol=1e-3)


@on_row_targets((torch.float32,), TRITON, opencl=True)
@pytest.mark.parametrize(("activation", "expected"), [("gelu", -0.009361), ("gelu_tanh", -0.008888)])
def test_the_two_gelus_differ(target, activation, expected):
    result = target.run(fv.bias_act, target.tensor([-2.7]), activation=activation)
    assert result.item() == pytest.approx(expected, abs=1e-6)


@on_row_targets((torch.float32,), TRITON)
def test_exact_gelu_needs_tritons_erf(target, monkeypatch, cold_plans):
    monkeypatch.delattr(triton.language, "erf")
    x = target.make(4, 8)
    target.check_or_decline({"triton": "triton_erf_unavailable"}, fv.bias_act, x, activation="gelu")
    result = fv.explain(fv.bias_act, x, activation="gelu")
    assert result.backend == "torch"
    assert result.fallback_reason == "triton_erf_unavailable" or target.device == "cpu"
