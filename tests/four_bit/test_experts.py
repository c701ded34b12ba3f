"""`moe` on 4-bit weights, and with the biases and gates of gpt-oss and Llama 4 in every format."""

import re

import pytest
import torch

import fused_vendor as fv
from tests.four_bit.support import (
    ACT_ORDER,
    INT4,
    MXFP4,
    REFERENCE,
    assert_as_accurate,
    configs,
    of_kinds,
    on_both_back_ends,
    on_triton,
)
from tests.support import GPU

GPT_OSS = {"activation": "quick_gelu", "interleaved": True, "limit": 1.25, "up_offset": 1.0}
LLAMA_4 = {"weights_on_input": True}


def by_hand(x, gate_up, down, ids, weights, gate_up_bias=None, down_bias=None, **options):
    """One pair at a time."""
    total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for token, choice in ((ids >= 0) & (ids < len(down))).nonzero().tolist():
        expert, share = ids[token, choice], weights[token, choice]
        before, after = (share, 1) if options.get("weights_on_input") else (1, share)
        both = gate_up[expert] @ (x[token] * before) + (0 if gate_up_bias is None else gate_up_bias[expert])
        if options.get("interleaved"):
            gate, up = (
                both[::2].clamp(max=options["limit"]),
                both[1::2].clamp(-options["limit"], options["limit"]),
            )
            hidden = gate * (1.702 * gate).sigmoid() * (up + 1)
        else:
            gate, up = both.chunk(2)
            hidden = torch.nn.functional.silu(gate) * up
        total[token] += after * (down[expert] @ hidden + (0 if down_bias is None else down_bias[expert]))
    return total.to(x.dtype)


def routing(target, tokens, experts, top_k=2):
    """Some ids name no expert, and a token may choose one twice."""
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device=target.device)
    ids[0] = 1
    return ids, target.make(tokens, top_k)


@pytest.mark.sanitize
@on_triton
@of_kinds(ACT_ORDER, MXFP4)
def test_every_code_is_exact_in_every_configuration(target, kind):
    """A row of x picks a column, and the hidden rows are whole numbers of quarters."""
    (gate_up, first), (down, second) = (
        kind.random(target, 2, 64, 64, exact=True),
        kind.random(target, 2, 64, 32, exact=True),
    )
    x = torch.eye(64, dtype=target.dtype, device=target.device)[::4]
    ids, weights = torch.ones(16, 1, dtype=torch.int64, device=x.device), target.full((16, 1), 1)
    gate, up = (x.double() @ first[1].T).chunk(2, -1)
    expected = ((gate * up).to(target.dtype).double() @ second[1].T).to(target.dtype)
    for config in configs(target, f"{kind.format}_moe", x, gate_up, down, ids, weights):
        result = target.run(fv.moe, x, gate_up, down, ids, weights, activation=None, config=config)
        assert torch.equal(result, expected), config


@on_both_back_ends
@pytest.mark.parametrize(
    ("kind", "options"),
    [(INT4, {}), (MXFP4, GPT_OSS), (ACT_ORDER, LLAMA_4)],
    ids=["int4", "gpt_oss", "llama_4"],
)
def test_the_error_is_at_most_that_of_the_dequantised_weights(target, kind, options):
    on_gpu = [(1, 8, 2880, 2880), (40, 8, 2880, 576), (700, 4, 576, 192)]
    for tokens, experts, width, inner in on_gpu if target.device == GPU else [(17, 2, 64, 32)]:
        gate_up, first = kind.random(target, experts, 2 * inner, width)
        down, second = kind.random(target, experts, width, inner)
        x, route = target.make(tokens, width), routing(target, tokens, experts)
        biases = (
            {"gate_up_bias": target.make(experts, 2 * inner), "down_bias": target.make(experts, width)}
            if options
            else {}
        )
        result = target.run(fv.moe, x, gate_up, down, *route, **biases, **options)
        assert_as_accurate(
            result, lambda *given: by_hand(*given, **options), x, first, second, *route, *biases.values()
        )


def layer(target, tokens, experts=2, width=40, inner=24):
    weights = target.make(experts, 2 * inner, width, scale=0.2), target.make(experts, width, inner, scale=0.2)
    biases = {"gate_up_bias": target.make(experts, 2 * inner), "down_bias": target.make(experts, width)}
    return (target.make(tokens, width), *weights, *routing(target, tokens, experts)), biases


@pytest.mark.sanitize
@on_both_back_ends
@pytest.mark.parametrize("options", [GPT_OSS, LLAMA_4], ids=["gpt_oss", "llama_4"])
def test_16_bit_weights_in_each_configuration(target, options):
    """The interpreter takes the one for a single token, and the last."""
    arguments, biases = layer(target, 300 if target.device == GPU else 3)
    names = configs(target, "extended_moe", *arguments, **biases, **options)
    for config in names if target.device == GPU else names[-2:]:
        result = target.run(fv.moe, *arguments, **biases, **options, config=config)
        assert_as_accurate(result, lambda *given: by_hand(*given, **options), *arguments, *biases.values())


@on_both_back_ends
def test_fp8_weights_and_nan_through_the_clamp(target):
    (x, *weights, ids, shares), biases = layer(target, 3)
    gate_up, down = [fv.quantize(each, "block") for each in weights]
    x[0, 5] = torch.nan
    result = target.run(fv.moe, x, gate_up, down, ids, shares, **biases, **GPT_OSS)
    expected = by_hand(x, gate_up.dequantize(), down.dequantize(), ids, shares, **biases, **GPT_OSS)
    assert result[0].isnan().all()
    torch.testing.assert_close(result, expected, rtol=0.1, atol=0.15, equal_nan=True)


@pytest.mark.parametrize("options", [GPT_OSS, LLAMA_4], ids=["gpt_oss", "llama_4"])
def test_gradients_and_the_form_that_tracers_get(options):
    (x, gate_up, down, ids, weights), biases = layer(REFERENCE.with_dtype(torch.float32), 5)
    inputs = [each.requires_grad_() for each in (x, gate_up, down, weights, *biases.values())]
    arguments = x, gate_up, down, ids, weights
    expected = by_hand(*arguments, **biases, **options)
    wanted = torch.autograd.grad(expected.square().sum(), inputs)
    result = fv.moe(*arguments, **biases, **options)
    torch.testing.assert_close(
        torch.autograd.grad(result.square().sum(), inputs), wanted, rtol=1e-4, atol=1e-4
    )
    with torch.no_grad():  # a transform cannot read the ids
        batched = torch.vmap(lambda x: fv.moe(x, *arguments[1:], **biases, **options))(x[None])
    torch.testing.assert_close(batched[0], expected)


def test_only_a_call_that_needs_it_takes_the_extended_operator():
    arguments, biases = layer(REFERENCE, 3)
    graph = torch.fx.experimental.proxy_tensor.make_fx(
        lambda *given: fv.moe(*given[:5], limit=None, up_offset=0) + fv.moe(*given[:5], down_bias=given[5])
    )(*arguments, biases["down_bias"]).graph
    assert re.findall(r"fused_vendor\.(\w+)", str(graph)) == ["moe", "extended_moe"]


def test_mistakes_are_named():
    arguments, biases = layer(REFERENCE, 3)
    for options, error, message in [
        ({"gate_up_bias": biases["down_bias"]}, ValueError, "gate_up_bias must have shape [2, 48]"),
        ({"down_bias": biases["down_bias"].float()}, TypeError, "down_bias must have dtype float16"),
        ({"down_bias": 1.0}, TypeError, "down_bias must be a tensor"),
        ({"limit": -1}, ValueError, "limit must be at least 0"),
        ({"limit": "7"}, TypeError, "limit must be a number"),
        ({"up_offset": torch.nan}, ValueError, "up_offset must be finite"),
        ({"interleaved": 1}, TypeError, "interleaved must be True or False"),
        ({"weights_on_input": None}, TypeError, "weights_on_input must be True or False"),
    ]:
        with pytest.raises(error, match=f"^{re.escape(message)}"):
            fv.moe(*arguments, **options)
