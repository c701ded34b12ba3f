"""Builds calls of the three attention ops, and judges their results by the oracle."""

import itertools

import pytest
import torch

import fused_vendor as fv
from fused_vendor.core.op import OPS
from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools.accuracy import Yardstick
from tests.attention import oracle
from tests.support import GPU, Target, targets

KERNELS = [each.backend for each in OPS["paged_attention"].implementations]
both_layouts = pytest.mark.parametrize("page", [None, 16], ids=["varlen", "paged"])


def on_kernels(dtypes=(torch.bfloat16,), **options):
    return pytest.mark.parametrize("target", targets(KERNELS, dtypes, **options))


def on_every_backend(dtypes=(torch.bfloat16,), interpreted=True):
    in_torch = [pytest.param(t := Target("torch", "cpu", torch.float32), id=str(t))]
    in_torch += [pytest.param(t := Target("torch", GPU, dtypes[0]), id=str(t), marks=pytest.mark.gpu)]
    return pytest.mark.parametrize("target", [*targets(KERNELS, dtypes, interpreted=interpreted), *in_torch])


def ints(target, values):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


def offsets(target, lengths, first=0):
    return ints(target, [*itertools.accumulate(lengths, initial=first)])


def in_pages(target, rows, keys, page, table):
    """A cache of those packed rows. Every other slot holds NaN."""
    cache = target.full((table.numel() + 1, page, *rows.shape[1:]), torch.nan)
    for pages, own in zip(table, rows.split(keys), strict=True):
        at = torch.arange(len(own), device=target.device)
        cache[pages[at // page], at % page] = own
    return cache


def pack(target, q, k, v, queries, keys, page=None):
    """The op and its arguments, from packed rows and the lengths. With a page size, pages are shuffled."""
    if page is None:
        bounds = offsets(target, queries), offsets(target, keys)
        return fv.varlen_attention, [q, k, v, *bounds, max(queries), max(keys)]
    columns = max(keys) // page + 1
    table = torch.randperm(len(keys) * columns, device=target.device).view(-1, columns).int() + 1
    caches = [in_pages(target, each, keys, page, table) for each in (k, v)]
    return fv.paged_attention, [q, *caches, table, offsets(target, queries), ints(target, keys), max(queries)]


def packed_call(target, queries, keys, page=None, heads=2, k_heads=1, width=64):
    k, v = target.make(2, sum(keys), k_heads, width)
    return pack(target, target.make(sum(queries), heads, width), k, v, queries, keys, page)


def judge(target, result, function, *args, **kwargs):
    """Holds a result to the accuracy guarantee. The op's reference sets the limits, so it is judged too."""
    op, exact = OPS[function.__name__], oracle.of(function, *args, **kwargs)
    yardstick = Yardstick(exact, op.reference(*sum(bind(op, *args, **kwargs), ())), target.dtype)
    assert yardstick.eager.norm <= max(torch.finfo(target.dtype).eps, 1e-5)
    violation = yardstick.violation(result, slack=2 if target.backend == "torch" else 1)
    assert violation is None, violation
    assert not result[exact.eq(0).all(-1)].any()


def check(target, function, *args, **kwargs):
    result = target.run(function, *args, **kwargs)
    judge(target, result, function, *args, **kwargs)
    return result
