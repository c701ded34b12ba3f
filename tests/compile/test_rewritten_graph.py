"""What a rewrite leaves for those who run its graph as it is, and what it tells them."""

import pytest
import torch
import torch.nn.functional as F

import fused_vendor as fv
from fused_vendor import patterns
from fused_vendor.patterns.spellings import spelling_of
from tests.compile.support import only_rewritten, reasons, rewritten
from tests.compile.test_experts import grouped, operands
from tests.compile.test_patterns import MATCHES, adds_onto_a_copy, arguments_of
from tests.compile.test_qkv import Given, halves


def calls_left(function, *given):
    names = []

    def rewrite(module, _):
        assert any(each.rewritten for each in [*patterns.rewrite(module.graph, lambda match: None)])
        calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
        names.extend(spelling_of(node) or node.target.overloadpacket.__name__ for node in calls)
        module.recompile()
        return module

    torch.compile(function, backend=rewrite, fullgraph=True)(*given)
    return names


def test_a_residual_that_nothing_else_sees_is_not_copied_to():
    assert calls_left(adds_onto_a_copy, *arguments_of(adds_onto_a_copy)) == ["mul", "linear"]


def test_the_routing_tables_go_with_the_experts():
    assert calls_left(grouped, *operands(), None) == ["clamp", "reshape", "moe"]


def test_the_tables_reach_the_op_as_the_model_was_given_them():
    def function(t):
        (q, k, v), cos, sin = t.heads(), t.cos.unsqueeze(1), t.sin.unsqueeze(1)
        return q * cos + halves(q) * sin, k * cos + halves(k) * sin, v

    given = Given()
    given.cos, given.sin = given.cos[None], given.sin[None]
    assert calls_left(function, given) == ["_qkv_linear", *["getitem", "unflatten", "permute"] * 3]


def test_reading_a_dynamic_size_is_no_use_of_a_tensor():
    def function(x, w):
        product = F.linear(x, w)
        batch, length, _ = product.shape
        return product.relu().view(batch * length, -1)

    (ours, outcomes), (x, w) = only_rewritten(function, dynamic=True), arguments_of(function)
    w = torch.nn.Parameter(w, requires_grad=False)
    torch.testing.assert_close(ours(x, w), function(x, w))
    assert rewritten(outcomes) == {"linear + relu": 1}


def test_a_refused_match_falls_back_to_fewer_steps():
    function = MATCHES["every step"][0]
    ours, outcomes = only_rewritten(function, lambda match: "no scales" if "scale" in match.steps else None)
    torch.testing.assert_close(ours(*arguments_of(function)), function(*arguments_of(function)))
    assert rewritten(outcomes) == {"linear + silu": 1} and reasons(outcomes) == "no scales"


def test_a_refused_norm_falls_back_to_fewer_steps():
    function = MATCHES["adaLN"][0]
    ours, outcomes = only_rewritten(function, lambda match: "no steps" if match.steps else None)
    torch.testing.assert_close(ours(*arguments_of(function)), function(*arguments_of(function)))
    assert rewritten(outcomes) == {"layer_norm": 1} and reasons(outcomes) == "no steps"


@pytest.mark.parametrize(("name", "count"), [("gelu", 1), ("gated", 2), ("gated halves", 1), ("patches", 0)])
def test_an_outcome_names_the_products_that_gained_a_step(name, count):
    ours, outcomes = only_rewritten(MATCHES[name][0])
    ours(*arguments_of(MATCHES[name][0]))
    assert [each.target for each in outcomes[-1].fused_products] == [F.linear] * count
    assert outcomes[-1].node.meta["example_value"].dtype == torch.float32


def gated_by(cut):
    def function(x, weight):
        both = fv.linear(x, weight)
        return F.silu(both[..., :cut]) * both[..., cut : 2 * cut]

    return function


def heads_of_ranges(x, weight):
    q, k, v = [each.view(2, 4, -1, 8) for each in fv.linear(x, weight).chunk(3, -1)]
    return F.rms_norm(q, (8,), x[0, 0, :8]), F.rms_norm(k, (8,), x[0, 0, :8]), v * 2


def three_layers(x, weight):
    return [fv.linear(x, weight).view(2, 4, -1, 8) for _ in range(3)]


@pytest.mark.parametrize("scheme", [None, "tensor", "row", "group", "block"])
@pytest.mark.parametrize(
    ("function", "what"),
    [
        (lambda x, weight: F.gelu(fv.linear(x, weight)), "linear + gelu"),
        (lambda x, weight: fv.linear(x, weight), None),
        (gated_by(128), "gated_linear + silu"),
        (gated_by(64), "gated_linear + silu"),
        (heads_of_ranges, "qkv + rms_norm"),
        (three_layers, "qkv"),
    ],
    ids=["epilogue", "bare", "gated", "inside a block", "packed heads", "heads"],
)
def test_steps_join_a_bare_call_of_our_own_linear(function, what, scheme, request):
    x, weight = torch.randn(2, 4, 256), torch.randn(384, 256) * torch.rand(384, 1) / 8
    weight = fv.quantize(weight, scheme) if scheme else weight
    ours, outcomes = only_rewritten(function)
    torch.testing.assert_close(ours(x, weight), function(x, weight), rtol=1e-4, atol=1e-4)
    is_left = what is None or (scheme == "block" and "inside a block" in request.node.name)
    if scheme in ("block", "group") and "qkv" in str(what):  # no kernel takes those scales
        assert not any("qkv" in each for each in rewritten(outcomes))
    else:
        assert rewritten(outcomes) == ({} if is_left else {"fp8_" * bool(scheme) + what: 1})
