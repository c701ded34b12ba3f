"""`moe` on FP8 experts."""

import pytest
import torch

import fused_vendor as fv
from fused_vendor.backends.native.moe_configs import FEW_ROWS, MANY_QUANTIZED_ROWS
from fused_vendor.backends.triton.moe_configs import CONFIGS
from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.core.schemes import scale_shape
from fused_vendor.ops.moe import MOE
from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools import accuracy
from tests.fp8.support import check, configs_for, every_scheme, on_both_back_ends, random_fp8
from tests.moe.layers import exact_with_relu, integer_layer, with_exact_scales
from tests.support import HALF_DTYPES, on_our_kernels, on_triton, targets

pytestmark = pytest.mark.usefixtures("poisoned")


def assert_exact(target, scheme, ids, width, inner, **options):
    """Under scales of 1 or 2, which differ from one block to the next."""
    x, *weights, ids, shares = integer_layer(target, ids, 3, width, inner)
    if target.backend == "native":
        with_exact_scales(x, *weights)
    scales = [
        torch.randint(1, 3, scale_shape(each.shape, scheme), device=x.device).float() for each in weights
    ]
    weights = [fv.Quantized(each.float().to(FP8), scale) for each, scale in zip(weights, scales, strict=True)]
    expected = exact_with_relu(x, *[each.dequantize() for each in weights], ids, shares)
    assert expected.any() and expected.abs().max() <= 2048
    assert torch.equal(
        target.run(fv.moe, x, *weights, ids, shares, activation="relu", **options).double(), expected
    )


@pytest.mark.sanitize
@on_triton([torch.float16])
@every_scheme
@pytest.mark.parametrize("tokens", [1, 20])
def test_exact_integers_in_each_scheme(target, scheme, tokens):
    assert_exact(target, scheme, (torch.arange(2 * tokens) % 4).view(-1, 2), 144, 144)


@pytest.mark.sanitize
@on_triton([torch.float16])
@pytest.mark.parametrize("config", [name for name, each in CONFIGS.items() if each.loads == "pointer"])
def test_exact_integers_in_every_configuration(target, config):
    assert_exact(target, "block", [[0, 2], [2, -1]], 136, 130, config=config)


@pytest.mark.sanitize
@pytest.mark.parametrize("target", targets(["native"], [torch.float16]))
@every_scheme
@pytest.mark.parametrize("config", [each.name for each in (FEW_ROWS, MANY_QUANTIZED_ROWS)])
@pytest.mark.parametrize("tokens", [1, 20, 330])
def test_exact_integers_on_the_native_kernels(target, scheme, config, tokens, record_property):
    record_property("runs", ("fp8_moe", "native"))
    assert_exact(target, scheme, (torch.arange(2 * tokens) % 4).view(-1, 2), 272, 400, config=config)


@on_our_kernels(HALF_DTYPES, interpreted=False)
@pytest.mark.parametrize("tokens", [1, 48, 1500])
def test_a_real_layers_sizes_in_every_configuration(target, tokens):
    weights = (
        random_fp8(target, "block", 8, 1536, 2048, size=0.02),
        random_fp8(target, "block", 8, 2048, 768, size=0.03),
    )
    layer = (
        target.make(tokens, 2048),
        *weights,
        torch.randint(9, (tokens, 4), device=target.device),
        target.make(tokens, 4),
    )
    # The hidden rows are quantised too, so the worst element is a matter of which way a few of them round.
    op = MOE.in_format["fp8"]
    (yardstick,) = accuracy.yardsticks(op.reference, sum(bind(op, *layer), ()))
    for config in configs_for(target, fv.moe, *layer):
        assert yardstick.errors(target.run(fv.moe, *layer, config=config)).norm <= 1.05 * yardstick.eager.norm


@on_both_back_ends
def test_x_may_be_quantised_and_one_scale_may_serve_every_expert(target):
    gate_up, down = (random_fp8(target, "tensor", 2, *shape, size=0.2) for shape in ((32, 24), (24, 16)))
    routing = torch.randint(2, (12, 2), device=target.device), target.make(12, 2)
    check(
        target,
        fv.moe,
        random_fp8(target, "row", 12, 24),
        fv.Quantized(gate_up.data, gate_up.scale[0]),
        down,
        *routing,
    )


def test_weights_of_two_kinds_are_refused():
    gate_up, down, routing = (
        torch.randn(2, 8, 4),
        torch.randn(2, 4, 4),
        (torch.zeros(1, 1).long(), torch.ones(1, 1)),
    )
    with pytest.raises(TypeError, match="down must be a Quantized"):
        fv.moe(torch.randn(1, 4), fv.quantize(gate_up, "row"), down, *routing)
    with pytest.raises(TypeError, match="down must be a"):
        fv.moe(torch.randn(1, 4), gate_up, fv.quantize(down, "row"), *routing)
