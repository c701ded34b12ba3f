"""A mixture's norm, router, experts and residual as one operator in vLLM's graph."""

import importlib
from unittest import mock

import pytest
import torch

from tests.vllm.test_models import NORMED, TURNED, compared, in_format, mixture

pytestmark = pytest.mark.vllm

SPARSE = {"num_experts": 16, "num_experts_per_tok": 2}


def runners_of(engine):
    return [layer.mlp.experts for layer in engine.model.model.layers]


def choices_of(engine):
    """Each step's experts in the first layer, as vLLM records them for its caller."""
    seen = []
    runners_of(engine)[0].router.set_capture_fn(lambda ids: seen.append(ids.long().sort().values))
    engine.log_probabilities()
    return seen


def test_tokens_take_the_experts_that_vllm_gives_them_and_padding_takes_none(engines, save, tmp_path):
    save("qwen3-moe", **SPARSE)
    engine = engines.Engine(tmp_path)
    ours, stock = choices_of(engine), choices_of(engines.Engine(tmp_path, flag=False))
    assert engine.calls == mixture(NORMED)
    skips_padding = not importlib.import_module("vllm").__version__.startswith("0.26")
    alike = []
    for (counts, padding), one, other in zip(engines.STEPS, ours, stock, strict=True):
        assert (one[sum(counts) :] == -1).sum() == 2 * padding * skips_padding
        alike.append((one == other)[: sum(counts)].all(-1))
    assert torch.cat(alike).float().mean() > 0.9  # a rounding may tip a near tie
    assert len(torch.cat(ours).unique()) > 12


def test_shares_that_do_not_add_up_to_one_stay_so(engines, save, tmp_path):
    reference = save("qwen3-moe", num_experts_per_tok=3, norm_topk_prob=False)
    assert compared(engines, tmp_path, reference).calls == mixture(NORMED)


def test_a_router_that_is_our_own_product_in_the_graph_joins_too(engines, save, tmp_path, log):
    """The real gpt-oss's is. With four experts it is too narrow, and stays torch's."""
    reference = save("gpt-oss", num_local_experts=16, num_experts_per_tok=16)
    engine = compared(engines, tmp_path, reference, engines.TRACED)  # in eager, its rotary table shrinks
    assert engine.calls == mixture(TURNED, "extended_moe")
    assert "too narrow" not in log()


def test_fp8_experts(engines, save, tmp_path):
    engine = compared(engines, tmp_path, save("qwen3-moe", "row"), moe_backend="triton")
    assert engine.calls == in_format("fp8", mixture(NORMED, "fp8_moe"))


def scales_its_result(runner):
    run = runner._forward_impl
    runner._forward_impl = lambda *args: 1.5 * run(*args)


def scales_its_input(runner):
    run = runner._forward_impl
    runner._forward_impl = lambda x, *args: run(1.5 * x, *args)


def has_a_temperature(runner):
    runner.gate.register_forward_hook(lambda gate, inputs, result: (2 * result[0], None))


def caps_its_logits(runner):
    runner.gate.register_forward_hook(lambda gate, inputs, result: (30 * (result[0] / 30).tanh(), None))


def scales_its_shares(runner):
    route = type(runner.router)._compute_routing

    def scaled(*args, **kwargs):
        shares, ids = route(runner.router, *args, **kwargs)
        return 1.5 * shares, ids

    runner.router._compute_routing = scaled


def has_its_own_router(runner):
    runner.router.__class__ = type("OwnRouter", (type(runner.router),), {})


def wants_float32_logits(runner):
    runner.gate.out_dtype = torch.float32


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (scales_its_result, "it does more than choose the experts"),
        (has_a_temperature, "it does more than choose the experts"),
        (caps_its_logits, "it does more than choose the experts"),
        (scales_its_input, "it does more than choose the experts"),
        (scales_its_shares, "it does more than choose the experts"),
        (has_its_own_router, "OwnRouter chooses the experts in its own way"),
        (wants_float32_logits, "the router's weight or its logits have another dtype"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_layer_with_a_step_that_we_do_not_know_keeps_it(engines, save, tmp_path, log, change, reason):
    save("qwen3-moe")
    stock, ours = engines.Engine(tmp_path, flag=False, compilation=engines.EAGER), engines.Engine(tmp_path)
    for engine in (ours, stock):
        change(runners_of(engine)[0])
    assert (ours.log_probabilities() - stock.log_probabilities()).square().mean().sqrt() < 0.03
    assert (ours.calls["moe"], ours.calls["moe + residual"], ours.calls["rms_router"]) == (1, 1, 1)
    assert f"does not join: mixture (1), because {reason}" in log()


def test_experts_that_are_left_keep_their_router(engines, save, tmp_path, log):
    with mock.patch("fused_vendor.integrations.vllm.experts._METHODS", ()):
        engine = compared(engines, tmp_path, save("qwen3-moe"))
    assert not [name for name in engine.calls if "moe" in name or "router" in name]
    assert "leaves to vLLM: experts (2)" in log() and "mixture" not in log()
