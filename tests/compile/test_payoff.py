"""Which rewrites are made on an H100. The tensors stay on the CPU: only the device's facts change."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fused_vendor as fv
from fused_vendor.backends.native import Native
from fused_vendor.policy import rewrites
from tests.compile.support import only_rewritten, reasons, rewritten
from tests.support import H100

SDPA = F.scaled_dot_product_attention
HEADS, LONG = (1, 2, 256, 16), (1, 2, 256, 512)


def decided(monkeypatch, function, *shapes, dtype=torch.bfloat16, device=H100, grad=False, missing=None):
    monkeypatch.setattr(rewrites, "facts_of", lambda _: device)
    monkeypatch.setattr(Native, "missing_tool", lambda _: None)
    monkeypatch.setattr(rewrites.build, "missing_tool", lambda: missing)
    ours, outcomes = only_rewritten(function, rewrites.why_not)
    ours(*[torch.randn(shape, dtype=dtype, requires_grad=grad) for shape in shapes])
    return list(rewritten(outcomes)), reasons(outcomes)


def relu_of_linear(x, w):
    return F.linear(x, w).relu()


def normed_heads(x, gain, *weights):
    q, k, v = [F.linear(x, each).view(1, 4, 2, -1).transpose(1, 2) for each in weights]
    return F.rms_norm(q, gain.shape, gain, 1e-6), F.rms_norm(k, gain.shape, gain, 1e-6), v


def of_two_parts(a, b, w, residual):
    return residual + F.linear(torch.cat([a, b], -1), w)


def normed_sum(x, w, residual):
    return F.layer_norm(residual + F.linear(x, w), residual.shape[-1:])


def turned(x, angles, table=torch.cos):
    return x * table(angles) + torch.cat((-x[..., 32:], x[..., :32]), -1) * angles.sin()


def norm_before_fp8(x, w):
    return fv.linear(fv.rms_norm(x), fv.quantize(w, "row"))


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (relu_of_linear, [(300, 32), (32, 32)], "linear + relu"),
        (lambda x, w: F.linear(x, w), [(4, 32), (32, 32)], "linear"),
        (lambda x, w: F.linear(x, w), [(300, 32), (33, 32)], "linear"),
        (lambda x, g: F.rms_norm(x, (32,), g), [(300, 32), (32,)], "rms_norm"),
        (lambda x, w: F.linear(x, w), [(2048, 32), (32, 32)], "linear"),
        (lambda x, g: F.rms_norm(x, (1024,), 1 + g), [(4096, 1024), (1024,)], "rms_norm"),
        (lambda q, mask: SDPA(q, q, q, mask > 0), [HEADS, (256, 256)], "attention"),
        (lambda q, k: SDPA(q, k, k), [(1, 2, 1, 16), HEADS], "attention"),
        (normed_heads, [(1, 4, 32), (64,), *[(128, 32)] * 3], "qkv + rms_norm"),
        (
            of_two_parts,
            [(300, 768), (300, 768), (32, 1536), (300, 32)],
            "linear of a concatenation + residual",
        ),
        (norm_before_fp8, [(300, 32), (32, 32)], "rms_norm + quantising"),
        (norm_before_fp8, [(4, 32), (32, 32)], "rms_norm + fp8_linear"),
        (lambda q: SDPA(q, q, q), [HEADS], "attention"),
        (turned, [(1, 8, 4096, 64), (4096, 64)], "rotary"),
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
        (lambda q: SDPA(q, q, q), [(1, 2, 300, 20)], "SDPA is as fast"),
        (lambda q, mask: SDPA(q, q, q, mask > 0), [LONG, (256, 256)], "wider than"),
        (lambda x, w: F.conv2d(x, w, stride=2), [(1, 8, 4, 4), (32, 8, 2, 2)], "cuDNN"),
    ],
)
def test_the_rest_is_left_with_its_reason(monkeypatch, function, shapes, reason):
    taken, given = decided(monkeypatch, function, *shapes)
    assert not taken and reason in given


@pytest.mark.parametrize(
    ("function", "shapes", "left", "reason"),
    [
        (normed_heads, [(1, 4, 32), (48,), *[(96, 32)] * 3], "+ rms_norm", "heads of"),
        (of_two_parts, [(4, 768), (4, 768), (32, 1536), (4, 32)], "concatenation", "more than the copy"),
        (of_two_parts, [(300, 64), (300, 768), (32, 832), (300, 32)], "concatenation", "more than the copy"),
        (normed_sum, [(300, 16), (768, 16), (300, 768)], "+ layer_norm", "too small"),
        (normed_sum, [(4096, 16), (4096, 16), (4096, 4096)], "+ layer_norm", "so wide"),
        (normed_sum, [(8192, 16), (640, 16), (8192, 640)], "+ layer_norm", "a few whole tiles"),
        (normed_sum, [(13000, 16), (768, 16), (13000, 768)], "+ layer_norm", "idle"),
        (normed_sum, [(16384, 16), (768, 16), (1, 768)], "+ layer_norm", "not laid out"),
        (turned, [(1, 8, 4, 64), (4, 64)], "rotary", "Inductor fuses"),
        (
            lambda *given: turned(*given, lambda table: table),
            [(1, 8, 4096, 64), (4096, 64)],
            "rotary",
            "Inductor fuses",
        ),
    ],
)
def test_a_wider_fusion_is_left_with_its_reason(monkeypatch, function, shapes, left, reason):
    taken, given = decided(monkeypatch, function, *shapes)
    assert left not in str(taken) and reason in given


@pytest.mark.parametrize(("queries", "expected"), [(1024, ["attention"]), (2048, [])])
def test_with_only_triton_a_mask_that_pads_is_left_to_sdpa_on_many_queries(monkeypatch, queries, expected):
    shapes = (1, 1, queries, 20), (1, 1, 1, queries)
    assert decided(monkeypatch, lambda q, mask: SDPA(q, q, q, mask > 0), *shapes)[0] == expected


def test_a_large_norm_is_folded(monkeypatch):
    assert "linear + layer_norm" in decided(monkeypatch, normed_sum, (16384, 16), (768, 16), (16384, 768))[0]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"dtype": torch.float32}, "16 bits"),
        ({"grad": True}, "no_grad"),
        ({"device": replace(H100, capability=(7, 5))}, "from Ampere on"),
    ],
)
def test_nothing_is_rewritten_where_no_win_is_known(monkeypatch, settings, reason):
    taken, given = decided(monkeypatch, relu_of_linear, (300, 32), (32, 32), **settings)
    assert not taken and reason in given


@pytest.mark.parametrize(
    ("function", "shapes", "left"),
    [
        (normed_heads, [(1, 4, 32), (64,), *[(128, 32)] * 3], "qkv"),
        (norm_before_fp8, [(300, 32), (32, 32)], "quantising"),
        (normed_sum, [(16384, 16), (768, 16), (16384, 768)], "+ layer_norm"),
    ],
)
def test_a_wheel_without_nvcc_gets_no_kernel_that_it_lacks(monkeypatch, function, shapes, left):
    missing = rewrites.build.BuildError("nvcc_not_found", "Get nvcc.")
    taken, given = decided(monkeypatch, function, *shapes, missing=missing)
    assert not any(left in each for each in taken) and "Get nvcc." in given
