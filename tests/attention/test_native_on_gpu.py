"""The native attention kernels on a GPU. test_native_emulated.py runs smaller batches without one."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import fused_vendor as fv
from fused_vendor.backends.native.attention import Config
from fused_vendor.backends.native.attention_decode import LISTED, SHORT, WIDTHS
from fused_vendor.backends.native.attention_prefill import tiles_for
from tests import support
from tests.attention import native_cases as cases
from tests.attention.native_cases import Batch

pytestmark = pytest.mark.gpu
RAGGED = [(1, 3000), (0, 50), (4, 0), (1, 1), (1, 16), (300, 777), (3, 20000), (1, 129)]
LAYOUTS = {"dense": [(5, 5000)] * 3, "packed": RAGGED, "paged": RAGGED}


def every_config():
    for layout, width in itertools.product(LAYOUTS, (64, 80, 96, 128, 192, 256)):
        configs = [Config(None, each) for each in tiles_for(width)]
        if width in WIDTHS:
            configs += [Config(each, None) for each in LISTED if each.suits(width, False)]
        if layout != "dense":
            configs.append(Config(SHORT, tiles_for(width)[0]))
        yield from [(layout, width, each.name) for each in configs]


@pytest.mark.parametrize(("layout", "width", "config"), [*every_config()])
def test_every_configuration_is_exact(layout, width, config):
    batch = Batch(layout, LAYOUTS[layout], 8, 2, width, padding=2)
    for _ in range(3):
        cases.check_lookups(batch, support.GPU, config)
    cases.check_census(replace(batch, options={"causal": True, "window": (1500, None)}), support.GPU, config)


@pytest.mark.parametrize("seed", range(200))
def test_random_batches(seed):
    batch = cases.random_batch(random.Random(seed), 300, 6000, widths=(8, 64, 72, 128, 256))
    cases.check_normal(batch, support.GPU)


@pytest.mark.sanitize
@pytest.mark.parametrize("seed", range(20))
def test_small_random_batches(seed):
    batch = cases.random_batch(random.Random(seed), 80, 900, (72,), [torch.bfloat16])
    cases.check_normal(batch, support.GPU)


@support.on_gemm_targets(support.HALF_DTYPES, ["native"])
@pytest.mark.parametrize("queries", [1, 4, 700])
def test_the_accuracy_contract(target, queries):
    q, k, v = target.make(2, queries, 32, 128).transpose(1, 2), *target.make(2, 2, 8, 4500, 128)
    target.check(fv.attention, q, k, v)
    target.check(
        fv.attention, q, k, v, target.make(2, 1, queries, 4500) > 0, softcap=30.0, sinks=target.make(32)
    )


@pytest.mark.parametrize("factor", [1e-10, 30, 1e15])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_of_any_size(layout, factor):
    cases.check_normal(Batch(layout, LAYOUTS[layout], 8, 2, 128), support.GPU, factor=factor)


@pytest.mark.parametrize("key_heads", [1, 8])
def test_one_very_long_sequence_among_short_ones(key_heads):
    batch = Batch("paged", [(1, 30)] * 20 + [(1, 100_000)] + [(1, 7)] * 200, 4 * key_heads, key_heads, 128)
    cases.check_lookups(batch, support.GPU)
    cases.check_normal(batch, support.GPU)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(("batch", "heads"), [(70_000, 1), (1, 70_000)])
def test_more_sequences_or_heads_than_a_grid_dimension_holds(batch, heads, queries):
    q, k, v = (torch.randn(batch, heads, n, 8, device=support.GPU).bfloat16() for n in (queries, 1, 1))
    assert torch.equal(cases.native(fv.attention, (q, k, v), {}, None), v.expand(q.shape))


@pytest.mark.large
@pytest.mark.parametrize("queries", [1, 100])
def test_shared_pages_at_the_end_of_a_cache_of_over_4_gib(queries):
    batch = Batch("paged", [(queries, 300)] * 2, 32, 8, 128)
    function, (q, k, v, table, *rest), _ = batch.call(batch.normal(), support.GPU)
    table[1, :9] = table[0, :9]
    expected, skipped = cases.native(function, (q, k, v, table, *rest), {}, None), 2**18
    far = [each.new_empty(skipped + len(each), *each.shape[1:]) for each in (k, v)]
    far[0][skipped:], far[1][skipped:] = k, v
    assert torch.equal(cases.native(function, (q, *far, table + skipped, *rest), {}, None), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("hint", [1, 500])
@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_lengths_and_pages_that_are_out_of_range_are_clamped(layout, hint):
    cases.check_wild_indices(layout, support.GPU, hint)


@pytest.mark.parametrize("hint", [1, 64])
def test_a_replayed_graph_follows_new_lengths_and_tables(hint):
    batch = Batch("paged", [(8, 8000)] * 8, 32, 8, 128, hint=hint)
    function, (q, k, v, table, offsets, lengths, _), _ = batch.call(batch.normal(), support.GPU)
    args = q, k.nan_to_num(), v.nan_to_num(), table, offsets, lengths, hint
    cases.native(function, args, {}, None)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = cases.native(function, args, {}, None)
    for most in (8000, 20, 8000, 3000):
        table.random_(len(k))
        lengths.random_(most)
        offsets.copy_(torch.randint(65, (9,)).sort().values)
        graph.replay()
        cases.assert_close(result, function, args, {})
        assert torch.equal(result, cases.native(function, args, {}, None))


def test_streams_and_threads_give_the_same_bits():
    batch = Batch("paged", RAGGED, 32, 8, 128)
    function, args, _ = batch.call(batch.normal(), support.GPU)
    expected = cases.native(function, args, {}, None)
    torch.cuda.synchronize()

    def repeat(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [function(*args, backend="native") for _ in range(100)]
            return all(torch.equal(each, expected) for each in results)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(repeat, range(8)))


@pytest.mark.parametrize("keys", [300, 9000])
def test_chained_calls_wait_for_each_other(keys):
    batch = Batch("paged", [(1, keys)], 32, 8, 128)
    function, (first, *rest), _ = batch.call(batch.normal(), support.GPU)

    def chain(between):
        results = [first]
        for _ in range(1000):
            results.append(function(results[-1], *rest, scale=30.0, backend="native"))
            between()
        return torch.stack(results)

    assert torch.equal(chain(lambda: None), chain(torch.cuda.synchronize))
