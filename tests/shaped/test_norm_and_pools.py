import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from torch import nn

from fused_vendor import extras
from tests.support import on_triton


@on_triton((torch.float32,))
@pytest.mark.parametrize("shape", [(50, 6), (5, 6, 9), (3, 6, 5, 7)], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_returns_what_torchs_module_stores(target, shape, training):
    module = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(6, momentum=0.3, device=target.device)
    x, operands = (
        target.make(*shape) + 2,
        (module.running_mean, module.running_var, module.weight, module.bias),
    )
    with torch.no_grad():
        for each in operands:
            each.uniform_(0.5, 2)
        ours = target.check(extras.batch_norm, x, *operands, training, 0.3)
        torch.testing.assert_close(ours, (module.train(training)(x), module.running_mean, module.running_var))


@on_triton((torch.float32,))
def test_batch_statistics_survive_a_large_mean_and_an_outlier(target):
    x = target.make(4, 2, 8192, scale=0.01) + 100
    if target.device != "cpu":  # the interpreter sums in sequence, where an outlier swallows the rest
        x[0, 1, 0] = 1e4
    normed, _, var = target.check(extras.batch_norm, x, None, None, training=True)
    assert abs(float(normed[:, 0].std()) - 0.953) < 0.005
    torch.testing.assert_close(var, x.double().var((0, 2)).float(), rtol=1e-4, atol=0)


@on_triton(interpreted=False)
@pytest.mark.parametrize("channels_last", [False, True])
def test_batch_statistics_over_many_spans_repeat_exactly(target, channels_last):
    x = target.make(64, 24, 57, 56) + 1
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    first, second = (target.check(extras.batch_norm, x, None, None, training=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@on_triton()
def test_batch_norm_of_a_crop(target):
    target.check(extras.batch_norm, target.make(3, 5, 9, 9)[..., 1:8, 1:8], None, None, training=True)


@on_triton((torch.float32,), opencl=True)
@hypothesis.settings(derandomize=True, deadline=None, max_examples=40, database=None)
@hypothesis.given(data=st.data())
def test_random_windows(target, data):
    size, stride = ([data.draw(st.integers(1, 5)) for _ in range(2)] for _ in range(2))
    padding, ceil_mode = [data.draw(st.integers(0, each // 2)) for each in size], data.draw(st.booleans())
    x = target.make(2, 3, data.draw(st.integers(9, 12)), data.draw(st.integers(9, 16)))
    x = x.contiguous(memory_format=torch.channels_last) if data.draw(st.booleans()) else x
    if data.draw(st.booleans()):
        target.check(extras.max_pool2d, x - 5, size, stride, padding, data.draw(st.integers(1, 2)), ceil_mode)
    else:
        target.check(extras.avg_pool2d, x, size, stride, padding, ceil_mode, data.draw(st.booleans()))


@on_triton(opencl=True)
@pytest.mark.parametrize("function", [extras.max_pool2d, extras.avg_pool2d], ids=["max", "avg"])
def test_a_nan_reaches_its_windows_and_no_other(target, function):
    x = target.make(1, 1, 8, 16)
    x[0, 0, 2, 4] = torch.nan
    assert target.check(function, x, 3, 2, 1).isnan().nonzero().tolist() == [[0, 0, 1, 2]]


@on_triton((torch.float32,))
def test_statistics_can_be_fed_back_in_a_training_loop(target):
    mean, var, weight = target.full((2,), 0), target.full((2,), 1), target.make(2).requires_grad_()
    for _ in range(2):
        normed, mean, var = target.run(extras.batch_norm, target.make(4, 2), mean, var, weight, training=True)
        normed.square().sum().backward()
    assert not (mean.requires_grad or var.requires_grad)
    torch.testing.assert_close(weight.grad, 16 * weight.detach(), rtol=1e-2, atol=0)
