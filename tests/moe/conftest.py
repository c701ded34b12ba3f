import pytest
import torch

from fused_vendor.backends.triton import launch
from fused_vendor.runtime import plan_cache


@pytest.fixture
def poisoned(monkeypatch):
    """All that a kernel is given to write starts as NaN, or as an index far out of bounds."""
    real = launch._allocator

    def allocator(device):
        def allocate(shape, strides, dtype):
            return real(device)(shape, strides, dtype).fill_(torch.nan if dtype.is_floating_point else 2**30)

        return allocate

    monkeypatch.setattr(launch, "_allocator", allocator)
    plan_cache.forget_plans()
    yield
    plan_cache.forget_plans()
