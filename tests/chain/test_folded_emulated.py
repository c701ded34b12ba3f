"""The streaming kernels with a folded norm, on the emulator."""

from dataclasses import replace

import pytest
import torch

from fused_vendor.ops.after_norm import after_norm
from fused_vendor.ops.qkv import QKV_LINEAR_INTO_CACHE, Arguments
from tests.chain import layers
from tests.chain.layers import Layer
from tests.emulator import SCHEDULES, emulated, launch_count

pytestmark = pytest.mark.compile
on_every_schedule = pytest.mark.parametrize("schedule", SCHEDULES)
HALF = Layer("plain", dtype=torch.float16, norm_dtype=torch.float32)


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@on_every_schedule
@pytest.mark.parametrize(
    ("layer", "tile", "rows"),
    [
        (Layer("qkv"), "16x128", 19),
        (HALF, "16x64", 3),
        thorough(Layer("plain", "block"), "16x64", 5),
        thorough(Layer("gated", "row"), "16x128", 15),
    ],
    ids=str,
)
def test_it_is_exact_on_integers(layer, tile, rows, schedule):
    with emulated(sm_count=4, schedule=schedule):
        before = launch_count()
        layers.assert_exact(layer, rows, f"streaming_{tile}_k3", offset=1.0)
        layers.assert_exact(layer, 1, f"streaming_{tile}_k2", has_weight=False)
        # The ring of stages goes round.
        layers.assert_exact(replace(layer, k=2256, n=40), rows, f"streaming_{tile}_k1")
        assert launch_count() == before + 3


@on_every_schedule
def test_an_early_start_reads_only_the_weights_before_it_waits(schedule):
    layer = replace(HALF, k=2256, n=40)
    with emulated(sm_count=4, schedule=schedule, is_settled=lambda each: each.shape == (layer.n, layer.k)):
        layers.assert_exact(layer, 3, "streaming_16x64_k2_early")


@pytest.mark.parametrize("layer", [HALF, thorough(Layer("plain", "block"))], ids=str)
def test_odd_values(layer):
    with emulated(sm_count=4):
        layers.assert_takes_any_magnitude(layer, "streaming_16x64_k2")
        layers.assert_keeps_bad_values_to_their_rows(layer, "streaming_16x64_k2")


def test_heads_go_into_the_cache_as_close_as_in_eager():
    layer, op = Layer("qkv"), after_norm(QKV_LINEAR_INTO_CACHE)
    make, caches = layer.random, torch.zeros(2, 4, 1, 9, 128, dtype=layer.dtype)
    given = Arguments(make(4, 2, layer.k) * 40, *[make(n, layer.k) / 16 for n in (256, 128, 128)])
    given = given._replace(q_norm=make(128), k_norm=make(128), cos=make(1, 2, 128), sin=make(1, 2, 128))
    weight = make(layer.k)

    def results(function, dtype):
        k_cache, v_cache = own = caches.to(dtype, copy=True)
        tensors = [each if each is None else each.to(dtype) for each in given]
        tensors = Arguments(*tensors)._replace(k_cache=k_cache, v_cache=v_cache, position=torch.tensor(5))
        product = (*op.product.tensors(tensors), 128, 1e-6, False, None)
        q = function(*op.joined(product, weight.to(dtype), 1e-6, 1.0))
        return torch.cat([q.flatten(), own.flatten()]).double()

    with emulated(sm_count=4):
        found = results(lambda *arguments: op.call(*arguments, backend="native"), layer.dtype)
    exact, eager = results(op.reference, torch.float64), results(op.reference, layer.dtype)
    assert (found - exact).norm() <= layers.ERROR_FACTOR * (eager - exact).norm()
