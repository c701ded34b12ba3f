"""The checks of the router that the emulator and a GPU share."""

import torch

from fused_vendor.ops.router import ROUTER, TOP_EXPERTS
from tests.chain.layers import Layer

# Experts, choices, scoring, whether it renormalises, and whether it has a bias.
QWEN3, MIXTRAL, GPT_OSS = (
    (128, 8, "softmax", True, False),
    (8, 2, "softmax", True, False),
    (32, 4, "softmax", True, True),
)
ODD = [(100, 32, "softmax", False, True), (97, 1, "sigmoid", False, False), (128, 6, "sigmoid", True, True)]


def assert_chosen_from(logits, weights, ids, scoring, renormalizes):
    """Of equal logits, the kernels take the lower id."""
    assert torch.equal(
        ids, logits.float().add(0.0).sort(descending=True, stable=True).indices[..., : ids.shape[-1]]
    )
    scores = logits.double().softmax(-1) if scoring == "softmax" else logits.double().sigmoid()
    exact = scores.gather(-1, ids)
    exact = exact / exact.sum(-1, keepdim=True) if renormalizes else exact
    rtol = max(2e-5, torch.finfo(weights.dtype).eps)
    atol = torch.finfo(weights.dtype).smallest_normal
    torch.testing.assert_close(weights.double(), exact, rtol=rtol, atol=atol, equal_nan=True)


def assert_exact(layer: Layer, tokens, router, config=None, dtype=torch.float32, offset=0.0):
    """The logits are multiples of a quarter, so there are many ties."""
    experts, top_k, scoring, renormalizes, has_bias = router
    x = torch.zeros(tokens, layer.k + 8, dtype=layer.dtype, device=layer.device)[:, :-8]
    x.copy_(layer.rows_of_known_rms(tokens))
    norm_weight = layer.integers(layer.k).to(layer.norm_dtype or layer.dtype)
    weight, bias = layer.integers(experts, layer.k) / 4, layer.integers(experts) if has_bias else None
    options = 0.0, offset, top_k, scoring, renormalizes, dtype
    normed, weights, ids = ROUTER.call(
        x, norm_weight, weight, bias, *options, backend="native", config=config
    )
    exact = torch.rms_norm(x.double(), [layer.k], norm_weight.double() + offset, 0.0)
    assert torch.equal(normed, exact.to(layer.dtype)) and weights.dtype == dtype
    logits = exact @ weight.double().T + (bias.double() if has_bias else 0)
    assert_chosen_from(logits.to(layer.dtype), weights, ids, scoring, renormalizes)


def assert_keeps_bad_values_to_their_tokens(layer: Layer):
    x, weight = layer.random(2, 2, layer.k), layer.random(128, layer.k) / 16
    x[1, 1] = 300

    def route():
        return ROUTER.call(
            x, None, weight, None, 1e-6, 0.0, 8, "softmax", True, layer.dtype, backend="native"
        )

    clean = route()
    x[0, 0, 3], x[0, 1, -1] = torch.nan, -torch.inf
    _, weights, ids = results = route()
    assert all(torch.equal(each[1], other[1]) for each, other in zip(results, clean, strict=True))
    assert (clean[0][1, 1] == 1).all() and clean[1].isfinite().all() and weights[0].isnan().all()
    assert (ids.sort().values.diff() > 0).all() and ids.min() >= 0 and ids.max() < 128


def assert_takes_any_logits(layer: Layer, tokens=9):
    logits = (layer.random(tokens, 256) * 4)[:, ::2]
    logits[0], logits[1, 5:], logits[2, 7] = -torch.inf, -torch.inf, torch.inf
    logits[3, 100], logits[4], logits[5] = torch.nan, 3, logits[5] * 1000
    for scoring, renormalizes in (("softmax", False), ("softmax", True), ("sigmoid", False)):
        chosen = TOP_EXPERTS.call(logits, 8, scoring, renormalizes, torch.float32, backend="native")
        assert_chosen_from(logits, *chosen, scoring, renormalizes)
