"""The tables that the sort writes, against a stable sort in plain Python."""

import pytest
import torch

from fused_vendor.backends.triton import launch, moe
from fused_vendor.core.device import facts_of
from fused_vendor.core.op import Sample
from fused_vendor.ops.moe import MOE
from fused_vendor.tools.workloads import problem_of
from tests.moe.layers import random_layer
from tests.support import H100, Target, on_triton

TILE_ROWS, BAND = 16, 4


def expected_tables(ids, experts):
    order, tiles = [], []
    for expert in range(experts):
        pairs = (ids.flatten() == expert).nonzero().flatten().tolist()
        for first in range(0, len(pairs), BAND * TILE_ROWS):
            band = pairs[first : first + BAND * TILE_ROWS]
            tiles += [[expert, len(tiles), len(order), len(order) + len(band)]] * -(-len(band) // TILE_ROWS)
            order += band
    return order, tiles


def assert_sorts(target, ids, experts):
    layer = random_layer(target, ids, experts, 1, 1)
    device = facts_of(layer[0].device)
    calls = moe.sorting_calls(problem_of(MOE, Sample("", layer), device), TILE_ROWS)
    *count, sort = [launch.bind(call, device) for call in calls]
    order, tiles = sort(layer[3], count[0](layer[3]) if count else None)
    expected_order, expected_tiles = expected_tables(ids, experts)
    assert order[: len(expected_order)].tolist() == expected_order
    assert tiles[: len(expected_tiles)].tolist() == expected_tiles
    assert (tiles[len(expected_tiles) :, 0] == -1).all()


@pytest.fixture(autouse=True)
def _short_bands(monkeypatch, poisoned):
    monkeypatch.setattr(moe, "BAND_ROWS", BAND * TILE_ROWS)


@pytest.mark.sanitize
@on_triton()
@pytest.mark.parametrize(("tokens", "experts"), [(11, 1), (100, 32), (341, 5), (342, 33), (700, 512)])
def test_the_tables_are_those_of_a_stable_sort(target, tokens, experts, monkeypatch):
    monkeypatch.setattr(moe, "MAX_STRETCHES", 20 if experts == 512 else 3)
    assert_sorts(target, torch.randint(-1, experts + 1, (tokens, 3)), experts)


@on_triton(interpreted=False)
@pytest.mark.parametrize("experts", [8, 128, 257, moe.MAX_EXPERTS])
def test_many_skewed_pairs(target, experts):
    assert_sorts(target, (torch.rand(70001, 8) ** 4 * experts).int(), experts)


@pytest.mark.parametrize(("pairs", "experts"), [(1, 8), (8, 8), (24, 8), (23, 8), (1000, 3), (40, 512)])
def test_the_table_is_exactly_as_long_as_the_worst_routing_needs(pairs, experts):
    ids = torch.arange(pairs).clamp(max=experts - 1).view(-1, 1)
    layer = random_layer(Target("triton", "cpu", torch.float16), ids, experts, 1, 1)
    problem = problem_of(MOE, Sample("", layer), H100)
    assert problem.most_tiles(TILE_ROWS) == len(expected_tables(ids, experts)[1])
