"""Operands whose rows lie gigabytes apart, where a library's 32-bit offsets overflow."""

import pytest
import torch

import fused_vendor as fv
from fused_vendor.core.layouts import is_scattered, packed
from fused_vendor.core.op import OPS
from fused_vendor.runtime.dispatch import bind
from tests.support import GEMM_BACKENDS, GPU, Target, sample_names, sample_of, with_tensors


def on_gpu(test):
    return pytest.mark.gpu(pytest.mark.large(test))


def spread(tensor, dim, stride):
    """An equal tensor with this stride along `dim`."""
    strides = [*torch.empty_like(tensor.select(dim, 0), memory_format=torch.contiguous_format).stride()]
    strides.insert(dim, stride)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def test_only_thinly_spread_tensors_count_as_scattered():
    assert is_scattered((2, 64), (2**30 + 8, 1), torch.bfloat16)
    assert is_scattered((200, 64), (2**23, 1), torch.bfloat16)
    assert is_scattered((1, 64), (2**31, 1), torch.bfloat16)
    assert not is_scattered((2, 64), (2**28, 1), torch.bfloat16)
    assert not is_scattered((524304, 4096), (3 * 4096, 1), torch.bfloat16)


def test_a_packed_copy_keeps_the_order_and_the_broadcast():
    tensor = torch.randn(5, 1, 40, 6)[:, :, ::8].permute(0, 1, 3, 2).expand(5, 3, 6, 5)
    assert torch.equal(packed(tensor), tensor)
    assert packed(tensor).stride() == (30, 0, 1, 6)


@on_gpu
@pytest.mark.parametrize("backend", [*GEMM_BACKENDS, "torch", "auto"])
@pytest.mark.parametrize(
    ("rows", "stride"), [(2, 2**30 + 8), (2, 2**30 + 1), (2, 2**31 + 8), (136, 2**24 + 8)]
)
def test_each_matrix_of_a_gemm(backend, rows, stride):
    def trits(*shape):
        return torch.randint(-1, 2, shape, device=GPU).bfloat16()

    for name in ("x", "weight", "residual", "out"):
        m, n = (8, rows) if name == "weight" else (rows, 72)
        tensors = {"x": trits(m, 64), "weight": trits(n, 64), "bias": trits(n), "residual": trits(m, n)}
        expected = fv.linear(**tensors, backend="torch")
        tensors["out"] = torch.full_like(expected, torch.nan)
        tensors[name] = spread(tensors[name], 0, stride)
        try:
            assert torch.equal(fv.linear(**tensors, backend=backend), expected), name
        except fv.BackendError as error:
            assert backend in ("native", "cutlass") and error.reason == "unaligned" and (stride % 8 or n % 8)


@on_gpu
@pytest.mark.parametrize("backend", ["triton", "torch", "auto"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("dim", range(3))
def test_each_dimension_of_attention(backend, dtype, dim):
    operands = [
        *Target(backend, GPU, dtype).make(3, 2, 2, 2, 64),
        torch.ones(2, 2, 2, 2, device=GPU).tril() > 0,
    ]
    for count in (3, 4):
        expected = OPS["attention"].reference(
            *[each.double() for each in operands[:3]], None, None, count == 4, None
        )
        for position in range(count):
            given = operands[:count]
            given[position] = spread(given[position], dim, 2**31 + 64)
            result = fv.attention(*given, backend=backend)
            torch.testing.assert_close(result.double(), expected, rtol=0, atol=4 * 2**-8)


@on_gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("op", OPS.values(), ids=lambda op: op.name)
def test_the_first_operand_of_every_op(op, backend):
    target = Target(backend, GPU, torch.bfloat16)
    sample = sample_of(op, sample_names(op)[0], target.make)
    expected = target.run(op.function, *sample.args, **sample.kwargs)
    x = bind(op, *sample.args, **sample.kwargs)[0][0]
    for dim in (dim for dim in range(x.dim() - 1) if x.shape[dim] > 1):
        far = spread(x, dim, 16 * (2**27 // (x.shape[dim] - 1) + 1))
        args, kwargs = with_tensors(sample, lambda tensor, far=far: far if tensor is x else tensor)
        result = target.run(op.function, *args, **kwargs)
        torch.testing.assert_close(result, expected, rtol=2**-7, atol=2**-7)


@on_gpu
def test_our_own_kernel_copies_nothing(cold_plans):
    q, k = Target("triton", GPU, torch.bfloat16).make(2, 2, 2, 64, 64)
    k = spread(k, 0, 2**30)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    fv.attention(q, k, k, backend="triton")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
