"""Instructions that the proven kernels do not cover, against torch or against their definitions."""

import pytest
import torch

from tests.emulator import SCHEDULES
from tests.emulator.snippets import run
from tests.support import all_values

pytestmark = pytest.mark.compile
LANES = torch.arange(32, dtype=torch.int32)


@pytest.mark.parametrize(
    ("instruction", "dtype"),
    [
        ("cvt.rn.f16x2.f32", torch.float16),
        ("cvt.rn.bf16x2.f32", torch.bfloat16),
        ("cvt.rn.satfinite.e4m3x2.f32", torch.float8_e4m3fn),
    ],
)
def test_floats_round_as_in_torch(instruction, dtype):
    # Every half, and the ties between neighbours.
    halves = all_values(torch.float16, "cpu").float().nan_to_num(torch.inf)
    values = torch.cat([halves, (halves + halves.roll(1)) / 2, halves * 3]).nan_to_num(
        0, torch.inf, -torch.inf
    )
    result = run(f"{instruction} x, x, x;", values.view(torch.int32), threads=1024)
    expected = (values.clamp(-448, 448) if "satfinite" in instruction else values).to(dtype)
    assert torch.equal(result.view(dtype)[:: 4 // dtype.itemsize].float(), expected.float())


@pytest.mark.parametrize(("name", "dtype"), [("f16x2", torch.float16), ("bf16x2", torch.bfloat16)])
def test_packed_arithmetic_rounds_once(name, dtype):
    values = torch.randn(2048).to(dtype)
    result = run(f"fma.rn.{name} x, x, x, x;", values.view(torch.int32)).view(dtype)
    assert torch.equal(result, (values.double() ** 2 + values.double()).to(dtype))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.up.b32 x, x, 2, 0, -1;", LANES.where(LANES < 2, LANES - 2)),
        ("shfl.sync.down.b32 x, x, 1, 0x181f, -1;", LANES.where(LANES % 8 == 7, LANES + 1)),
        ("shfl.sync.idx.b32 x, x, 1, 0x1c1f, -1;", LANES // 4 * 4 + 1),
        ("setp.lt.u32 p, x, 3; vote.sync.ballot.b32 x, p, -1;", 7),
        ("sub.s32 x, x, 5; redux.sync.min.s32 x, x, -1;", -5),
        ("shr.u32 x, x, 2; match.any.sync.b32 x, x, -1;", 15 << LANES // 4 * 4),
        ("setp.lt.u32 p, x, 3; bar.red.popc.u32 x, 0, p;", 3),
        ("bfe.s32 x, x, 1, 3;", (LANES // 2 + 4) % 8 - 4),
        ("prmt.b32 x, x, 0x80, 0x1c40;", LANES + 0xFF8000),
        ("lop3.b32 x, x, 12, 1, 0xea;", LANES & 12 | 1),
        ("neg.s32 x, x; div.s32 x, x, 3;", -(LANES // 3)),
        ("cvt.rn.f32.u32 x, x; mul.f32 x, x, -0.5; cvt.rni.s32.f32 x, x;", (LANES / -2).round().int()),
        # The lanes leave the loop one by one, and meet again.
        (
            "mov.u32 y, 0; A: add.u32 y, y, 1; setp.le.u32 p, y, x; @p bra A;"
            "shfl.sync.bfly.b32 x, y, 1, 31, -1;",
            (LANES ^ 1) + 1,
        ),
        ("and.b32 y, x, 1; T: .branchtargets A, B; brx.idx y, T; A: mov.u32 x, 0; B:", LANES * (LANES % 2)),
    ],
    ids=range(14),
)
def test_each_lane_gets_its_value(body, expected):
    assert torch.equal(run(body), torch.as_tensor(expected, dtype=torch.int32).expand(32))


def test_movmatrix_transposes():
    matrix = torch.arange(64, dtype=torch.int16)
    result = run("movmatrix.sync.aligned.m8n8.trans.b16 x, x;", matrix.view(torch.int32))
    assert torch.equal(result.view(torch.int16).view(8, 8), matrix.view(8, 8).T)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_bulk_copies_reach_a_neighbour(schedule):
    body = """
        @first mbarrier.init.shared.b64 [base+1024], 1;
        @first mbarrier.arrive.expect_tx.shared.b64 _, [base+1024], 128;
        barrier.cluster.arrive; barrier.cluster.wait;
        xor.b32 y, block, 1; mapa.shared::cluster.u32 y, base, y;
        @first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [y], [mine], 128, [y+1024];
        A: mbarrier.try_wait.parity.shared.b64 p, [base+1024], 0; @!p bra A;
        mad.lo.u32 y, thread, 4, base; ld.shared.u32 x, [y];
        barrier.cluster.arrive; barrier.cluster.wait;"""
    assert torch.equal(run(body, blocks=2, cluster=2, schedule=schedule), torch.cat([LANES + 32, LANES]))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_resident_blocks_can_wait_for_each_other(schedule):
    body = (
        "@first red.global.add.u32 [data], 1; A: ld.acquire.gpu.u32 x, [data]; setp.lt.u32 p, x, 5; @p bra A;"
    )
    assert (run(body, torch.zeros(160, dtype=torch.int32), schedule=schedule) == 5).all()
