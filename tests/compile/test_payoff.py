"""Which rewrites are made on an H100. The tensors stay on the CPU: only the device's facts change."""

import pytest
import torch
import torch.nn.functional as F

from fused_vendor.compile import payoff
from fused_vendor.core.device import KNOWN_GPUS
from tests.compile.support import only_rewritten, reasons, rewritten
from tests.support import H100

SDPA = F.scaled_dot_product_attention
HEADS, LONG = (1, 2, 256, 16), (1, 2, 256, 512)


def decided(monkeypatch, function, *shapes, dtype=torch.bfloat16, device=H100, grad=False):
    monkeypatch.setattr(payoff, "facts_of", lambda _: device)
    monkeypatch.setattr(payoff, "missing_compiler", lambda: None)
    ours, outcomes = only_rewritten(function, payoff.why_not)
    ours(*[torch.randn(shape, dtype=dtype, requires_grad=grad) for shape in shapes])
    return list(rewritten(outcomes)), reasons(outcomes)


def relu_of_linear(x, w):
    return F.linear(x, w).relu()


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (relu_of_linear, [(300, 32), (32, 32)], "linear + relu"),
        (lambda x, w: F.linear(x, w), [(4, 32), (32, 32)], "linear"),
        (lambda x, w: F.linear(x, w), [(300, 32), (33, 32)], "linear"),
        (lambda x, g: F.rms_norm(x, (32,), g), [(300, 32), (32,)], "rms_norm"),
        (lambda q, mask: SDPA(q, q, q, mask > 0), [HEADS, (256, 256)], "attention"),
        (lambda q, k: SDPA(q, k, k), [(1, 2, 1, 16), HEADS], "attention"),
    ],
)
def test_a_win_is_taken(monkeypatch, function, shapes, expected):
    assert decided(monkeypatch, function, *shapes) == ([expected], "")


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (lambda x, w: F.linear(x, w), [(300, 32), (32, 32)], "cuBLAS is as fast"),
        (relu_of_linear, [(300, 32), (2, 32)], "too narrow"),
        (relu_of_linear, [(300, 33), (32, 33)], "unaligned"),
        (lambda x, g: F.rms_norm(x, (32,), g).sin(), [(300, 32), (32,)], "Inductor fuses"),
        (lambda x, g: F.rms_norm(x, (32,), 1 + g), [(300, 32), (32,)], "weight is computed"),
        (lambda q: SDPA(q, q, q), [HEADS], "SDPA is as fast"),
        (lambda q, mask: SDPA(q, q, q, mask > 0), [LONG, (256, 256)], "wider than"),
        (lambda x, w: F.conv2d(x, w, stride=2), [(1, 8, 4, 4), (32, 8, 2, 2)], "cuDNN"),
    ],
)
def test_the_rest_is_left_with_its_reason(monkeypatch, function, shapes, reason):
    taken, given = decided(monkeypatch, function, *shapes)
    assert not taken and reason in given


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"dtype": torch.float32}, "16 bits"),
        ({"grad": True}, "no_grad"),
        ({"device": KNOWN_GPUS["sm_80"]}, "Hopper"),
    ],
)
def test_nothing_is_rewritten_where_no_win_is_known(monkeypatch, settings, reason):
    taken, given = decided(monkeypatch, relu_of_linear, (300, 32), (32, 32), **settings)
    assert not taken and reason in given
