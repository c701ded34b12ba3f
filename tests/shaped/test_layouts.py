"""Strides, alignments, empty and huge inputs, for attention and the extras."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fused_vendor as fv
from fused_vendor import extras
from fused_vendor.core.op import OPS
from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools import accuracy
from tests.support import (
    RESTRIDES,
    SHAPED_OPS,
    assert_same_strides,
    on_triton,
    shifted,
    targets,
    with_tensors,
)

every_op = pytest.mark.parametrize("op", [OPS[name] for name in SHAPED_OPS], ids=SHAPED_OPS)


def tensors_of(sample):
    return [each for each in tree_leaves((sample.args, sample.kwargs)) if isinstance(each, torch.Tensor)]


def fullest_sample(op, target):
    return max(op.samples(target.make), key=lambda sample: len(tensors_of(sample)))


def restrided(sample, restride):
    return with_tensors(sample, lambda t: RESTRIDES[restride](t) if t.dim() else t)


@pytest.mark.parametrize(
    ("op", "target"),
    [
        pytest.param(OPS[name], *target.values, id=f"{name}-{target.id}", marks=target.marks)
        for name in SHAPED_OPS
        for target in targets(["triton"], [torch.bfloat16], opencl=bool(OPS[name].implementation("opencl")))
    ],
)
@pytest.mark.parametrize("restride", ["transposed", "odd_rows", "stepped", "expanded"])
def test_every_operand_is_strided(target, op, restride):
    args, kwargs = restrided(fullest_sample(op, target), restride)
    target.check(op.function, *args, **kwargs)


@on_triton(interpreted=False)
@every_op
def test_one_operand_starts_inside_its_buffer(target, op):
    sample = fullest_sample(op, target)
    target.check(op.function, *sample.args, **sample.kwargs)
    first, *others = tensors_of(sample)
    for moved, elements in [(first, 1), (first, 2), (first, 4), *[(each, 1) for each in others]]:
        args, kwargs = with_tensors(sample, lambda t, m=moved, n=elements: shifted(t, n) if t is m else t)
        target.check(op.function, *args, **kwargs)


@on_triton((torch.bfloat16, torch.float32))
@every_op
@pytest.mark.parametrize("restride", ["dense", "transposed", "shifted"])
def test_the_torch_back_end_computes_the_same(target, op, restride):
    """torch's fused operators did not sign our contract, so they get a peer's slack."""
    for sample in op.samples(target.make):
        args, kwargs = restrided(sample, restride)
        arguments = sum(bind(op, *args, **kwargs), ())
        results = op.function(*args, **kwargs, backend="torch")
        assert_same_strides(results, op.reference(*arguments))
        pairs = zip(accuracy.yardsticks(op.reference, arguments), accuracy.as_tuple(results), strict=True)
        assert not any(yardstick.violation(result, slack=2) for yardstick, result in pairs), sample.name


@on_triton(opencl=True)
def test_empty_inputs(target):
    make, ids = target.make, torch.zeros(2, 0, dtype=torch.long, device=target.device)
    maps = [make(2, 3, 8, 8), make(2, 3, 8, 8), make(2, 1, 8, 8), make(2, 1, 8, 8)]
    for function, *arguments in [
        (fv.attention, make(0, 2, 4, 16), make(0, 2, 4, 16), make(0, 2, 4, 16)),
        (fv.attention, make(2, 2, 0, 16), make(2, 2, 4, 16), make(2, 2, 4, 16)),
        (fv.attention, make(2, 2, 4, 16), make(2, 2, 0, 16), make(2, 2, 0, 16)),
        (fv.attention, make(2, 4, 0), make(2, 5, 0), make(2, 5, 16)),
        (extras.matmul, make(3, 0, 8), make(8, 4)),
        (extras.bmm, make(3, 4, 0), make(3, 0, 5)),
        (extras.einsum, "ijl,jlk->ik", make(4, 3, 0), make(3, 0, 5)),
        (extras.conv2d, make(0, 3, 8, 8), make(4, 3, 3, 3)),
        (extras.batch_norm, make(0, 3, 8), make(3), make(3).abs()),
        (extras.max_pool2d, make(0, 3, 8, 8), 2),
        (extras.rnn_cell, make(0, 8), make(0, 4), make(4, 8), make(4, 4)),
        (extras.lstm_cell, make(3, 0), (make(3, 4), make(3, 4)), make(16, 0), make(16, 4)),
        (extras.tile_pack, maps[0], ids, 4),
        (extras.tile_unpack, maps[0], make(2, 0, 3, 4, 4), ids, ids),
        (extras.pack_op_unpack, maps[0], ids, 4),
        (extras.gather_gate_scatter, *maps, ids, 4),
        (extras.ssm_scan, make(2, 0, 8), 0.5),
    ]:
        if OPS[function.__name__].implementation(target.backend):
            target.check(function, *arguments)


@on_triton(interpreted=False)
def test_more_than_65535_batches(target):
    make, many = target.make, 70000
    ids = torch.randint(4, (many, 1), device=target.device)
    for function, *arguments in [
        (fv.attention, make(many, 1, 3, 16), make(many, 1, 5, 16), make(many, 1, 5, 16)),
        (fv.attention, make(1, many, 3, 16), make(1, many, 5, 16), make(1, many, 5, 16)),
        (extras.bmm, make(many, 3, 8), make(many, 8, 5)),
        (extras.conv1d, make(many, 2, 5), make(3, 2, 3)),
        (extras.avg_pool2d, make(many, 2, 4, 4), 2),
        (extras.tile_pack, make(many, 2, 4, 4), ids, 2),
        (extras.tile_unpack, make(many, 2, 4, 4), make(many, 1, 2, 2, 2), ids),
        (extras.pack_op_unpack, make(many, 2, 4, 4), ids, 2),
        (extras.ssm_scan, make(many, 3, 4), 0.5),
    ]:
        expected = target.check(function, *arguments)
        torch.testing.assert_close(function(*arguments), expected, rtol=2**-6, atol=2**-6)


def huge_calls(target):
    """Each takes a [B, 32, 64, 64] tensor, and treats each of its B items alone."""
    make = target.make
    weight, matrix, statistics = make(32, 32, 3, 3, scale=0.06), make(64, 64), make(32).abs() + 0.5

    def ids(x):
        return torch.arange(16, device=x.device).expand(len(x), -1)

    def tiles(x):
        return x.view(-1, 16, 32, 16, 16)

    return {
        "attention": lambda x: (x, x, x),
        "bmm": lambda x: (x.flatten(1, 2), matrix.expand(len(x), -1, -1)),
        "conv2d": lambda x: (x, weight, None, 1, 1),
        "batch_norm": lambda x: (x, statistics, statistics),
        "max_pool2d": lambda x: (x, 3, 1, 1),
        "rnn_cell": lambda x: (x.view(-1, 64), x.view(-1, 64), matrix, matrix),
        "tile_pack": lambda x: (x, ids(x), 16),
        "tile_unpack": lambda x: (x, tiles(x), ids(x)),
        "pack_op_unpack": lambda x: (x, ids(x), 16),
        "gather_gate_scatter": lambda x: (x, x.mT, x[:, :1], x[:, 1:2], ids(x), 16),
        "ssm_scan": lambda x: (x.flatten(1, 2), 0.5),
    }


@pytest.mark.large
@on_triton(interpreted=False)
def test_over_two_billion_elements(target):
    x = torch.empty(2**14 + 2, 32, 64, 64, device=target.device, dtype=target.dtype).normal_()
    for name, arguments in huge_calls(target).items():
        function = OPS[name].function
        alone = accuracy.as_tuple(target.check(function, *arguments(x[-2:])))[0]
        last = accuracy.as_tuple(target.run(function, *arguments(x)))[0][-len(alone) :].clone()
        torch.testing.assert_close(last, alone, rtol=2**-7, atol=2**-10, msg=name)
