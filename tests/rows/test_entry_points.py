"""The five fixed-function entry points, with the back end that `auto` gives them."""

import pytest
import torch
import torch.nn.functional as F

import fused_vendor as fv
from fused_vendor.kernels.fused_bias_gelu_exact import fused_bias_gelu_exact
from fused_vendor.kernels.fused_bias_gelu_tanh import fused_bias_gelu_tanh
from fused_vendor.kernels.fused_gemm_epilogue import fused_gemm_bias_gelu
from fused_vendor.kernels.fused_layernorm import fused_layernorm
from fused_vendor.kernels.fused_masked_softmax import fused_masked_softmax
from tests.support import GPU


@pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
def test_each_computes_its_formula_and_says_how(device):
    x, residual = torch.randn(2, 24, 40, device=device)
    weight, bias = torch.randn(2, 40, device=device)
    matrix, mask = torch.randn(40, 40, device=device) / 6, residual > 0
    cases = [
        (fused_bias_gelu_tanh(x, bias, residual), F.gelu(x + bias, approximate="tanh") + residual, "triton"),
        (fused_bias_gelu_exact(x, bias, residual), F.gelu(x + bias) + residual, "triton"),
        (fused_layernorm(x, weight, bias, 0.1), F.layer_norm(x, [40], weight, bias, 0.1), "triton"),
        (fused_masked_softmax(x, mask), x.masked_fill(~mask, -torch.inf).softmax(-1), "triton"),
        (
            fused_gemm_bias_gelu(x, matrix, bias, residual),
            F.gelu(x @ matrix + bias, approximate="tanh") + residual,
            "cublaslt",
        ),
    ]
    for result, expected, backend in cases:
        assert isinstance(result, fv.KernelRunResult)
        torch.testing.assert_close(result.output, expected)
        assert result.backend == ("torch" if device == "cpu" else backend)
        assert (result.fallback_reason is None) == (device != "cpu")


def test_the_mask_must_be_boolean():
    with pytest.raises(TypeError, match="mask must have dtype bool, got float32"):
        fused_masked_softmax(torch.ones(2, 3), torch.ones(2, 3))


def test_b_must_be_k_by_n():
    with pytest.raises(ValueError, match=r"B \[K, N\], got \[2, 3\] and \[5, 3\]"):
        fused_gemm_bias_gelu(torch.ones(2, 3), torch.ones(5, 3))
