"""Models that torchao has quantised."""

import pytest
import torch

import fused_vendor as fv
from tests.compile.support import compiled, only_rewritten, reasons, reported, rewritten
from tests.fp8.support import REFERENCE, random_fp8, relative_error
from tests.models import checkpoints, zoo
from tests.models.test_fp8 import emulated, torchao_layer
from tests.support import GPU


@pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("granularity", "x_scheme"), [("PerRow", "row"), ("PerTensor", "tensor")])
@torch.no_grad()
def test_its_layers_become_our_fp8_ops(granularity, x_scheme, device):
    (model, exact), inputs = checkpoints.by_torchao(granularity, None, device), zoo.moved(zoo.text(), device)
    with reported() as outcomes:
        result = zoo.run(compiled(model), inputs | {"use_cache": False})
    found = {what: count for what, count in rewritten(outcomes).items() if what.startswith("fp8")}
    assert found == {"fp8_qkv + rotary": 1, "fp8_linear + residual": 2, "fp8_gated_linear + silu": 1}
    expected = zoo.run(exact, inputs).double()
    assert relative_error(result, expected) <= 1.1 * relative_error(
        zoo.run(emulated(exact, x_scheme), inputs), expected
    )


@torch.no_grad()
def test_a_form_that_we_do_not_take_is_left_with_its_reason():
    layer, x = torchao_layer("PerTensor", hp_value_ub=2.0), torch.randn(4, 256, dtype=torch.bfloat16)
    ours, outcomes = only_rewritten(layer)
    assert torch.equal(ours(x), layer(x))
    assert not rewritten(outcomes) and "bounds on x's scale" in reasons(outcomes)


@pytest.mark.parametrize(
    ("scheme", "hidden", "is_returned", "expected"),
    [
        ("block", 256, False, {"rms_norm + quantising", "fp8_gated_linear + quantising"}),
        ("block", 256, True, {"rms_norm + quantising"}),
        ("block", 200, False, {"rms_norm + quantising"}),
        ("row", 256, False, {"rms_norm + quantising"}),
    ],
)
@torch.no_grad()
def test_what_makes_an_x_quantises_it_where_it_can(scheme, hidden, is_returned, expected):
    gate, up, down = [
        random_fp8(REFERENCE, scheme, *shape, size=0.06)
        for shape in ((hidden, 144), (hidden, 144), (144, hidden))
    ]

    def block(x):
        rows = fv.gated_linear(fv.rms_norm(x), gate, up)
        return fv.linear(rows, down, residual=x), rows if is_returned else None

    (ours, outcomes), x = only_rewritten(block), REFERENCE.make(2, 40, 144)
    torch.testing.assert_close(ours(x), block(x), rtol=0, atol=0)
    assert {*rewritten(outcomes)} == expected
