"""Each of the emulator's checks finds a planted fault."""

import ctypes
from pathlib import Path

import pytest
import torch

import fused_vendor as fv
from tests.emulator import SCHEDULES, KernelFault, Library, emulated
from tests.emulator.library import poisoned
from tests.emulator.snippets import run

pytestmark = pytest.mark.compile
PLANTED = {
    "none": None,
    "no_dependency_wait": "global read before griddepcontrol.wait",
    "too_many_bytes": r"deadlock\n.*warp 0.*planted.cu:\d+: .* lacks 0 of 1 arrivals and 2048 bytes",
    "too_few_bytes": "is read while still being written by cp.async.bulk.tensor",
    "no_full_wait": "while still being (read by wgmma|written by cp.async.bulk.tensor)",
    "early_release": "is overwritten while still being read by wgmma",
    "early_sum": r"a sum is touched while .*\n  in st.shared.* at PTX line \d+, from planted.cu",
    "no_proxy_fence": "no fence.proxy.async has followed",
    "no_store_wait": "exits while a bulk store still reads",
    "staging_reused": "is overwritten while still being read by cp.async.bulk.tensor",
    "box_beyond_tensor": "global read out of bounds",
    "odd_stride": "invalid tensor map: each stride must be a multiple of 16 bytes",
    "too_much_shared": "invalid launch: 65536 bytes of dynamic shared memory",
    "second_does_not_wait": "global write before griddepcontrol.wait",
}


class Params(ctypes.Structure):
    _fields_ = (*[(name, ctypes.c_void_p) for name in ("x", "w", "out")], ("planted", ctypes.c_int))


def multiply(planted, schedule="late"):
    x, w = (torch.randint(-3, 4, (rows, 128)).half() for rows in (64, 16))
    tensors = x, w, poisoned((64, 16), torch.float32)
    params = Params(*[each.data_ptr() for each in tensors], list(PLANTED).index(planted))
    Library.of_file(Path(__file__).with_name("planted.cu")).launch(params, tensors, schedule=schedule)
    return tensors


@pytest.mark.parametrize("schedule", [*SCHEDULES, 2, 3, 4])
def test_the_pipeline_is_right_with_no_fault_planted(schedule):
    x, w, out = multiply("none", schedule)
    assert torch.equal(out, x.float() @ w.float().T)


@pytest.mark.parametrize("planted", list(PLANTED)[1:])
def test_a_fault_in_a_pipeline_is_found(planted):
    with pytest.raises(KernelFault, match=PLANTED[planted]):
        multiply(planted)


PRODUCT = """.reg .b64 b; mov.b64 b, 0x0000000800080040;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {r0, r1, r2, r3}, {r4, r5, r6, r7}, b, 0, 1, 1, 0;
    wgmma.commit_group.sync.aligned;"""
INIT = "@first mbarrier.init.shared.b64 [base], 1; bar.sync 0;"
SNIPPETS = [
    ("ld.global.u32 x, [mine+4];", r"global read out of bounds.*\n.*\n.*warp 3, lane 31"),
    ("st.global.u32 [mine+-4], x;", "global write out of bounds: .* offset -4"),
    ("ld.global.v2.u32 {x, y}, [mine];", "misaligned global address"),
    ("ld.shared.u32 x, [base+8192];", "shared access out of bounds: 4 bytes at offset 8192"),
    ("st.shared.v4.u32 [base+8], {x, x, x, x};", "misaligned shared address"),
    (".local .align 4 .b8 stack[16]; st.local.u32 [stack+16], x;", "local access out of bounds"),
    ("bar.sync 1, 160;", "deadlock\n.*barrier 1 has 128 of 160 threads"),
    ("mad.lo.u32 y, warp, 32, 64; bar.sync 1, y;", "barrier 1 is used for 64 and for 96 threads"),
    ("@first bra A; bar.sync 0; bra B; A: bar.sync 0; B:", "deadlock\n.*for lanes 0x1\n"),
    ("A: ld.volatile.shared.u32 y, [base]; setp.ne.u32 p, y, 0; @p bra A;", "deadlock\n.*ld.volatile"),
    ("A: bra A;", "endless loop"),
    ("setmaxnreg.dec.sync.aligned.u32 44;", "cannot shrink from 256 registers to 44"),
    ("mbarrier.arrive.shared.b64 _, [base];", "is not initialised"),
    (INIT + "st.shared.u32 [base], x; mbarrier.arrive.shared.b64 _, [base];", "was overwritten"),
    (INIT + "mbarrier.arrive.expect_tx.shared.b64 _, [base], 16;", "too many arrivals"),
    ("@first cp.async.ca.shared.global [base], [mine], 4; ld.shared.u32 x, [base];", "written by cp.async"),
    (PRODUCT + "add.u32 r4, x, 1;", "overwritten while a wgmma that uses it is in flight"),
    (PRODUCT + "mov.b32 y, r0; add.f32 x, y, y;", "a sum is touched"),
    (PRODUCT + "st.shared.u32 [base], x;", "overwritten while still being read by wgmma"),
    ("sad.u32 x, x, x, x;", "does not know the instruction sad.u32"),
    ("add.cc.u32 x, x, x;", "does not know the instruction add.cc.u32"),
    ("ld.global.mmio.u32 x, [mine];", "does not know the instruction ld.global.mmio.u32"),
]


@pytest.mark.parametrize(("body", "message"), SNIPPETS, ids=range(len(SNIPPETS)))
def test_a_fault_in_a_few_instructions_is_found(body, message):
    with pytest.raises(KernelFault, match=message):
        run(body, threads=128)


def test_a_block_must_outlive_its_neighbours_reads():
    read = "mapa.shared::cluster.u32 y, base, 0; ld.shared::cluster.u32 x, [y];"
    run(read + "barrier.cluster.arrive; barrier.cluster.wait;", blocks=2, cluster=2)
    with pytest.raises(KernelFault, match="block 0 of the cluster has exited"):
        run(read, blocks=2, cluster=2)


def test_warps_cannot_take_more_registers_than_others_give_up():
    body = "setp.lt.u32 p, warp, 4; @p setmaxnreg.dec.sync.aligned.u32 40;"
    body += "@!p setmaxnreg.inc.sync.aligned.u32 {};"
    run(body.format(232) + "bar.sync 0;", threads=384)
    with pytest.raises(KernelFault, match=r"deadlock(\n.*)*setmaxnreg.inc"):
        run(body.format(240) + "bar.sync 0;", threads=384)


def test_memory_that_was_never_written_is_nan():
    assert run("ld.shared.u32 x, [base];").view(torch.float32).isnan().all()
    assert all(poisoned([3], dtype).isnan().all() for dtype in (torch.float16, torch.bfloat16, torch.float32))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_missing_barrier_is_a_race_in_any_order(schedule):
    body = "@first st.shared.u32 [base], 7; {} ld.shared.u32 x, [base]; {} @first st.shared.u32 [base], 8;"
    assert (run(body.format("bar.sync 0;", "bar.sync 0;"), threads=64, schedule=schedule) == 7).all()
    for barriers in (("", "bar.sync 0;"), ("bar.sync 0;", "")):
        with pytest.raises(KernelFault, match="race: no barrier orders"):
            run(body.format(*barriers), threads=64, schedule=schedule)


def test_the_late_and_early_schedules_run_blocks_in_opposite_orders():
    body = "@first atom.global.add.u32 x, [data+4], 1; @!first ret;"
    tickets = [
        run(body, torch.zeros(96, dtype=torch.int32), schedule=each)[::32] for each in ("late", "early")
    ]
    assert [each.tolist() for each in tickets] == [[0, 1, 2], [2, 1, 0]]


def test_a_seed_decides_the_order_of_warps():
    tickets = [run("atom.shared.add.u32 x, [base], 1;", threads=256, schedule=seed) for seed in (1, 1, 2)]
    assert torch.equal(tickets[0], tickets[1])
    assert not torch.equal(tickets[0], tickets[2])


def test_only_the_native_back_end_is_emulated_and_only_meanwhile():
    x = torch.ones(16, 64).bfloat16()
    with emulated():
        assert fv.explain(fv.linear, x, x, backend="native", config="streaming_16x64_k1").backend == "native"
        with pytest.raises(fv.BackendError):
            fv.linear(x, x, backend="cublaslt")
    with pytest.raises(fv.BackendError):
        fv.linear(x, x, backend="native", config="streaming_16x64_k1")
