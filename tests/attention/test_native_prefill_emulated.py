"""The prefill kernel's schedule, on the CPU. It uses the two variants that test_native_emulated.py builds."""

from dataclasses import replace

import pytest
import torch

from tests.attention import native_cases as cases
from tests.attention.native_cases import Batch
from tests.emulator import SCHEDULES, emulated

pytestmark = pytest.mark.compile
PAGED, DENSE = "prefill_128x128", "prefill_192x128"
# With 16 SMs, the tiles of both are cut into parts.
CHUNK = Batch("paged", [(20, 3300), (45, 50), (3, 0)], 3, 1, 128, page=48, padding=1)
CACHE = Batch("dense", [(20, 3300)], 2, 1, 40, torch.float16)


@pytest.mark.parametrize(("batch", "config"), [(CHUNK, PAGED), (CACHE, DENSE)], ids=["paged", "dense"])
def test_parts_take_each_key_once_and_merge_to_the_same_bits_on_any_schedule(batch, config):
    options = {"softcap": 20.0, "sinks": torch.randn(batch.heads) + 8}
    function, args, options = replace(batch, options=options).call(batch.normal(), "cpu")
    results = []
    for sm_count, schedule in [*[(16, each) for each in SCHEDULES], (1, "late")]:
        with emulated(sm_count=sm_count, schedule=schedule):
            results.append(cases.native(function, args, options, config))
    *cut, whole = results
    assert all(torch.equal(each, cut[0]) for each in cut)
    assert not torch.equal(cut[0], whole)  # or else nothing was cut
    cases.assert_close(cut[0], function, args, options)
    with emulated(sm_count=16):
        cases.check_census(batch, "cpu", config)


@pytest.mark.parametrize("sm_count", [1, 16], ids=["whole", "cut"])
def test_blocks_that_a_mask_hides_are_never_read(sm_count):
    mask = torch.zeros(20, 3300, dtype=torch.bool)
    mask[2:, 128:256] = mask[5:, 3100:3190] = True
    function, (q, k, v, mask), _ = replace(CACHE, mask=mask).call(CACHE.normal(), "cpu")
    v[:, :, :128] = v[:, :, 256:3072] = v[:, :, 3200:] = torch.nan
    with emulated(sm_count=sm_count):
        result = cases.native(function, (q, k, v, mask), {}, DENSE)
    cases.assert_close(result, function, (q, k, v.nan_to_num(), mask), {})


@pytest.mark.parametrize("window", [(0, 0), (127, 0), (128, 1), (None, 130)])
def test_a_window_ends_on_the_right_keys_from_tile_to_tile(window):
    batch = Batch("paged", [(150, 330), (70, 20)], 2, 1, 128, options={"causal": False, "window": window})
    with emulated(sm_count=2, schedule=3):
        cases.check_census(batch, "cpu", PAGED)
