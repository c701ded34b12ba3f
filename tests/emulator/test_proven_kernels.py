"""Kernels that have passed on an H100 must give exact results on the emulator too, and raise no fault."""

import pytest
import torch

import fused_vendor as fv
from tests.emulator import SCHEDULES, emulated, launch_count

on_every_schedule = pytest.mark.parametrize("schedule", SCHEDULES)


def integers(*shape):
    return torch.randint(-2, 3, shape).bfloat16()


@on_every_schedule
@pytest.mark.parametrize(
    ("config", "rows", "is_transposed"),
    [
        ("streaming_16x64_k1", 9, False),
        ("streaming_16x64_k3", 9, False),
        ("pingpong_64x64_c1x1", 200, True),
        ("pingpong_64x64_c2x2", 200, True),
    ],
)
def test_linear_is_exact_on_integers(config, rows, is_transposed, schedule):
    x, bias = integers(rows, 520), integers(200)
    weight = integers(520, 200).T if is_transposed else integers(200, 520)
    before = launch_count()
    with emulated(sm_count=4, schedule=schedule):
        result = fv.linear(x, weight, bias, backend="native", config=config)
    assert launch_count() == before + 1
    assert torch.equal(result, (x.float() @ weight.float().T + bias).bfloat16())
