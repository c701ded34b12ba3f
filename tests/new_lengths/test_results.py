"""The results of resized plans, on the kernels themselves."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fused_vendor as fv
from fused_vendor.runtime import plan_cache
from fused_vendor.tools.workloads import tensor_maker
from tests.new_lengths.calls import (
    ATTENTIONS,
    CALLS,
    FLOAT,
    HALF,
    LINEARS,
    ROWS,
    SHAPED_ATTENTIONS,
    plans_made,
    random_sizes,
)
from tests.support import on_gemm_targets, on_row_targets, on_triton

pytestmark = pytest.mark.usefixtures("cold_plans")


def check_sweep(target, name):
    """Holds each call to the accuracy contract, and to the bits of a fresh plan."""
    sizes, width = [(2, 9), (3, 7)], 32
    if target.device != "cpu":
        sizes, width = [*sizes, (1, 30), (1, 17), *random_sizes(24, batches=4, longest=1300)], 128
    elif name == "decode":
        sizes = [(1, 600), (1, 610)]  # which split the keys
    elif name in ("varlen", "drafted"):
        sizes = [(2, 9), (1, 13)]  # which share a rounded hint, or have few queries
    elif name == "last_token":
        sizes.append((4, 9))  # Triton plans for each row stride, so only a new batch size shares a plan
    calls = [(CALLS | SHAPED_ATTENTIONS)[name](target.make, *size, width) for size in sizes]
    before = plans_made()
    results = []
    for function, args, kwargs in calls:
        results.append(target.check(function, *args, **copy.deepcopy(kwargs)))
    assert plans_made() - before < len(sizes)
    for (function, args, kwargs), result in zip(calls, results, strict=True):
        plan_cache.forget_plans()
        torch.testing.assert_close(target.run(function, *args, **kwargs), result, rtol=0, atol=0)


@on_gemm_targets((HALF, FLOAT), ("native", "cublaslt", "triton"))
@pytest.mark.parametrize("name", LINEARS)
def test_linear_at_new_lengths(target, name):
    check_sweep(target, name)


@on_gemm_targets((HALF,), ("cutlass", "cublaslt"))
@pytest.mark.parametrize("name", ["bias", "last_token"])
def test_the_vendors_kernels_at_new_lengths_and_strides(target, name):
    check_sweep(target, name)


@on_gemm_targets(backends=("native", "triton"))
@pytest.mark.parametrize("name", ["gated", "odd_n", "last_token"])
def test_other_products_at_new_lengths(target, name):
    check_sweep(target, name)


@on_gemm_targets(backends=("native",))
def test_aligned_copies_at_new_lengths(target):
    weight = target.make(2048, 1001, scale=0.03)
    for batch, length in [(2, 300), (3, 199), (1, 601), (5, 123)]:
        target.check(fv.linear, target.make(batch, length, 1001), weight)


@on_row_targets((HALF,))
@pytest.mark.parametrize("name", ROWS)
def test_row_ops_at_new_lengths(target, name):
    check_sweep(target, name)


@on_triton()
@pytest.mark.parametrize("name", ["bias_act", *ATTENTIONS, *SHAPED_ATTENTIONS])
def test_triton_ops_at_new_lengths(target, name):
    check_sweep(target, name)


@on_gemm_targets((HALF, FLOAT), ("native", "cublaslt"))
def test_a_new_length_can_be_captured(target):
    function, args, kwargs = CALLS["gate"](target.make, 2, 50, 128)
    target.run(function, *args, **kwargs)
    function, args, kwargs = CALLS["gate"](target.make, 3, 35, 128)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = target.run(function, *args, **kwargs)
    args[0].normal_()
    graph.replay()
    plan_cache.forget_plans()
    assert torch.equal(result, target.run(function, *args, **kwargs))


@pytest.mark.parametrize(
    ("backend", "device", "name"),
    [
        ("torch", "cpu", "gate"),
        pytest.param("native", "cuda", "gate", marks=pytest.mark.gpu),
        pytest.param("triton", "cuda", "padded", marks=pytest.mark.gpu),
    ],
)
def test_threads_share_families(backend, device, name, monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_PLANS", 4)
    make = tensor_maker(HALF, device)
    calls = [CALLS[name](make, *size, 128) for size in random_sizes(200, longest=100)]

    def run(call):
        return call[0](*call[1], **call[2], backend=backend)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, calls))
    plan_cache.forget_plans()
    assert all(torch.equal(result, run(call)) for result, call in zip(results, calls, strict=True))
