"""Every sample of every op, on each of its back ends, against fp64."""

import pytest
import torch

from fused_vendor.core.op import OPS
from tests.support import GPU, sample_names, sample_of, targets

GEMM_OPS = ("linear", "gated_linear", "mlp", "matmul", "einsum", "moe")
ATTENTION_OPS = ("attention", "varlen_attention", "paged_attention")
WITH_A_FLOAT_MASK = ("additive", "no_heads")  # native attention declines these
# The native GEMM takes only these, which are one matrix product.
UNBATCHED = {"matmul": ("matrices", "dot", "vector_last"), "einsum": ("projection", "merged")}


def cases():
    for op in OPS.values():
        backends = [implementation.backend for implementation in op.implementations]
        declines_fp32 = ("native", "cutlass") if op.name in GEMM_OPS + ATTENTION_OPS else ()
        for target in targets(backends, without_fp32=declines_fp32):
            small = target.values[0].dtype == torch.bfloat16
            marks = [*target.marks, *[pytest.mark.sanitize] * small]
            names = UNBATCHED.get(op.name) if target.values[0].backend == "native" else None
            if op.name == "attention" and target.values[0].backend == "native":
                names = [name for name in sample_names(op) if name not in WITH_A_FLOAT_MASK]
            for name in names or sample_names(op):
                yield pytest.param(op, name, *target.values, id=f"{op.name}-{name}-{target.id}", marks=marks)


@pytest.mark.parametrize(("op", "name", "target"), list(cases()))
def test_sample(op, name, target, record_property):
    if target.device == GPU or target.backend == "opencl":
        record_property("runs", (op.name, target.backend))
    sample = sample_of(op, name, target.make)
    target.check(op.function, *sample.args, **sample.kwargs)
