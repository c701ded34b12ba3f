"""Rewrites count on the native kernels only where those will run. Only the device's facts are an H100's."""

import pytest
import torch
import torch.nn.functional as F

from fused_vendor import build
from fused_vendor.backends.triton.mask_summary import USUAL_FORM
from fused_vendor.patterns import masks
from fused_vendor.policy import rewrites
from tests.compile.support import only_rewritten, rewritten
from tests.support import H100

SDPA = F.scaled_dot_product_attention
NO_NVCC = build.BuildError("nvcc_not_found", "nvcc is not installed")
in_both_modes = pytest.mark.parametrize("policy", [rewrites.why_not, rewrites.why_not_in_eager])


@pytest.fixture(autouse=True)
def on_an_h100(monkeypatch):
    for module in (rewrites, masks):
        monkeypatch.setattr(module, "facts_of", lambda _: H100)
    monkeypatch.setattr(build, "missing_tool", lambda needs=(): None)
    monkeypatch.setattr(build, "has_prebuilt", lambda: False)


def is_rewritten(function, policy, dtype=torch.bfloat16):
    ours, outcomes = only_rewritten(function, policy)
    ours(torch.randn(2, 2, 136, 32, dtype=dtype))
    return "attention" in rewritten(outcomes)


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return SDPA(x[:1].expand_as(x), x, x)  # the cast makes q dense


DECLINED = {
    "expanded heads": lambda x: SDPA(x, *[x[:, :1].expand_as(x)] * 2),
    "expanded batch": lambda x: SDPA(x[:1].expand_as(x), x, x),
    "features outermost": lambda x: SDPA(*[x.view(2, 2, 32, 136).mT] * 3),
    "unaligned rows": lambda x: SDPA(*[F.pad(x, (0, 4))[..., :32]] * 3),
    "unaligned start": lambda x: SDPA(*[x[..., 4:20]] * 3),
    "negative scale": lambda x: SDPA(x, x, x, scale=-0.5),
    "zero scale": lambda x: SDPA(x, x, x, scale=0.0),
}
TAKEN = {
    "plain": lambda x: SDPA(x, x, x, is_causal=True),
    "one key head": lambda x: SDPA(x, x[:, :1], x[:, :1]),
    "aligned start": lambda x: SDPA(*[x[..., 8:24]] * 3),
    "three dimensions": lambda x: SDPA(x[0], x[0], x[1], x[0, 0, :, 0].expand(1, -1) > 0),
}


@in_both_modes
@pytest.mark.parametrize("name", DECLINED)
def test_sdpa_stays_where_the_native_kernels_would_decline(name, policy):
    assert not is_rewritten(DECLINED[name], policy)


@in_both_modes
@pytest.mark.parametrize("name", TAKEN)
def test_what_they_take_is_rewritten(name, policy):
    assert is_rewritten(TAKEN[name], policy)


@in_both_modes
def test_operands_are_judged_as_autocast_leaves_them(policy):
    assert is_rewritten(under_autocast, policy, torch.float32)


def test_a_report_on_a_float32_model_decides_as_in_16_bits():
    assert is_rewritten(TAKEN["plain"], rewrites.why_not_in_eager, torch.float32)


def test_a_trace_of_few_queries_must_suit_many_too():
    ours, outcomes = only_rewritten(DECLINED["expanded heads"], rewrites.why_not_in_eager, dynamic=True)
    ours(torch.randn(3, 2, 5, 32, dtype=torch.bfloat16))
    assert not rewritten(outcomes)


@pytest.mark.parametrize(
    ("missing", "has_wheel", "forms"),
    [(None, False, ["bits_128x128"] * 2), (NO_NVCC, False, [USUAL_FORM.name] * 2), (NO_NVCC, True, [])],
)
def test_a_shared_mask_is_summarised_only_for_a_kernel_that_will_run(monkeypatch, missing, has_wheel, forms):
    monkeypatch.setattr(build, "missing_tool", lambda needs=(): missing)
    monkeypatch.setattr(build, "has_prebuilt", lambda: has_wheel)
    taken = []

    def policy(match):
        if not (reason := rewrites.why_not(match)) and isinstance(match, masks.SharedMaskMatch):
            taken.append(match.form.name)
        return reason

    ours, _ = only_rewritten(lambda x, mask: SDPA(SDPA(x, x, x, mask), x, x, mask), policy)
    ours(torch.randn(2, 2, 136, 64, dtype=torch.bfloat16), torch.rand(2, 1, 136, 136) > 0.5)
    assert taken == forms


@pytest.mark.parametrize("missing", [None, NO_NVCC])
def test_an_adapter_is_joined_only_if_its_kernel_can_be_built(monkeypatch, missing):
    monkeypatch.setattr(build, "missing_tool", lambda needs=(): missing)
    ours, outcomes = only_rewritten(
        lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a), b) * 2, rewrites.why_not
    )
    ours(*[torch.randn(shape, dtype=torch.bfloat16) for shape in ((300, 64), (64, 64), (8, 64), (64, 8))])
    assert any("adapter" in each for each in rewritten(outcomes)) == (missing is None)
