"""Graphs, streams, threads and memory, on the GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fused_vendor as fv
from fused_vendor.core.op import OPS
from fused_vendor.runtime import plan_cache
from fused_vendor.runtime.dispatch import bind
from tests.support import GEMM_BACKENDS, GPU, Target, on_gemm_targets, on_row_targets, run_python

pytestmark = pytest.mark.gpu
every_implementation = pytest.mark.parametrize(
    ("op", "target"),
    [
        pytest.param(op, Target(each.backend, GPU, torch.bfloat16), id=f"{op.name}-{each.backend}")
        for op in OPS.values()
        for each in op.implementations
        if each.backend != "opencl"
    ],
)


def first_tensor(op, sample):
    return bind(op, *sample.args, **sample.kwargs)[0][0]


@every_implementation
def test_a_first_call_can_be_captured_and_replayed_on_new_data(op, target, cold_plans):
    sample = next(op.samples(target.make))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = fv.explain(op.function, *sample.args, **sample.kwargs, backend=target.backend)
    assert captured.meta["config_source"] == "heuristic"
    first_tensor(op, sample).normal_()
    graph.replay()
    expected = target.check(op.function, *sample.args, **sample.kwargs)
    torch.testing.assert_close(captured.output, expected, rtol=0, atol=0)


@every_implementation
def test_a_call_runs_on_the_current_stream_and_does_not_synchronise(op, target):
    sample = next(op.samples(target.make))
    expected = target.run(op.function, *sample.args, **sample.kwargs)
    x = first_tensor(op, sample)
    values = x.clone()
    x.zero_()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        target.run(op.function, *sample.args, **sample.kwargs)  # fills this stream's memory pool
        torch.cuda._sleep(200_000_000)
        x.copy_(values)
        result = target.run(op.function, *sample.args, **sample.kwargs)
    assert not stream.query()
    stream.synchronize()
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@every_implementation
def test_the_reported_launches_are_the_real_ones(op, target):
    sample = list(op.samples(target.make))[-1]
    meta = fv.explain(op.function, *sample.args, **sample.kwargs, backend=target.backend).meta
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        target.run(op.function, *sample.args, **sample.kwargs)
        torch.cuda.synchronize()
    kernels = [
        event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    assert len(kernels) == meta["launches"], kernels
    assert not any("at::native" in name for name in kernels)


@pytest.mark.parametrize("backend", GEMM_BACKENDS)
def test_the_very_first_call_of_a_process_can_be_captured(backend):
    script = f"""
import torch, fused_vendor as fv
x = torch.ones(16, 64, device="cuda", dtype=torch.bfloat16)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = fv.linear(x, x, backend={backend!r})
graph.replay()
assert (result == 64).all()
"""
    run_python("-c", script)


def test_cuda_works_in_a_child_forked_after_import():
    script = """
import os, torch, fused_vendor as fv
if os.fork() == 0:
    x = torch.ones(16, 64, device="cuda", dtype=torch.bfloat16)
    os._exit(0 if (fv.linear(x, x, backend="native") == 64).all() else 1)
assert os.wait()[1] == 0
"""
    run_python("-c", script)


@on_gemm_targets(interpreted=False)
def test_threads_on_two_streams_match_a_serial_run(target, cold_plans):
    inputs, weight = [target.make(16, 65536) for _ in range(8)], target.make(256, 65536, scale=2**-8)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(streams[index % 2]):
            return [target.run(fv.linear, inputs[index], weight) for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(8)))
    torch.cuda.synchronize()
    plan_cache.forget_plans()
    for x, repeats in zip(inputs, results, strict=True):
        expected = target.check(fv.linear, x, weight)
        assert all(torch.equal(result, expected) for result in repeats)


@on_row_targets((torch.bfloat16,), interpreted=False)
def test_row_ops_chained_with_gemms_match_a_synchronised_run(target):
    start, weight = target.make(64, 512), target.make(512, 512, scale=0.05)

    def chain(after_each):
        last = start
        for _ in range(250):
            for step in (
                lambda x: fv.linear(x, weight, residual=x, backend="native"),
                lambda x: fv.masked_softmax(x, backend=target.backend),
                lambda x: fv.bias_act(x, activation="silu", residual=start, backend="triton"),
                lambda x: fv.add_layer_norm(x, x, backend=target.backend)[0],
            ):
                last = step(last)
                after_each()
        return last

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(lambda: None)
    graph.replay()
    assert torch.equal(replayed, expected)


@every_implementation
def test_tensors_on_another_device_leave_the_current_one_unchanged(op, target):
    """With one GPU, the other device is the current one."""
    other = Target(target.backend, f"{GPU}:{torch.cuda.device_count() - 1}", target.dtype)
    sample = next(op.samples(other.make))
    other.check(op.function, *sample.args, **sample.kwargs)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("m", [16, 4096])
def test_auto_allocates_only_its_output(m):
    target = Target("native", GPU, torch.bfloat16)
    x, weight, residual = target.make(m, 1024), target.make(1024, 1024), target.make(m, 1024)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    result = fv.explain(fv.linear, x, weight, activation="gelu", residual=residual)
    assert (result.backend, result.fallback_reason) == ("native", None)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
