"""What the shared tests leave out: the configurations for GPUs, long sums, and use from other code."""

from concurrent.futures import ThreadPoolExecutor

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import fused_vendor as fv
from fused_vendor import extras
from fused_vendor.backends.opencl.tiles import GPU_TILES
from fused_vendor.core.layouts import channels_last_order, in_order
from tests.support import Target

pytestmark = pytest.mark.opencl
HALF, FLOAT = (Target("opencl", "cpu", dtype) for dtype in (torch.float16, torch.float32))


def trits(target, *shape):
    """Their sums are exact, so any difference is a wrong index."""
    return torch.randint(-1, 2, shape).to(target.dtype)


@pytest.mark.parametrize(("number", "tile"), [*enumerate(GPU_TILES)], ids=[tile.name for tile in GPU_TILES])
def test_every_gpu_tile_on_exact_integers(number, tile):
    """Each pair of layouts is a kernel of its own, so the tiles share the pairs out between them."""
    target = HALF if number % 3 == 1 else FLOAT
    for m, n, k in [(256, 256, 528), (260, 136, 300), (131, 67, 33), (2, 3, 2)]:
        a = trits(target, 2, k, m).mT if number & 2 else trits(target, 2, m, k)
        b = trits(target, 2, n, k).mT if number & 1 else trits(target, 2, k, n)
        result = target.run(extras.bmm, a, b, config=tile.name)
        assert torch.equal(result.double(), a.double() @ b.double())


@hypothesis.settings(derandomize=True, deadline=None, max_examples=40, database=None)
@hypothesis.given(data=st.data())
def test_random_convolutions_on_exact_integers(data):
    dims, groups = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 3))
    taps, stride, padding, dilation, spare = (
        [data.draw(st.integers(least, least + 2)) for _ in range(dims)] for least in (1, 1, 0, 1, 0)
    )
    channels, filters = (data.draw(st.sampled_from([1, 3, 8, 70])) for _ in range(2))
    sizes = [(taps[d] - 1) * dilation[d] + 1 + 5 * spare[d] for d in range(dims)]
    x, weight = trits(HALF, 2, groups * channels, *sizes), trits(HALF, groups * filters, channels, *taps)
    x, weight = (
        in_order(t, channels_last_order(t.dim())) if data.draw(st.booleans()) else t for t in (x, weight)
    )
    tensors, window = (x, weight, trits(HALF, groups * filters)), (stride, padding, dilation, groups)
    name, config = f"conv{dims}d", data.draw(st.sampled_from([None, GPU_TILES[0].name]))
    result = HALF.run(getattr(extras, name), *tensors, *window, config=config)
    assert torch.equal(result.double(), getattr(torch, name)(*map(torch.Tensor.double, tensors), *window))


def test_a_long_sum_of_one_sign_is_accurate():
    FLOAT.check(fv.linear, torch.rand(16, 50000), torch.rand(16, 50000))


def test_a_product_with_more_batch_dimensions_than_a_layout_has():
    FLOAT.check(extras.matmul, FLOAT.make(2, 1, 2, 1, 2, 5, 9), FLOAT.make(1, 3, 1, 3, 1, 9, 4))


def test_whole_numbers_serve_as_scale_and_eps():
    HALF.check(fv.masked_softmax, HALF.make(4, 64), scale=2)
    HALF.check(fv.layer_norm, HALF.make(4, 64), eps=1)


def test_threads_share_one_kernel():
    inputs, weight = [trits(FLOAT, rows, 40) for rows in range(2, 66)], trits(FLOAT, 24, 40)
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda x: fv.linear(x, weight, backend="opencl"), inputs)
    assert all(torch.equal(result, x @ weight.T) for x, result in zip(inputs, results, strict=True))


def test_gradients_flow_through_a_call():
    x, weight = FLOAT.make(8, 16).requires_grad_(), FLOAT.make(12, 16).requires_grad_()
    ours, torchs = (
        torch.autograd.grad(fv.linear(x, weight, activation="silu", backend=name).square().sum(), (x, weight))
        for name in ("opencl", "torch")
    )
    torch.testing.assert_close(ours, torchs, rtol=1e-4, atol=1e-4)
