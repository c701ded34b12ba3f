"""Values that tell a wrong formula from a right one."""

import pytest
import torch

import fused_vendor as fv
from fused_vendor.core.activations import ACTIVATIONS, activate
from tests.support import HALF_DTYPES, all_values, assert_within_one_ulp, on_gemm_targets


@on_gemm_targets(opencl=True)
def test_residual_is_added_after_the_activation(target):
    x, weight = target.full((16, 64), 0), target.make(64, 64)
    bias, residual = target.full((64,), 1), target.full((16, 64), -1)
    result = target.run(fv.linear, x, weight, bias, activation="gelu_tanh", residual=residual)
    torch.testing.assert_close(result, target.full((16, 64), -0.1588), rtol=0, atol=2e-3)


@on_gemm_targets((torch.float16, torch.float32), opencl=True)
@pytest.mark.parametrize(("activation", "expected"), [("gelu", -0.009361), ("gelu_tanh", -0.008888)])
def test_the_two_gelus_differ(target, activation, expected):
    zeros = target.full((16, 64), 0)
    arguments = (zeros, target.make(64, 64), target.full((64,), -2.7))
    result = target.run(fv.linear, *arguments, activation=activation, residual=zeros)
    torch.testing.assert_close(result, target.full((16, 64), expected), rtol=0, atol=5e-5)


@on_gemm_targets(HALF_DTYPES, opencl=True)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_value_through_each_activation(target, activation):
    # The interpreter is slow, and meets every value in the tests of bias_act.
    bias = all_values(target.dtype, target.device)[:: 31 if target.device == "cpu" else 1]
    if (target.backend, activation) == ("cublaslt", "gelu_tanh"):
        bias = bias.masked_fill(bias.float() >= 2.0**127, 0)  # the library's documented overflow
    x, weight, residual = target.full((1, 8), 0), target.full((len(bias), 8), 0), torch.zeros_like(bias)[None]
    config = "pointer_128x128x32_s3" if (target.backend, target.device) == ("triton", "cpu") else None
    result = target.run(fv.linear, x, weight, bias, activation=activation, residual=residual, config=config)
    assert_within_one_ulp(result[0], activate(bias.double(), activation))


@on_gemm_targets(opencl=True)
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_infinity_passes_through_each_activation(target, activation):
    x, bias = target.full((16, 64), 0), target.full((64,), torch.inf)
    result = target.run(fv.linear, x, target.make(64, 64), bias, activation=activation, residual=x)
    assert result.isposinf().all()


@on_gemm_targets((torch.float32,), opencl=True)
def test_fp32_is_exact_without_tf32(target):
    x = target.full((128, 128), 1 + 2**-12)
    assert torch.equal(target.run(fv.linear, x, torch.eye(128, device=target.device)), x)


@on_gemm_targets((torch.float32,), interpreted=False)
def test_tf32_follows_torchs_setting_from_call_to_call(target):
    x, identity = target.full((1024, 1024), 1 + 2**-12), torch.eye(1024, device=target.device)
    assert torch.equal(target.run(fv.linear, x, identity), x)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert torch.equal(target.run(fv.linear, x, identity), torch.ones_like(x))
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert torch.equal(target.run(fv.linear, x, identity), x)


@on_gemm_targets((torch.float16,), opencl=True)
def test_partial_sums_are_fp32(target):
    """Each half of K sums to far beyond fp16's range, and the halves cancel."""
    x, weight = target.full((8, 8192), 16), target.full((64, 8192), 16)
    weight[:, 4096:] = -16
    assert torch.equal(target.run(fv.linear, x, weight), target.full((8, 64), 0))
