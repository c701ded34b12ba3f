"""Inputs on which a kernel was once wrong, each with its neighbours."""

import pytest
import torch

import fused_vendor as fv
from fused_vendor import extras
from fused_vendor.backends.native.gemm_configs import CONFIGS as NATIVE
from tests.support import GPU, HALF_DTYPES, RESTRIDES, Target, on_gemm_targets, on_triton


@on_triton(HALF_DTYPES, interpreted=False)
@pytest.mark.parametrize(
    ("shape", "filters", "padding"),
    [((2, 3, 224, 224), 16, 1), ((1, 3, 4, 4), 3, 2), ((1, 3, 64, 64), 64, 2)],
)
def test_a_convolution_whose_sum_is_one_block_long(target, shape, filters, padding):
    target.check(extras.conv2d, target.make(*shape), target.make(filters, 3, 3, 3), stride=2, padding=padding)


@on_triton(HALF_DTYPES, interpreted=False)
@pytest.mark.sanitize
@pytest.mark.parametrize(("queries", "keys", "masked"), [(70, 200, False), (1, 1476, True)])
@pytest.mark.parametrize("v_width", [7, 23])
def test_attention_with_unaligned_heads_and_narrow_values(target, queries, keys, masked, v_width):
    q, k, v = target.make(1, 2, queries, 47), target.make(1, 2, keys, 47), target.make(1, 2, keys, v_width)
    target.check(fv.attention, q, k, v, target.make(queries, keys) > -0.5 if masked else None)


@on_triton((torch.bfloat16, torch.float32))
@pytest.mark.parametrize("keys", [1, 1024])
@pytest.mark.parametrize("scale", [None, -0.3])
def test_attention_on_huge_logits(target, keys, scale):
    for value in (1040, 33280, 133120, 2.0**50):
        if value <= torch.finfo(target.dtype).max:
            q, k = target.full((1, 1, 1, 64), value), target.full((1, 1, keys, 64), value)
            for mask in (None, target.full((keys,), 0), target.full((keys,), 1) > 0):
                assert torch.equal(target.run(fv.attention, q, k, k, mask, scale=scale), q)


def assert_bias_survives(target, config=None):
    """Each half of K sums to millions, and the halves cancel."""
    x, weight = target.full((16, 65536), 64), target.full((64, 65536), 1)
    weight[:, 32768:] = -1
    bias, other = target.make(2, 64)
    result = target.run(fv.linear, x, weight, bias, residual=target.full((16, 64), 0), config=config)
    assert torch.equal(result, bias.expand(16, 64))
    return x, weight, bias, other


@on_gemm_targets(HALF_DTYPES, interpreted=False)
def test_large_partial_sums_do_not_round_the_bias_away(target):
    assert_bias_survives(target)


@pytest.mark.gpu
@pytest.mark.parametrize("config", NATIVE)
def test_no_native_config_rounds_a_bias_away(config):
    target = Target("native", GPU, torch.bfloat16)
    is_only_gated = config.startswith("cooperative_256x160")
    x, weight, bias, up_bias = assert_bias_survives(target, None if is_only_gated else config)
    arguments = (x, weight, weight, bias, up_bias)
    if config in target.configs(fv.gated_linear, *arguments):
        result = target.run(fv.gated_linear, *arguments, activation=None, config=config)
        assert torch.equal(result, (bias * up_bias).expand(16, 64))


@on_gemm_targets(HALF_DTYPES, backends=["cublaslt"])
@pytest.mark.parametrize("shape", [(300, 264, 136), (300, 261, 133), (3000, 3072, 64)], ids=str)
@pytest.mark.parametrize("restride", ["stepped", "shifted", "odd_rows", "transposed"])
def test_cublaslt_rounds_once_whatever_the_layout_of_bias_and_out(target, shape, restride):
    m, n, k = shape
    x, weight, bias = target.make(m, k), target.make(n, k, scale=k**-0.5), target.make(n)
    target.check(fv.linear, x, weight, RESTRIDES[restride](bias))
    target.check(fv.linear, x, weight, bias, out=RESTRIDES[restride](target.make(m, n)))
    target.check(
        fv.mlp, x, weight, target.make(k, n, scale=n**-0.5), RESTRIDES[restride](bias), activation=None
    )


@on_triton((torch.float32,), interpreted=False)
@pytest.mark.parametrize("m", [1, 40])
def test_a_long_fp32_sum_is_as_good_as_cublass(target, m):
    x, weight = target.make(m, 20000), target.make(300, 20000, scale=0.01)
    target.check(fv.linear, x, weight)
    target.check(fv.gated_linear, x, weight, weight.flip(0))
    target.check(extras.bmm, x[None], weight.T[None])
    target.check(fv.attention, target.make(8, m, 64), *target.make(2, 8, 20000, 64))


@on_triton(HALF_DTYPES)
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_boolean_mask_hides_a_key_however_large_its_logit(target, backend):
    q, k, v = target.full((2, 2, 64, 64), 200), target.make(2, 2, 256, 64), target.make(2, 2, 256, 64)
    k[:, :, :200] = 200
    only = torch.arange(256, device=target.device) == 230
    assert torch.equal(fv.attention(q, k, v, only, backend=backend), v[:, :, 230:231].expand_as(q))


@on_triton((torch.float16,))
@pytest.mark.parametrize("restride", ["dense", "transposed", "odd_rows"])
def test_batch_statistics_of_values_that_hardly_differ_in_torch(target, restride):
    x = RESTRIDES[restride](target.make(4, 6, 20, 20, scale=0.01) + 8)
    Target("torch", target.device, target.dtype).check(extras.batch_norm, x, None, None, training=True)


@on_triton((torch.float32,), interpreted=False)
def test_a_small_batch_mean_is_as_exact_as_torchs(target):
    target.check(extras.batch_norm, target.make(300000, 64), None, None, training=True)
