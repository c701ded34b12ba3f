"""First calls in a new thread, a green context or a capture, and a kernel that does not fit."""

import pytest
import torch

import fused_vendor as fv
from fused_vendor.backends.triton import attention
from fused_vendor.core.op import OPS
from fused_vendor.policy import backends
from tests.support import GPU, Target, run_python

pytestmark = pytest.mark.gpu

# Each script runs in a process of its own, where no library has set itself up yet.
CALLS = """
from concurrent.futures import ThreadPoolExecutor
import torch, fused_vendor as fv
from cuda.bindings import driver
from fused_vendor import extras

def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, device="cuda", dtype=dtype)

x, single, heads = ones(64, 64), ones(64, 64, dtype=torch.float32), ones(2, 2, 128, 64)
mask, image = ones(128, 128, dtype=torch.bool), ones(2, 8, 5, 5, dtype=torch.float32)
query, keys = ones(4, 8, 1, 64), ones(4, 8, 256, 64)
# The call, the back end that must take it, and the value of every element of its result.
calls = [
    (lambda: fv.explain(fv.attention, heads, heads, heads, mask), "native", 1),
    (lambda: fv.explain(fv.attention, heads, heads, heads, mask, backend="triton"), "triton", 1),
    (lambda: fv.explain(fv.linear, x, x, backend="triton", config="tma_128x256x64_s3"), "triton", 64),
    (lambda: fv.explain(fv.linear, x, x), "native", 64),
    (lambda: fv.explain(fv.linear, single, single), "cublaslt", 64),
    (lambda: fv.explain(fv.masked_softmax, x), "triton", 1 / 64),
    (lambda: fv.explain(fv.gated_linear, single, single, single, activation="relu"), "torch", 64 * 64),
    (lambda: fv.explain(fv.attention, query, keys, keys), "native", 1),
    (lambda: fv.explain(fv.attention, query, keys, keys, backend="triton"), "triton", 1),
    (lambda: fv.explain(fv.attention, query, keys, keys, backend="torch"), "torch", 1),
    (lambda: fv.explain(extras.conv2d, image, image), "torch", 200),
]

def check(result, backend, value):
    torch.cuda.synchronize()
    assert result.backend == backend and (result.output == value).all(), (result, backend, value)
"""


def test_any_call_may_be_a_new_threads_first():
    script = """
for call, *expected in calls * 2:  # the second time, the plan is there already
    with ThreadPoolExecutor(1) as thread:
        check(thread.submit(call).result(), *expected)
"""
    run_python("-c", CALLS + script)


def test_a_green_context_stays_current():
    script = """
from torch.cuda.green_contexts import GreenContext

primary = int(driver.cuCtxGetCurrent()[1])
torch.cuda.synchronize()
context = GreenContext.create(num_sms=32, device_id=0)
context.set_context()
green = int(driver.cuCtxGetCurrent()[1])
assert green != primary
for call, *expected in calls[:5]:
    result = call()
    assert int(driver.cuCtxGetCurrent()[1]) == green, result.meta
    check(result, *expected)
context.pop_context()
"""
    run_python("-c", CALLS + script)


def test_any_first_call_can_be_captured():
    script = """
def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    graph.replay()
    return result, graph

for call, *expected in reversed(calls):
    check(captured(call)[0], *expected)
for call, *expected in calls:  # cuBLAS and cuDNN set themselves up again in each thread
    with ThreadPoolExecutor(1) as thread:
        check(thread.submit(captured, call).result()[0], *expected)
"""
    run_python("-c", CALLS + script)


def test_a_kernel_that_does_not_fit_is_passed_over_every_time(monkeypatch, cold_plans):
    too_deep = attention.Config("tma", 64, 64, 4, 20)
    monkeypatch.setitem(attention.CONFIGS, too_deep.name, too_deep)
    monkeypatch.setattr(OPS["attention"].implementation("triton"), "default_config", lambda _: too_deep.name)
    monkeypatch.setattr("fused_vendor.runtime.planning._warned", set())
    monkeypatch.setitem(backends.RULES, "attention", lambda op, problem: ("triton",))
    target = Target("triton", GPU, torch.bfloat16)
    with pytest.warns(RuntimeWarning, match="out of resource"):
        for batch in (2, 3, 4):
            q = target.full((batch, 2, 64, 64), 1)
            result = fv.explain(fv.attention, q, q, q)
            assert (result.backend, result.fallback_reason) == ("torch", "build_failed")
            assert torch.equal(result.output, q)
            with pytest.raises(fv.BackendError, match="out of resource"):
                target.run(fv.attention, q, q, q)
