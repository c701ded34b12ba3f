"""The backward kernels, against fp64."""

import pytest
import torch

from fused_vendor.core.op import OPS
from fused_vendor.ops.rowwise import RowOp
from fused_vendor.runtime import torch_ops
from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools.accuracy import as_tuple
from tests.support import on_row_targets, sample_names, sample_of

ROW_OPS = [op for op in OPS.values() if isinstance(op, RowOp)]
SAMPLES = [
    pytest.param(op, name, id=f"{op.name}-{name}")
    for op in ROW_OPS
    for name in sample_names(op)
    if name != "wide"
]


def gradients(function, tensors, seeds, widen=False):
    def leaf(tensor):
        if tensor is None or not tensor.is_floating_point():
            return tensor
        return (tensor.double() if widen else tensor).detach().requires_grad_()

    leaves = list(map(leaf, tensors))
    results = as_tuple(function(*leaves))
    torch.autograd.backward(
        results, [seed.to(result.dtype) for seed, result in zip(seeds, results, strict=False)]
    )
    return [each.grad for each in leaves if each is not None and each.requires_grad]


@on_row_targets(backends=["triton"])
@pytest.mark.parametrize(("op", "name"), SAMPLES)
def test_sample(target, op, name, monkeypatch):
    monkeypatch.delattr(torch_ops, "_gradients")  # so that only a kernel can answer
    sample = sample_of(op, name, target.make)
    tensors, options = bind(op, *sample.args, **sample.kwargs)
    seeds = [target.make(*tensors[0].shape) for _ in range(2)]
    registered = getattr(torch.ops.fused_vendor, op.name)
    ours = gradients(lambda *leaves: registered(*leaves, *options, target.backend, None), tensors, seeds)
    exact = gradients(lambda *leaves: op.reference(*leaves, *options), tensors, seeds, widen=True)
    tolerance = 1e-5 if target.dtype == torch.float32 else 2 * torch.finfo(target.dtype).eps
    for got, wanted in zip(ours, exact, strict=True):
        assert (got - wanted).norm() <= tolerance * wanted.norm()


@on_row_targets((torch.float32,), ["triton"])
@pytest.mark.parametrize("op", ROW_OPS, ids=lambda op: op.name)
def test_opcheck_through_the_kernels(target, op):
    sample = next(op.samples(target.make))
    tensors, options = bind(op, *sample.args, **sample.kwargs)
    leaves = [None if each is None else each.detach().clone().requires_grad_() for each in tensors]
    outcomes = torch.library.opcheck(
        getattr(torch.ops.fused_vendor, op.name), (*leaves, *options, "triton", None)
    )
    assert set(outcomes.values()) == {"SUCCESS"}


@on_row_targets((torch.float32,), ["triton"])
def test_second_derivatives(target):
    x, outcomes = target.make(4, 16).requires_grad_(), []
    for backend in (target.backend, "torch"):
        result = OPS["layer_norm"].function(x, activation="silu", backend=backend)
        (first,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
        outcomes.append(torch.autograd.grad(first.square().sum(), x))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
