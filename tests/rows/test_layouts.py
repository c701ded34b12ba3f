"""Shapes, strides and alignments, for every row op."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import fused_vendor as fv
from fused_vendor.core.op import OPS
from fused_vendor.ops.rowwise import RowOp
from fused_vendor.tools.accuracy import as_tuple
from tests.support import RESTRIDES, shifted, targets

ROW_OPS = [op for op in OPS.values() if isinstance(op, RowOp)]


def on_every_op(dtypes=(torch.bfloat16,), **options):
    params = [
        pytest.param(op, *target.values, id=f"{op.name}-{target.id}", marks=target.marks)
        for op in ROW_OPS
        for target in targets([each.backend for each in op.implementations], dtypes, **options)
    ]
    return pytest.mark.parametrize(("op", "target"), params)


def operands(op, target, *shape):
    def make(name):
        values = target.make(*shape[-1:] if name in ("weight", "bias") else shape)
        return values > -0.5 if name == "mask" else values

    return {name: make(name) for name in op.tensor_names}


def options(op):
    return {"activation": "gelu"} if op.name == "bias_act" else {}


@on_every_op()
def test_every_small_width(op, target):
    for width in [*range(1, 131, 9 if target.device == "cpu" else 1), 769, 3584]:
        target.check(op.function, **operands(op, target, 19, width), **options(op))


@on_every_op((torch.bfloat16, torch.float32))
@pytest.mark.parametrize("width", [16384, 65537, 262144])
def test_wide_rows(op, target, width):
    target.check(op.function, **operands(op, target, 3, width), **options(op))


@on_every_op()
@pytest.mark.sanitize
def test_every_config(op, target):
    tensors = operands(op, target, 5, 2500)
    for config in target.configs(op.function, **tensors, **options(op)):
        target.check(op.function, **tensors, **options(op), config=config)


@on_every_op()
def test_one_operand_starts_inside_its_buffer(op, target):
    tensors = operands(op, target, 9, 256)
    target.check(op.function, **tensors, **options(op))
    for name, tensor in tensors.items():
        for elements in (1, 2, 4):
            target.check(op.function, **tensors | {name: shifted(tensor, elements)}, **options(op))


@on_every_op()
def test_any_strides_take_one_launch(op, target):
    tensors = operands(op, target, 3, 4, 5, 48)
    for name, tensor in tensors.items():
        for restride in RESTRIDES.values():
            arguments = tensors | {name: restride(tensor)} | options(op)
            target.check(op.function, **arguments)
            assert fv.explain(op.function, **arguments, backend=target.backend).meta["launches"] == 1


@on_every_op()
def test_a_lazily_negated_view(op, target):
    tensors = operands(op, target, 9, 64)
    target.check(op.function, **tensors, **options(op))
    target.check(op.function, **tensors | {"x": torch._neg_view(tensors["x"])}, **options(op))


@on_every_op()
@pytest.mark.parametrize("shape", [(0, 8), (4, 0), (2, 0, 8)], ids=str)
def test_empty_input(op, target, shape):
    results = target.run(op.function, **operands(op, target, *shape), **options(op))
    assert all(result.shape == shape for result in as_tuple(results))


@on_every_op(interpreted=False)
def test_more_than_65535_batches_and_heads(op, target):
    for shape in [(70000, 2, 16), (2, 70000, 16)]:
        tensors = operands(op, target, *shape)
        tensors |= {name: tensors[name][:, :1] for name in ("mask", "residual") if name in tensors}
        target.check(op.function, **tensors, **options(op))


@on_every_op(interpreted=False)
@pytest.mark.large
@pytest.mark.parametrize("shape", [(524304, 4096), (2**23 + 16, 256)], ids=str)
def test_over_two_billion_elements(op, target, shape):
    x = torch.randn(shape, device=target.device, dtype=target.dtype)

    def last_rows(x):
        full = {"x": x, "residual": x, "mask": x > 0}
        results = target.run(op.function, **{n: full[n] for n in op.tensor_names if n in full}, **options(op))
        return [result[-16:].clone() for result in as_tuple(results)]

    torch.testing.assert_close(last_rows(x), last_rows(x[-16:]), rtol=0, atol=0)


@on_every_op((torch.float16,))
@hypothesis.settings(derandomize=True, deadline=None, max_examples=12, database=None)
@hypothesis.given(data=st.data())
def test_random_shapes_and_strides(op, target, data):
    shape = [*data.draw(st.lists(st.integers(1, 5), max_size=3)), data.draw(st.integers(2, 1500))]
    tensors = operands(op, target, *shape)
    for name in sorted({"mask", "residual"} & set(tensors)):
        kept = [slice(None if data.draw(st.booleans()) else 1) for _ in shape]
        tensors[name] = tensors[name][tuple(kept)]
    kinds = st.sampled_from(sorted(set(RESTRIDES) - {"expanded"}))
    target.check(
        op.function, **{n: RESTRIDES[data.draw(kinds)](t) for n, t in tensors.items()}, **options(op)
    )
