"""The native 4-bit and extended experts give exact results on the emulator, and raise no fault.

Building is what takes time, so these share their libraries where they can.
"""

import pytest
import torch

from tests.emulator import SCHEDULES, emulated
from tests.moe.exact_checks import (
    BOTH_MXFP4,
    CLAMPED,
    INT4_PAIRS,
    WEIGHTED,
    check_16_bits,
    check_every_mxfp4_code_under_every_scale,
    check_four_bits,
    check_fp8,
)
from tests.support import Target, thorough

pytestmark = pytest.mark.compile
BFLOAT16, FLOAT16 = [Target("native", "cpu", dtype) for dtype in (torch.bfloat16, torch.float16)]
on_every_schedule = pytest.mark.parametrize("schedule", SCHEDULES)


def sizes_for(config):
    """Tokens, H and I: with and without the sort, and with several tiles to an expert and to a block."""
    if config.startswith("streaming"):
        return [(3, 1088, 96), (30, 96, 160)]
    return [(3, 288, 96), (int(config.split("x")[1]) * 5 // 4, 160, 224)]


@on_every_schedule
@pytest.mark.parametrize("tokens", [3, 40])
def test_the_options_of_both_models_in_16_bits(tokens, schedule):
    with emulated(sm_count=2, schedule=schedule):
        check_16_bits(
            BFLOAT16, tokens, 72, 88, CLAMPED | WEIGHTED, config="grouped_128x32", is_transposed=True
        )


@on_every_schedule
def test_the_options_in_fp8(schedule):
    with emulated(sm_count=2, schedule=schedule):
        for scheme, tokens in (("row", 5), ("block", 40)):
            check_fp8(FLOAT16, scheme, tokens, 144, 144, interleaved=False, config="grouped_128x32")


@on_every_schedule
@pytest.mark.parametrize("config", ["streaming_16x8", *thorough("grouped_256x160")])
def test_mxfp4(config, schedule):
    with emulated(sm_count=2, schedule=schedule):
        for sizes in sizes_for(config):
            check_four_bits(BFLOAT16, BOTH_MXFP4, *sizes, CLAMPED | WEIGHTED, config=config)
        check_every_mxfp4_code_under_every_scale(BFLOAT16, config=config)


@pytest.mark.thorough
@on_every_schedule
def test_mxfp4_in_float16(schedule):
    with emulated(sm_count=2, schedule=schedule):
        check_four_bits(FLOAT16, BOTH_MXFP4, 30, 96, 160, CLAMPED, config="streaming_16x16")
        check_every_mxfp4_code_under_every_scale(FLOAT16, config="streaming_16x16")


@pytest.mark.parametrize(("schedule", "kinds"), [*zip(SCHEDULES, INT4_PAIRS, strict=True)])
@pytest.mark.parametrize("config", ["streaming_16x16", *thorough("grouped_384x64")])
def test_int4(config, kinds, schedule):
    with emulated(sm_count=2, schedule=schedule):
        for sizes, options in zip(sizes_for(config), ({}, WEIGHTED), strict=True):
            check_four_bits(BFLOAT16, kinds, *sizes, options, config=config)
