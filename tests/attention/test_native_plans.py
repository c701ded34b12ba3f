"""What the host decides for the native attention kernels. Nothing here compiles or launches."""

import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import fused_vendor as fv
from fused_vendor import build
from fused_vendor.backends.native.attention_params import Params
from fused_vendor.cli.build import specs_for
from fused_vendor.core.layouts import Output
from fused_vendor.core.op import OPS, Sample
from fused_vendor.policy.backends import preferred
from fused_vendor.runtime import plan_cache, planning, usage
from fused_vendor.tools.workloads import problem_of
from tests.new_lengths.calls import plans_made, random_sizes
from tests.support import H100

pytestmark = pytest.mark.usefixtures("cold_plans")


def make(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return make(*shape, dtype=torch.int32)


class Launcher(SimpleNamespace):
    def __call__(self, *given):
        self.launches.append((self.spec, self.params, self.shapes))
        outputs = map(Output, self.shapes, self.dtypes, (self.order or None, None))
        results = [make(0, dtype=each.dtype).new_empty_strided(each.shape, each.strides) for each in outputs]
        return results[0] if len(results) == 1 else tuple(results)


@pytest.fixture
def launches(monkeypatch):
    """The library, the params and the outputs' shapes of each launch that an H100 would get."""
    found = []

    def launcher(spec, params, *, outputs, order, **_):
        shapes, dtypes = zip(*outputs.values(), strict=True)
        return Launcher(
            launches=found, spec=spec, params=bytes(params), shapes=shapes, dtypes=dtypes, order=order
        )

    def refitted(run, params, shapes):
        return Launcher(**vars(run) | {"params": params, "shapes": shapes})

    for module in (planning, plan_cache):
        monkeypatch.setattr(module, "facts_of", lambda _: H100)
    monkeypatch.setattr(usage, "_records", {})
    monkeypatch.setattr(build, "missing_tool", lambda needs=(): None)
    monkeypatch.setattr(build, "launcher", launcher)
    monkeypatch.setattr(build, "refitted", refitted)
    return found


def dense(batch, queries, keys, mask=None, width=64):
    q, cache = make(batch, queries, 8, width).transpose(1, 2), make(batch, 2, 2200, width)
    return fv.attention, q, cache[:, :, :keys], cache[:, :, :keys], mask


def varlen(batch, queries, keys, width=64):
    q, k = make(batch * queries, 8, width), make(batch * keys, 2, width)
    return fv.varlen_attention, q, k, k, ints(batch + 1), ints(batch + 1), queries, keys


def paged(batch, queries, keys, width=64):
    q, (k, v) = make(batch * queries, 8, width), make(99, 2, 16, 2, width).unbind(1)
    return fv.paged_attention, q, k, v, ints(batch, -(-keys // 16)), ints(batch + 1), ints(batch), queries


CALLS = {
    "dense": dense,
    "padded": lambda b, q, k: dense(b, q, k, make(b, 1, 1, k, dtype=torch.bool)),
    "masked": lambda b, q, k: dense(b, q, k, make(b, 8, q, k, dtype=torch.bool)),
    "varlen": varlen,
    "paged": paged,
}


def lengths(count):
    rng = random.Random(0)
    return [(b, rng.choice([1, rng.randint(1, 20), keys]), keys) for b, keys in random_sizes(count)]


def without_unused_strides(launch):
    """A dimension of one element may have any stride."""
    spec, data, shapes = launch
    params = Params.from_buffer_copy(data)
    if "dense" in spec.name:
        for tensor, rows in (
            (params.q, params.query_rows),
            (params.k, params.key_rows),
            (params.v, params.key_rows),
        ):
            tensor.strides[0] *= params.sequences > 1
            tensor.strides[1] *= rows > 1
    return spec, bytes(params), data[len(bytes(params)) :], shapes


@pytest.mark.parametrize("name", CALLS)
def test_a_resized_launch_is_the_one_that_planning_gives(launches, name):
    def outcome(size):
        launches.clear()
        result = fv.explain(*CALLS[name](*size), backend="native")
        layout = result.output.shape, result.output.stride()
        return replace(result, output=layout), [*map(without_unused_strides, launches)]

    sizes = lengths(120)
    resized = [*map(outcome, sizes)]
    assert plans_made() < (70 if name == "varlen" else 25)  # each pair of rounded hints is planned
    for size, expected in zip(sizes, resized, strict=True):
        plan_cache.forget_plans()
        assert outcome(size) == expected, size


@pytest.mark.parametrize(("width", "keys"), [(64, 128), (256, 80)])
def test_building_ahead_covers_a_shared_mask(width, keys):
    names = {spec.name for spec in specs_for("native", torch.bfloat16, H100, [], [width])}
    assert f"native_mask_summary_{keys}" in names


def test_building_ahead_covers_every_length(launches):
    for call, width in itertools.product((dense, varlen, paged), (64, 72, 96, 128, 256)):
        for size in lengths(12):
            fv.explain(*call(*size, width=width), backend="native")
    for size in lengths(12):
        fv.explain(*CALLS["padded"](*size), backend="native")
    assert {spec for spec, _, _ in launches} <= set(
        specs_for("native", torch.bfloat16, H100, [], (64, 72, 96, 128, 256))
    )


@pytest.mark.parametrize(
    ("call", "config"),
    [
        (dense(2, 1, 900), "decode_16_w4_s3"),
        (dense(2, 8, 900), "decode_32_w4_s3"),
        (dense(2, 17, 900), "prefill_192x128"),
        (paged(2, 4, 900), "decode_16_w4_s3"),
        (paged(1, 300, 900), "prefill_192x128"),
        (paged(2, 300, 900), "decode_16_w4_s3+prefill_192x128"),
        (varlen(2, 300, 900), "prefill_192x128"),
        (varlen(2, 300, 9000), "decode_16_w4_s3+prefill_192x128"),
    ],
)
def test_each_sequence_and_the_padding_belong_to_one_kernel(launches, call, config):
    assert fv.explain(*call, backend="native").meta["config"] == config
    params = [Params.from_buffer_copy(each) for _, each, _ in launches]
    alone = [2**31 - 1] if config.startswith("decode") else [0]
    assert [each.few_queries for each in params] == ([16, 16] if "+" in config else alone)
    assert sum(each.clears_padding for each in params) == 1


def _changed(call, **arguments):
    return [arguments.get(name, each) for name, each in zip(["op", *"qkv", *[""] * 4], call, strict=False)]


@pytest.mark.parametrize(
    ("reason", "call", "options"),
    [
        ("unsupported_dtype", (fv.attention, *[make(1, 1, 4, 64, dtype=torch.float32)] * 3), {}),
        ("too_wide", paged(1, 1, 50, width=264), {}),
        ("unsupported_shape", varlen(1, 1, 50, width=20), {}),
        ("unsupported_shape", _changed(dense(1, 1, 50), v=make(1, 2, 50, 32)), {}),
        ("unaligned", _changed(paged(2, 1, 50), q=make(2, 8, 68)[..., :64]), {}),
        ("unsupported_operand", dense(1, 1, 50, make(50)), {}),
        ("unsupported_operand", dense(1, 50, 50), {"scale": -1.0}),
        ("unsupported_operand", paged(1, 50, 50), {"softcap": 1e4}),
        ("unsupported_broadcast", _changed(dense(2, 50, 50), k=make(1, 2, 50, 64), v=make(1, 2, 50, 64)), {}),
        ("empty_reduction", dense(1, 1, 0), {}),
        ("empty_reduction", paged(1, 1, 0), {}),
        ("too_large", paged(1, 1, 2**29), {}),
        ("too_large", (fv.attention, make(1, 8, 1, 64), *[make(1, 2, 2**29, 64)] * 2, make(2**29) > 0), {}),
    ],
)
def test_a_call_that_it_cannot_take_is_refused_with_a_reason(launches, reason, call, options):
    for name in CALLS:
        fv.explain(*CALLS[name](1, 1, 50), backend="native")  # whose plan must not be resized for it
    with pytest.raises(fv.BackendError) as caught:
        fv.explain(*call, **options, backend="native")
    assert caught.value.reason == reason


@pytest.mark.parametrize("name", CALLS)
def test_auto_prefers_them_at_every_size(name):
    for size in lengths(10):
        function, *arguments = CALLS[name](*size)
        op = OPS[function.__name__]
        assert preferred(op, problem_of(op, Sample("", arguments), H100))[0] == "native"
