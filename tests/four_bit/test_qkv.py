"""The q/k/v launch on 4-bit weights."""

import pytest
import torch

from fused_vendor.core.device import facts_of
from fused_vendor.core.formats import FORMATS
from fused_vendor.ops.qkv import QKV_LINEAR, QKV_LINEAR_INTO_CACHE, Arguments
from fused_vendor.runtime import plan_cache
from fused_vendor.tools import accuracy
from tests.four_bit.support import ACT_ORDER, INT4, MXFP4, of_kinds, on_triton
from tests.four_bit.test_kernels import every_code
from tests.support import GPU, Target, sample_of
from tests.test_private_ops import check, with_caches


def call_of(x, weights, *options, **steps):
    """The op and its arguments."""
    format = FORMATS[weights[0].format]
    op = (QKV_LINEAR_INTO_CACHE if "position" in steps else QKV_LINEAR).of(format)
    parts = [[getattr(each, kind) for kind in format.kinds] for each in weights]
    given = Arguments(x, *[each.data for each in weights], **steps).with_parts(format, parts)
    return op, (*op.tensors(given), *options, None)


@on_triton
@of_kinds(ACT_ORDER, MXFP4)
def test_every_code_is_exact_in_every_configuration(target, kind):
    weights, values = zip(*[every_code(kind, target, 32) for _ in range(3)], strict=True)
    op, arguments = call_of(torch.eye(32, dtype=target.dtype, device=target.device), weights, 0, 0.0, False)
    problem = op.describe(facts_of(arguments[0].device), arguments[:-4], arguments[-4:])
    for config in op.implementation("triton").configs(problem):
        results = op.call(*arguments, backend="triton", config=config)
        assert all(torch.equal(result, each.T) for result, each in zip(results, values, strict=True)), config


def steps_of(target, batch, length, size, position, slots=12):
    steps = {"q_norm": target.make(size), "k_norm": target.make(size), "k_bias": target.make(size)}
    steps |= {"cos": target.make(1, length, size), "sin": target.make(batch, length, size)}
    if position is not None:
        k_cache, v_cache = target.make(2, batch, slots, 1, size).transpose(2, 3)
        steps |= {"k_cache": k_cache, "v_cache": v_cache, "position": position.to(target.device)}
    return steps


@on_triton
@pytest.mark.parametrize(
    ("kind", "size", "interleaved", "position"),
    [
        (INT4, 128, False, None),
        (ACT_ORDER, 32, True, lambda length: torch.tensor(4)),
        (MXFP4, 64, False, lambda length: torch.arange(length) * 5 % 12),
    ],
    ids=["rotary", "first_slot", "slots"],
)
@pytest.mark.usefixtures("cold_plans")
def test_the_steps_are_those_of_16_bit_weights_at_each_length(
    target, kind, size, interleaved, position, monkeypatch
):
    weights, values = zip(*[kind.random(target, heads * size, 64) for heads in (2, 1, 1)], strict=True)
    for length in (4, 3):
        x, steps = (
            target.make(2, length, 64),
            steps_of(target, 2, length, size, position and position(length)),
        )
        op, arguments = call_of(x, weights, size, 1e-6, interleaved, **steps)
        plain = QKV_LINEAR_INTO_CACHE if position else QKV_LINEAR
        wide = (*plain.tensors(Arguments(x, *values, **steps)), *arguments[-4:])
        exact = accuracy.in_fp64(with_caches(plain, plain.reference), wide)
        results = with_caches(op, lambda *given, op=op: op.call(*given, backend="triton"))(*arguments)
        for each in zip(exact, with_caches(op, op.reference)(*arguments), results, strict=True):
            assert not accuracy.Yardstick(*each[:2], target.dtype).violation(each[2])
            torch.testing.assert_close(each[1].double(), each[0], rtol=0.05, atol=0.1)
        monkeypatch.setattr(plan_cache, "make_plan", None)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("format", ["int4", "mxfp4"])
@pytest.mark.parametrize("name", ["plain", "halves", "interleaved"])
def test_the_samples_in_every_configuration(format, name):
    target = Target("triton", GPU, torch.bfloat16)
    for plain in (QKV_LINEAR, QKV_LINEAR_INTO_CACHE)[: 1 + (name != "plain")]:
        op = plain.in_format[format]
        check(target, op, sample_of(op, name, target.make).args)
