"""Graphs, synchronising, repeatability, memory and sizes past 32 bits."""

import pytest
import torch

import fused_vendor as fv
from tests.moe.layers import assert_exact, exact_with_relu, integer_layer, random_layer
from tests.support import GPU, Target, on_our_kernels

pytestmark = pytest.mark.gpu
TRITON = Target("triton", GPU, torch.bfloat16)
on_each_kernel = on_our_kernels(interpreted=False)
# With eight choices each, these take two, three, four and five launches in Triton.
every_size = pytest.mark.parametrize("tokens", [1, 4, 100, 2000])
every_back_end = pytest.mark.parametrize("backend", ["native", "triton", "torch"])


@every_size
@every_back_end
def test_a_graph_is_captured_once_and_follows_new_routing(tokens, backend, cold_plans):
    layer = x, _, _, ids, weights = integer_layer(TRITON, torch.randint(32, (tokens, 8)), 32, 256, 128)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fv.moe(*layer, activation="relu", backend=backend)
    for low, high in [(0, 32), (7, 8), (32, 33), (-3, 40), (30, 32), (0, 32)]:
        ids.random_(low, high)
        x.copy_(x.roll(1, 1))
        weights.neg_()
        graph.replay()
        assert torch.equal(result, exact_with_relu(*layer).to(result.dtype))


@every_size
@every_back_end
def test_nothing_synchronises(tokens, backend, cold_plans):
    layer = integer_layer(TRITON, torch.randint(32, (tokens, 8)), 32, 256, 128)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = fv.moe(*layer, activation="relu", backend=backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(result.double(), exact_with_relu(*layer))


@every_size
@on_each_kernel
def test_chained_calls_give_the_bits_of_a_synchronised_run(target, tokens):
    """Each kernel starts early, and each call's buffers are the last one's."""
    x, gate_up, down, ids, weights = random_layer(target, torch.randint(32, (tokens, 8)), 32, 1024, 512)
    routings, weights = [ids, (ids * 5 + 1) % 35, ids % 2], weights / 16

    def chain(pause):
        hidden = x
        for step in range(200):
            hidden = fv.moe(
                hidden.tanh() if step % 2 else hidden,
                gate_up,
                down,
                routings[step % 3],
                weights,
                residual=x,
                backend=target.backend,
            )
            pause()
        return hidden

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all()
    assert all(torch.equal(chain(lambda: None), expected) for _ in range(3))


@pytest.mark.parametrize(("tokens", "launches"), [(1, (3, 2)), (4, (3, 3)), (100, (4, 4)), (2000, (4, 5))])
@on_each_kernel
def test_launches_and_memory(target, tokens, launches):
    width, inner, pairs = 1024, 512, tokens * 8
    layer = random_layer(target, torch.randint(32, (tokens, 8)), 32, width, inner)
    target.run(fv.moe, *layer)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    run = fv.explain(fv.moe, *layer, backend=target.backend)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert run.meta["launches"] == launches[target.backend == "triton"]
    assert fv.explain(fv.moe, *layer).backend == "native"
    indices = 32 * pairs + 1024
    assert peak <= run.output.nbytes + 2 * pairs * (inner + width) + indices


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "width", "inner"),
    [(1, 128, 8, 2048, 768), (32, 128, 8, 2048, 768), (2048, 128, 8, 2048, 768), (300, 2, 2, 4096, 14336)],
)
@pytest.mark.large
@on_each_kernel
def test_real_shapes_meet_the_accuracy_guarantee(target, tokens, experts, top_k, width, inner):
    ids = torch.rand(tokens, experts).topk(top_k).indices
    target.check(fv.moe, *random_layer(target, ids, experts, width, inner))


@pytest.mark.large
@on_each_kernel
def test_more_than_two_billion_elements_of_rows(target):
    tokens = 2**31 // (8 * 1024) + 100
    x, gate_up, down, ids, weights = integer_layer(target, torch.randint(4, (200, 8)), 4, 1024, 1024)
    alone = target.run(fv.moe, x, gate_up, down, ids, weights, activation="relu")
    picks = torch.arange(tokens, device=GPU) % 200
    result = target.run(fv.moe, x[picks], gate_up, down, ids[picks], weights[picks], activation="relu")
    assert torch.equal(result, alone[picks])


@pytest.mark.large
@pytest.mark.parametrize("tokens", [1, 200])
@on_each_kernel
def test_experts_that_lie_more_than_two_billion_elements_apart(target, tokens):
    x, *weights, ids, shares = integer_layer(target, torch.arange(tokens * 2).view(-1, 2) % 2, 2, 256, 128)
    far = [each.new_empty_strided(each.shape, (2**31 + 64, each.shape[2], 1)).copy_(each) for each in weights]
    for config in target.configs(fv.moe, x, *far, ids, shares):
        assert_exact(target, (x, *far, ids, shares), config=config)
