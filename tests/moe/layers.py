"""Expert layers for the tests, and a check of their results that shares no code with the op."""

import torch

import fused_vendor as fv


def random_layer(target, ids, experts, width=40, inner=24):
    ids = torch.as_tensor(ids).to(target.device)
    gate_up = target.make(experts, 2 * inner, width, scale=max(1, width) ** -0.5)
    down = target.make(experts, width, inner, scale=max(1, inner) ** -0.5)
    return target.make(*ids.shape[:-1], width), gate_up, down, ids, target.make(*ids.shape)


def integer_layer(target, ids, experts, width=40, inner=24):
    """Mostly zeros, so that every sum under relu is an integer that bfloat16 holds."""

    def trits(*shape, density=1.0):
        values = torch.randint(-1, 2, shape) * (torch.rand(shape) < density)
        return values.to(target.device, target.dtype)

    ids = torch.as_tensor(ids).to(target.device)
    gate_up = trits(experts, 2 * inner, width, density=4 / width)
    down = trits(experts, width, inner, density=8 / inner)
    return trits(len(ids), width), gate_up, down, ids, trits(*ids.shape)


def with_exact_scales(x, gate_up, down):
    """Changes an integer layer so that quantising x and the hidden rows rounds nothing.

    Each group of 128 gets a largest value of 7 times a power of two, so that its scale is a power of two.
    Each other hidden value is a small integer times a power of two.
    """
    gate, up = gate_up.chunk(2, 1)
    x[:, ::128], x[:, 1], gate[..., ::128], gate[:, ::128], down[..., ::128] = 7, 1, 0, 0, 0
    up.zero_()
    gate[:, ::128, 0], up[..., 1] = 8, torch.randint_like(up[..., 1], 2) * 2 - 1
    up[:, ::128, 1] = 8


def exact_with_relu(x, gate_up, down, ids, weights):
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in set(ids.unique().tolist()) & set(range(len(down))):
        tokens, choices = (ids == expert).nonzero().unbind(1)
        gate, up = (x[tokens].double() @ gate_up[expert].double().T).chunk(2, -1)
        rows = (gate.relu() * up) @ down[expert].double().T
        total.index_add_(0, tokens, rows * weights[tokens, choices, None])
    return total


def assert_exact(target, layer, **options):
    expected = exact_with_relu(*layer)
    assert expected.any() and expected.abs().max() <= 256
    assert torch.equal(target.run(fv.moe, *layer, activation="relu", **options).double(), expected)
