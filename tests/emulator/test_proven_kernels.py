"""Kernels that have passed on an H100 must give exact results on the emulator too, and raise no fault."""

import json
import re
from pathlib import Path

import pytest
import torch

import fused_vendor as fv
from tests.emulator import SCHEDULES, emulated, launch_count, run_ptx
from tests.emulator.library import poisoned
from tests.support import run_python

pytestmark = pytest.mark.compile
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


@on_every_schedule
def test_moe_is_exact_on_integers(schedule):
    x, gate_up, down = integers(40, 64).sign(), integers(4, 128, 64).sign(), integers(4, 64, 64).sign()
    x[:, 4:] = 0  # so that every value on the way fits 8 bits
    ids, weights = torch.rand(40, 4).argsort()[:, :2].contiguous(), integers(40, 2)
    with emulated(sm_count=4, schedule=schedule):
        result = fv.moe(
            x, gate_up, down, ids, weights, activation="relu", backend="native", config="grouped_128x32"
        )
    gate, up = torch.einsum("tjnk,tk->tjn", gate_up[ids].float(), x.float()).chunk(2, -1)
    expected = torch.einsum("tjnk,tjk,tj->tn", down[ids].float(), gate.relu() * up, weights.float())
    assert torch.equal(result, expected.bfloat16())


def test_tritons_chained_products_are_exact():
    """Swizzles of 32, 64 and 128 bytes along either dimension, A from registers, and on sm_80, mma.sync."""
    pytest.importorskip("triton")
    cases = [
        (90, 32, 16, False),
        (90, 16, 32, True),
        (90, 32, 32, False),
        (90, 64, 128, False),
        (80, 32, 32, False),
    ]
    script = Path(__file__).with_name("triton_products.py")
    kernels = json.loads(run_python(script, json.dumps(cases), TRITON_INTERPRET=None).stdout)
    for (capability, keys, width, by_columns), (ptx, shared_bytes) in zip(cases, kernels, strict=True):
        assert re.search(r"wgmma.mma_async[^;]*}, {" if capability == 90 else "mma.sync", ptx)
        q, k, v = (
            integers(width, rows).T if by_columns else integers(rows, width) for rows in (64, keys, keys)
        )
        out = poisoned((64, width), torch.float32)
        run_ptx(ptx, q, k, v, out, 0, 0, threads=128, shared_bytes=shared_bytes)
        assert torch.equal(out, (q.float() @ k.float().T).bfloat16().float() @ v.float())
