"""The native attention kernels' real PTX, on the CPU. Few variants are used, since each must be compiled."""

import functools
import random
from dataclasses import replace

import pytest
import torch

from tests.attention import native_cases as cases
from tests.attention.native_cases import Batch
from tests.emulator import SCHEDULES, emulated, library
from tests.new_lengths.calls import plans_made

pytestmark = pytest.mark.compile
DECODE = "decode_16_w4_s3"
# On 6 SMs the long sequences are cut, and one team has the end of one and the start of the other.
RAGGED = Batch("paged", [(1, 16), (1, 1700), (0, 40), (1, 900), (3, 0), (2, 1), (4, 70)], 6, 2, 72, padding=2)
MASKED = Batch("dense", [(2, 1700)] * 2, 4, 2, 40, torch.float16)


@pytest.mark.parametrize(("cluster", "schedule"), [*zip((1, 2, 4), SCHEDULES, strict=True)])
def test_decode_reads_each_key_once_wherever_it_cuts(cluster, schedule):
    with emulated(sm_count=6 * cluster, schedule=schedule):
        cases.check_lookups(RAGGED, "cpu", f"{DECODE}_c{cluster}")
        cases.check_census(replace(RAGGED, page=5), "cpu", f"{DECODE}_c{cluster}")


def test_decode_gives_the_same_bits_on_any_schedule_and_on_a_used_workspace(monkeypatch):
    function, args, _ = RAGGED.call(RAGGED.normal(), "cpu")
    options = {"window": (1000, None), "softcap": 5.0, "sinks": torch.randn(6) + 4}
    workspace = functools.cache(library.poisoned)
    monkeypatch.setattr(library, "poisoned", lambda shape: workspace(tuple(shape)))
    results = []
    for schedule in SCHEDULES:
        with emulated(sm_count=6, schedule=schedule):
            results.append(cases.native(function, args, options, DECODE))
    cases.assert_close(results[0], function, args, options)
    assert workspace.cache_info().hits == 2 and all(torch.equal(each, results[0]) for each in results)


def test_a_small_batch_gives_each_cluster_a_sequence_and_peeks_at_its_pages():
    with emulated():
        cases.check_lookups(Batch("paged", [(1, 320), (2, 33)], width=128), "cpu", DECODE)


def test_decode_deals_out_more_sequences_than_a_warp_has_lanes():
    with emulated(sm_count=4):
        cases.check_lookups(
            Batch("paged", [(1, 3)] * 40 + [(1, 2000)] + [(1, 5)] * 30, width=128), "cpu", DECODE
        )


def test_decode_is_right_with_an_untrue_hint_and_a_large_group():
    with emulated(sm_count=8):
        cases.check_normal(Batch("paged", [(1, 30), (21, 50)], 20, 1, 128, page=1, hint=1), "cpu", DECODE)


@pytest.mark.parametrize("factor", [1e-10, 1e15])
@pytest.mark.parametrize("queries", [1, 20])
def test_logits_of_any_size(queries, factor):
    with emulated(sm_count=4):
        cases.check_normal(Batch("paged", [(queries, 300)], width=128), "cpu", factor=factor)


@pytest.mark.parametrize("queries", [1, 20])
def test_an_infinite_sink_takes_all_the_weight_or_none(queries):
    batch = Batch("paged", [(queries, 50)], 2, width=128)
    function, args, _ = batch.call(batch.normal(), "cpu")
    with emulated(sm_count=4):
        result = cases.native(function, args, {"sinks": torch.tensor([torch.inf, -torch.inf])}, None)
    cases.assert_close(result, function, args, {"sinks": torch.tensor([1e30, -1e30])})


def test_a_mixed_batch_takes_both_kernels_and_a_new_size_needs_no_plan():
    batch = Batch("paged", [(1, 500), (40, 150), (0, 9), (16, 16), (17, 0)], width=128, padding=1)
    with emulated(sm_count=4, schedule=1):
        cases.check_normal(batch, "cpu")
        plans = plans_made()
        cases.check_normal(replace(batch, lengths=[(33, 200), (2, 90)]), "cpu")
        assert plans_made() == plans


def test_either_kernel_or_both_write_into_a_given_tensor_at_any_size():
    with emulated(sm_count=4):
        cases.check_given_result("cpu", "native")


@pytest.mark.parametrize("hint", [1, 500])
def test_lengths_and_pages_that_are_out_of_range_are_clamped(hint):
    with emulated(sm_count=4):
        cases.check_wild_indices("paged", "cpu", hint)


@pytest.mark.parametrize("seed", range(4))
def test_decode_under_a_mask(seed):
    mask = cases.random_mask(random.Random(seed), 2, 4, 2, 1700)
    with emulated(sm_count=5, schedule=seed + 1):
        cases.check_normal(replace(MASKED, mask=mask), "cpu")


def test_decode_never_reads_the_hidden_slots_of_a_static_cache():
    mask = torch.zeros(1700, dtype=torch.bool)
    mask[37:300] = mask[650:777] = True
    function, (q, k, v, mask), _ = replace(MASKED, mask=mask).call(MASKED.normal(), "cpu")
    k[:, :, ~mask] = v[:, :, ~mask] = torch.nan
    with emulated(sm_count=5):
        result = cases.native(function, (q, k, v, mask), {}, None)
    cases.assert_close(result, function, (q, k.nan_to_num(), v.nan_to_num(), mask), {})


def test_a_dense_prefill_at_two_sizes():
    with emulated(sm_count=3):
        for queries, keys in [(70, 200), (45, 301)]:
            mask = torch.rand(2, 1, queries, keys) > 0.3
            cases.check_normal(replace(MASKED, lengths=[(queries, keys)] * 2, mask=mask), "cpu")


def test_packed_speculative_decoding():
    options = {"causal": True, "sinks": torch.randn(8).bfloat16()}
    with emulated(sm_count=3):
        cases.check_normal(Batch("packed", [(4, 1200), (1, 3), (4, 2)], 8, padding=2, options=options), "cpu")
