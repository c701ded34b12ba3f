"""The streaming kernels with a folded norm, on a GPU."""

from dataclasses import replace

import pytest
import torch

from fused_vendor.backends.native.after_norm import most_rows, split_ending
from tests.chain import layers
from tests.chain.layers import Layer, problem_of
from tests.support import GPU

pytestmark = pytest.mark.gpu
LAYERS = [
    *[Layer(kind, scheme, device=GPU) for kind in ("plain", "gated", "qkv") for scheme in (None, "row")],
    Layer("gated", "block", device=GPU),
    Layer("plain", None, torch.float16, torch.float32, device=GPU),
    Layer("plain", "row", torch.float16, device=GPU),
]
on_every_layer = pytest.mark.parametrize("layer", LAYERS, ids=str)
on_plain_layers = pytest.mark.parametrize("layer", [each for each in LAYERS if each.kind == "plain"], ids=str)


def random_call(layer, rows):
    x, weight = layer.random(rows, layer.k) * 30, layer.random(layer.k)
    return layer.call(x, lambda *shape: layer.random(*shape) / 32, weight, 1e-6, 1.0)


@pytest.mark.sanitize
@on_every_layer
def test_every_configuration_is_exact_on_integers(layer):
    layer = replace(layer, k=2256)
    for rows in (1, most_rows(layer.dtype, 8 if layer.scheme else 16) - 1):
        op, arguments = random_call(layer, rows)
        for config in op.implementation("native").candidates(problem_of(op, arguments)):
            layers.assert_exact(layer, rows, config, offset=float(rows > 1))


@on_every_layer
def test_a_real_layer_is_as_close_as_eager_however_it_starts(layer):
    layer = replace(layer, k=4096, n=4096)
    for rows in (1, most_rows(layer.dtype, 8 if layer.scheme else 16) // 2):
        op, arguments = random_call(layer, rows)
        layers.assert_as_close_as_eager(op, arguments, None)
        config, _ = split_ending(op.implementation("native").default_config(problem_of(op, arguments)))
        expected = layers.run(op, arguments, config)
        torch.cuda.synchronize()  # an early start must not follow the kernel that writes the weights
        for ending in ("_shallow", "_deep", "_early"):
            assert all(map(torch.equal, layers.run(op, arguments, config + ending), expected))


@on_plain_layers
def test_odd_values(layer):
    for config in ("streaming_16x64_k1", "streaming_16x64_k3"):
        layers.assert_takes_any_magnitude(layer, config)
        layers.assert_keeps_bad_values_to_their_rows(layer, config)


@on_plain_layers
def test_a_chain_of_calls_gives_the_bits_of_a_synchronised_one(layer):
    """Each result is the next call's x, and its first row that call's norm weight."""
    layer = replace(layer, k=1024, n=1024)
    op, arguments = layer.call(layer.random(3, 1024), lambda *shape: layer.random(*shape) / 64, None, 1e-6)
    at = op.tensor_names.index("norm_weight")

    def chain(after_each):
        x = arguments[0]
        for _ in range(200):
            weight = x[0].to(layer.norm_dtype or layer.dtype)
            x = op.call(x, *arguments[1:at], weight, *arguments[at + 1 : -1], 1.0, backend="native")
            after_each()
        return x

    torch.testing.assert_close(chain(lambda: None), chain(torch.cuda.synchronize), rtol=0, atol=0)


@pytest.mark.parametrize("layer", LAYERS[:7], ids=str)
def test_many_rows_take_the_norm_and_the_product(layer):
    op, arguments = random_call(replace(layer, k=1024, n=1024), 300)
    exact = torch.cat(layers.in_float64(op, arguments), -1)
    found = op.call(*arguments)
    found = torch.cat(found, -1) if op.outputs > 1 else found
    # With FP8 weights, so many rows of x are quantised too.
    assert (found - exact).norm() < (0.06 if layer.scheme else 0.01) * exact.norm()
