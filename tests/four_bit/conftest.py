import numpy as np
import pytest
import torch

from fused_vendor.core.device import missing_gpu


@pytest.fixture
def bfloat16_interpreted(monkeypatch):
    """Triton's interpreter takes a bfloat16's bits for an integer. With this it computes with its value."""
    if not missing_gpu():
        pytest.skip("the GPU's own tests cover bfloat16")
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder as Builder
    from triton.runtime.interpreter import TensorHandle

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounded(handle):
        narrow = torch.tensor(handle.data.astype(np.float32)).bfloat16()
        return TensorHandle(narrow.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)

    def binary_op(self, left, right, op, own=Builder.binary_op):
        result = own(self, widened(left), widened(right), op)
        return rounded(result) if left.dtype.scalar == tl.bfloat16 else result

    def cast_impl(self, source, to, own=Builder.cast_impl):
        return rounded(widened(source)) if to.scalar == tl.bfloat16 else own(self, widened(source), to)

    def create_dot(self, left, right, *others, own=Builder.create_dot):
        return own(self, widened(left), widened(right), *others)

    for each in (binary_op, cast_impl, create_dot):
        monkeypatch.setattr(Builder, each.__name__, each)
