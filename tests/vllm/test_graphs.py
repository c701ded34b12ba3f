"""Unusual code around a product: it must be joined exactly, or left."""

import pytest
import torch

pytestmark = pytest.mark.vllm

SIZE, TOKENS = 32, 9


def turned(x, cos, sin, interleaved=False):
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    pair = first * cos - second * sin, second * cos + first * sin
    return torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)


def norm(x, weight, eps=1e-6):
    return torch.ops.vllm_ir.rms_norm.default(x, weight, eps, None)


def doubled_in_place(x):
    x.mul_(2)
    return x


# Each gives q and k from their heads, two norms' weights, and the cosines and sines.
JOINED = {
    "halves": lambda q, k, a, b, *t: (turned(q, *t), turned(k, *t)),
    "interleaved": lambda q, k, a, b, *t: (turned(q, *t, True), turned(k, *t, True)),
    "k normed first": lambda q, k, a, b, *t: (turned(norm(k, b), *t), turned(norm(q, a), *t))[::-1],
    "norms alone": lambda q, k, a, b, *t: (norm(q, a), norm(k, b)),
}
LEFT = {
    "norm after turning": lambda q, k, a, b, *t: (norm(turned(q, *t), a), norm(turned(k, *t), b)),
    "two epsilons": lambda q, k, a, b, *t: (norm(q, a), norm(k, b, 2e-6)),
    "q alone": lambda q, k, a, b, *t: (turned(q, *t), k),
    "backwards": lambda q, k, a, b, cos, sin: (turned(q, cos, -sin), turned(k, cos, sin)),
    "scaled a little": lambda q, k, a, b, *t: (turned(q, *t) * 1.00001, turned(k, *t)),
    "clamped far out": lambda q, k, a, b, *t: (turned(q.clamp(-99, 99), *t), turned(k, *t)),
    "changed in place": lambda q, k, a, b, *t: (turned(doubled_in_place(q), *t), turned(k, *t)),
    "rounded": lambda q, k, a, b, *t: (turned(q.half().float(), *t), turned(k, *t)),
    "a weight for each head": lambda q, k, a, b, *t: (norm(q, torch.stack([a, b])), norm(k, b)),
    "one norm for all heads": lambda q, k, a, b, *t: [
        norm(each.flatten(1), torch.cat([a, b])).view(-1, 2, SIZE) for each in (q, k)
    ],
    "weight changed later": lambda q, k, a, b, *t: (norm(q, a), norm(k, doubled_in_place(a))),
}


@pytest.mark.parametrize("name", [*JOINED, *LEFT])
def test_heads_are_joined_only_if_the_op_computes_them(engines, monkeypatch, name):
    from fused_vendor.integrations.vllm import graph

    steps, seen, outcomes = (JOINED | LEFT)[name], [], {}
    monkeypatch.setattr(engines.stand_ins, "SEEN", seen)

    def attend(x, weight, a, b, table, positions):
        packed = torch.ops.fused_vendor.linear(x, weight, None, None, None, None, "auto", None)
        q, k, v = [each.unflatten(-1, (2, SIZE)) for each in packed.chunk(3, -1)]
        q, k = steps(q, k, a, b, *table.index_select(0, positions).unsqueeze(1).chunk(2, -1))
        output = x.new_empty(x.shape[0], 2, SIZE)
        torch.ops.tests.attention(q, k, v, output)
        return output

    def backend(module, inputs):
        outcomes.update(graph.rewrite(module.graph, None))
        module.recompile()
        return module

    monkeypatch.setattr(graph.qkv, "ATTENTION", "tests.attention")
    for op in engines.ir.op.IrOp.registry.values():
        op.set_default(["native"])
    operands = [torch.randn(each) for each in ((TOKENS, 16), (6 * SIZE, 16), SIZE, SIZE, (50, SIZE))]
    operands.append(torch.randint(50, (TOKENS,)))
    torch.compiler.reset()
    with torch.inference_mode():
        for function in (attend, torch.compile(attend, backend=backend, fullgraph=True)):
            function(*[each.clone() for each in operands])
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    assert bool(outcomes.get("")) == (name in JOINED), outcomes
    assert not any("Error" in reason for reason in outcomes), outcomes
