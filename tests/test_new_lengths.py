"""A call with a new batch size or length resizes an earlier plan, and must get what planning would give."""

import copy
import functools
import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import fused_vendor as fv
from fused_vendor import build
from fused_vendor.backends.cublaslt import gemm as cublaslt
from fused_vendor.backends.triton import launch
from fused_vendor.core import torch_private
from fused_vendor.core.device import KNOWN_GPUS
from fused_vendor.core.quantized import FP8, scale_shape
from fused_vendor.runtime import plan_cache, planning, usage
from fused_vendor.runtime.tuning import store
from fused_vendor.tools import accuracy
from fused_vendor.tools.workloads import GemmWorkload, tensor_maker
from tests.support import GEMM_BACKENDS, H100, on_gemm_targets, on_row_targets, on_triton

pytestmark = pytest.mark.usefixtures("cold_plans")

HALF, FLOAT = torch.bfloat16, torch.float32


def heads(make, batch, length, count=4, width=64):
    return make(batch, length, count * width).view(batch, length, count, width).transpose(1, 2)


def qkv(make, batch, length, **sizes):
    return [heads(make, batch, length, **sizes) for _ in "qkv"]


def in_place(make, b, s, w):
    residual = make(b, s, w)
    return fv.linear, (make(b, s, w), make(w, w, scale=0.1)), {"residual": residual, "out": residual}


def linear(make, b, s, w, **keywords):
    return fv.linear, (make(b, s, w), make(w, w, scale=0.1), make(w)), keywords


def fp8(make, *shape, scheme):
    scale = make(*scale_shape(shape, scheme)).float()
    return fv.Quantized(torch.empty(shape, dtype=FP8, device=scale.device), scale)


def decode(make, b, s, mask=None):
    return fv.attention, (make(b, 8, 1, 64), *make(2, b, 2, 2100, 64)[:, :, :, :s], mask), {}


# Each makes a call from a tensor maker, a batch size, a length and a width.
LINEARS = {
    "bias": linear,
    "matrix": lambda make, b, s, w: (fv.linear, (make(b * s, w), make(w, w).T), {"activation": "gelu"}),
    "residual": lambda make, b, s, w: linear(make, b, s, w, residual=make(b, s, w), output_scale=make(w)),
    "gate": lambda make, b, s, w: linear(make, b, s, w, output_scale=make(b, 1, 6 * w)[..., w : 2 * w]),
    "positions": lambda make, b, s, w: linear(make, b, s, w, residual=make(s, w), output_scale=make(b, 1, w)),
    "out": lambda make, b, s, w: linear(make, b, s, w, out=make(b, s, 2 * w)[..., :w]),
    "in_place": in_place,
    "slice": lambda make, b, s, w: (fv.linear, (make(b, s, 3 * w)[..., w : 2 * w], make(w, w)), {}),
    "mlp": lambda make, b, s, w: (
        fv.mlp,
        (make(b, s, w), make(2 * w, w, scale=0.1), make(w, 2 * w, scale=0.1)),
        {"residual": make(b, s, w)},
    ),
}
OTHER_GEMMS = {
    "last_token": lambda make, b, s, w: (fv.linear, (make(b, s, w)[:, -1:], make(w, w), make(w)), {}),
    "gated": lambda make, b, s, w: (fv.gated_linear, (make(b, s, w), *make(2, w, w, scale=0.1)), {}),
    "odd_k": lambda make, b, s, w: (fv.linear, (make(b, s, w + 4), make(4 * w, w + 4)), {}),
    "odd_n": lambda make, b, s, w: (fv.linear, (make(b, s, w), make(w + 1, w)), {}),
}
ROWS = {
    "layer_norm": lambda make, b, s, w: (fv.layer_norm, (make(b, s, w), make(w), make(w)), {}),
    "add_rms_norm": lambda make, b, s, w: (fv.add_rms_norm, (make(b, s, w), make(b, s, w).float()), {}),
    "sliced_norm": lambda make, b, s, w: (fv.rms_norm, (make(b, s, 2 * w)[..., :w],), {}),
    "softmax": lambda make, b, s, w: (fv.masked_softmax, (make(b, 2, s, w), make(b, 2, s, w) > 0), {}),
}
OTHER_ROWS = {
    "bias_act": lambda make, b, s, w: (fv.bias_act, (make(b, s, w), make(w)), {"activation": "gelu"}),
    "wide_norm": lambda make, b, s, w: (fv.layer_norm, (make(b, s, 40 * w),), {}),
}
ATTENTIONS = {
    "views": lambda make, b, s, w: (fv.attention, qkv(make, b, s), {}),
    "causal": lambda make, b, s, w: (fv.attention, tuple(make(3, b, 2, s, 32)), {"causal": True}),
    "padded": lambda make, b, s, w: (fv.attention, (*qkv(make, b, s), make(b, 1, 1, s) > -1), {}),
    "full_mask": lambda make, b, s, w: (fv.attention, (*qkv(make, b, s), make(b, 1, s, s)), {}),
    "narrow_heads": lambda make, b, s, w: (fv.attention, tuple(make(3, b, 3, s, 40)), {}),
    "cross": lambda make, b, s, w: (fv.attention, (heads(make, b, 2 + s % 7), *qkv(make, b, s)[1:]), {}),
    "decode": lambda make, b, s, w: decode(make, b, s),
    "padded_decode": lambda make, b, s, w: decode(make, b, s, make(b, 1, 1, s) > -1),
    "biased_decode": lambda make, b, s, w: decode(make, b, s, make(8, 1, s)),
}
CALLS = LINEARS | OTHER_GEMMS | ROWS | OTHER_ROWS | ATTENTIONS
FP8_CALLS = {
    "fp8_gate": lambda make, b, s, w: (
        fv.linear,
        (make(b, s, w), fp8(make, w, w, scheme="block")),
        {"output_scale": make(b, 1, w), "residual": make(b, s, w)},
    ),
    "fp8_last_token": lambda make, b, s, w: (
        fv.linear,
        (make(b + 70, s, w)[:, -1], fp8(make, w, w, scheme="row")),
        {},
    ),
    "fp8_gated": lambda make, b, s, w: (
        fv.gated_linear,
        (fp8(make, b, s, w, scheme="tensor"), *[fp8(make, w, w, scheme="row")] * 2),
        {},
    ),
    "fp8_mlp": lambda make, b, s, w: (
        fv.mlp,
        (fp8(make, b, s, w, scheme="group"), *[fp8(make, w, w, scheme="block")] * 2),
        {},
    ),
}


def random_sizes(count, seed=0, batches=9, longest=2100):
    """Short lengths and multiples of 16 are likely, since kernels treat them specially."""
    rng = random.Random(seed)
    lengths = [
        rng.choice([rng.randint(1, 40), rng.randint(1, longest), 16 * rng.randint(1, longest // 16)])
        for _ in range(count)
    ]
    return [(rng.choice([1, rng.randint(1, batches)]), length) for length in lengths]


def plans_made():
    return sum(entry["misses"] for entry in usage.entries())


@pytest.fixture
def gpu(monkeypatch):
    """Runs all of the host's part on meta tensors, and notes the launches that a GPU would get."""
    fake = SimpleNamespace(facts=H100, launches=[], kernels=set())

    def launcher(
        spec,
        params,
        *,
        inputs,
        outputs,
        device_index,
        rows=None,
        row_stride=None,
        lengths=(),
        workspace_bytes=0,
    ):
        def run(*given):
            filled, leading = type(params).from_buffer_copy(params), given[0].shape[:-1]
            values = dict.fromkeys(lengths, leading[-1:] and leading[-1])
            steps = [step for size, step in zip(leading, given[0].stride(), strict=False) if size > 1]
            values |= {row_stride: steps[-1]} if row_stride and steps else {}
            for path, value in (values | ({rows: leading.numel()} if rows else {})).items():
                *outer, name = path.split(".")
                setattr(functools.reduce(getattr, outer, filled), name, value)
            if hasattr(filled, "sizes"):
                filled.sizes[filled.levels - 1] = 0  # row kernels do not read the outermost
            fake.launches.append((spec, bytes(filled), workspace_bytes))
            results = given[len(inputs) :] or [
                allocate([*leading, *shape[1:]] if ... in shape else shape, None, dtype)
                for shape, dtype in outputs.values()
            ]
            return results[0] if len(results) == 1 else tuple(results)

        fake.kernels.add(spec)
        return run

    def allocate(shape, strides, dtype):
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        return tensor if strides is None else torch.empty_strided(shape, strides, dtype=dtype, device="meta")

    def plain(value):
        if hasattr(value, "block_shape"):
            pairs = zip(value.shape, value.strides, strict=True)
            return [(size, stride * (size > 1)) for size, stride in pairs], value.block_shape
        return value

    def compile_kernel(call, device):
        kernel = repr((call.kernel, call.signature(), call.options))
        fake.kernels.add(kernel)

        def run(programs, arguments):
            named = dict(zip(call.function().arg_names, map(plain, arguments), strict=True))
            if call.module == "attention":
                named["strides"] = used_strides(named)
            fake.launches.append((kernel, programs, named))

        return run

    def used_strides(named):
        """Planning gives a dimension of one element the stride 0, and resizing leaves it as it is."""
        if "k_length" not in named:
            return named["strides"][1] * (named["heads"] > 1), named["strides"][2] * (named["q_length"] > 1)
        of_q = (named["batches"], named["heads"], named["q_length"], 2)
        of_k = (named["batches"], named["heads"] // named["group"], named["k_length"], 2)
        return [
            strides and [stride * (size > 1) for size, stride in zip(shape, strides, strict=True)]
            for shape, strides in zip((of_q, of_k, of_k, of_q, of_q), named["strides"], strict=True)
        ]

    def plan_cublaslt(spec, params, device_index, *, rows, rank):
        params.algorithm[:2] = rows, rank
        return True

    for module in (planning, plan_cache):
        monkeypatch.setattr(module, "facts_of", lambda _: fake.facts)
    monkeypatch.setattr(usage, "_records", {})
    monkeypatch.setattr(build, "missing_tool", lambda needs=(): None)
    monkeypatch.setattr(build, "launcher", launcher)
    monkeypatch.setattr(cublaslt, "_plan", plan_cublaslt)
    monkeypatch.setattr(launch, "_compile", compile_kernel)
    monkeypatch.setattr(launch, "_allocator", lambda _: allocate)
    monkeypatch.setattr(launch, "ensure_context", lambda _: None)
    monkeypatch.setattr(torch_private, "current_cuda_device", lambda: 0)
    return fake


def on_meta(name, size, dtype=HALF):
    """With no arithmetic, which is slow on meta tensors."""
    call = CALLS.get(name) or FP8_CALLS[name]
    return call(lambda *shape, scale=1: torch.empty(shape, dtype=dtype, device="meta"), *size, 768)


def assert_like_fresh_plans(gpu, name, sizes, dtype=HALF, **choice):
    """In all that is launched, returned, explained and counted."""

    def outcome(size):
        function, args, kwargs = on_meta(name, size, dtype)
        gpu.launches = []
        result = fv.explain(function, *args, **kwargs, **choice)
        layouts = [(each.shape, each.stride(), each.dtype) for each in accuracy.as_tuple(result.output)]
        return replace(result, output=layouts), gpu.launches

    def counts():
        return {key: record.calls for key, record in usage._records.items()}

    resized, counted, plans = [outcome(size) for size in sizes], counts(), plans_made()
    usage._records.clear()
    for size, expected in zip(sizes, resized, strict=True):
        plan_cache.forget_plans()
        assert outcome(size) == expected, size
    assert counts() == counted
    return plans


@pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_a_resized_plan_is_the_one_that_planning_gives(gpu, name, dtype):
    plans = assert_like_fresh_plans(gpu, name, random_sizes(200), dtype)
    assert plans < 150 or (name, dtype) == ("last_token", FLOAT)  # cuBLASLt plans for each stride


@pytest.mark.parametrize("name", FP8_CALLS)
def test_so_it_is_in_fp8(gpu, name):
    plans = assert_like_fresh_plans(gpu, name, random_sizes(80))
    assert plans < 50 or name == "fp8_last_token"  # Triton plans for each stride


@pytest.mark.parametrize("backend", [*GEMM_BACKENDS, "torch"])
@pytest.mark.parametrize("name", ["residual", "gate", "mlp", "last_token"])
def test_so_it_is_on_a_named_back_end(gpu, name, backend):
    assert_like_fresh_plans(gpu, name, random_sizes(80), backend=backend)


@pytest.mark.parametrize("name", ["bias", "gate", "odd_k", "gated", "views", "decode"])
@pytest.mark.parametrize("facts", [KNOWN_GPUS["sm_80"], replace(H100, capability=(10, 0))], ids=["80", "100"])
def test_so_it_is_on_other_gpus(gpu, name, facts):
    gpu.facts = facts
    assert_like_fresh_plans(gpu, name, random_sizes(60, longest=600))


@pytest.mark.parametrize(
    ("name", "backend", "config"),
    [
        ("gate", "native", "streaming_16x64_k2"),
        ("bias", "cublaslt", "heuristic1_m16"),
        ("residual", "triton", "tma_128x256x64_s3"),
        ("layer_norm", "triton", "1x1024_w4"),
        ("views", "triton", "pointer_16x16_w4_s1"),
        ("padded", "triton", "tma_64x128_w4_s2_k3"),
    ],
)
def test_so_it_is_with_a_pinned_config(gpu, name, backend, config):
    assert_like_fresh_plans(gpu, name, random_sizes(100), backend=backend, config=config)


def test_cutlass_serves_new_lengths_where_auto_takes_it(gpu):
    gpu.facts = KNOWN_GPUS["sm_80"]
    assert assert_like_fresh_plans(gpu, "residual", [(2, length) for length in range(200, 300)]) == 1


def test_a_tuning_entry_holds_for_its_bucket_alone(gpu, monkeypatch, tmp_path):
    workload, path = GemmWorkload(100, 768, 768), tmp_path / "tuning.json"
    key = store.key_of(workload.op, workload.problem(HALF, H100))
    entry = dict(zip(("op", "bucket", "dtype", "kernel_version"), key, strict=True))
    entry["ranking"] = [{"backend": "triton", "config": "pointer_64x64x64_s3"}]
    header = {"format": store.FORMAT, "version": store.VERSION, "gpu": store.gpu_name(H100)}
    path.write_text(json.dumps(header | {"entries": [entry]}))
    monkeypatch.setenv(store.VARIABLE, str(path))
    lengths = random.Random(0).sample(range(1, 300), 299)
    assert assert_like_fresh_plans(gpu, "bias", [(1, length) for length in lengths]) < 30
    assert sum(entry["misses"] for entry in usage.entries() if entry["source"] == "tuned") == 64


@pytest.mark.parametrize(
    ("name", "dtype", "most_plans", "most_kernels"),
    [
        ("bias", HALF, 30, 20),
        ("gate", HALF, 70, 20),
        ("mlp", HALF, 70, 25),
        ("residual", FLOAT, 35, 1),
        ("gated", FLOAT, 4, 0),
        ("layer_norm", HALF, 4, 1),
        ("wide_norm", HALF, 4, 1),
        ("views", HALF, 30, 8),
        ("padded", HALF, 30, 12),
        ("decode", HALF, 60, 8),
    ],
)
def test_many_lengths_need_few_plans_and_kernels(gpu, name, dtype, most_plans, most_kernels):
    for size in random_sizes(1500):
        function, args, kwargs = on_meta(name, size, dtype)
        function(*args, **kwargs)
    assert plans_made() <= most_plans
    assert len(gpu.kernels) <= most_kernels


def test_cudnn_gets_only_regular_shapes(gpu):
    def backend(batch, queries, keys):
        make = tensor_maker(HALF, "meta")
        return fv.explain(fv.attention, make(batch, 32, queries, 128), *make(2, batch, 32, keys, 128)).backend

    shapes = [(2, 1023, 1024), (2, 1024, 1024), (3, 1024, 1024), (2, 1024, 1025), (2, 1, 1024)]
    assert [backend(*shape) for shape in shapes] == ["triton", "torch", "triton", "triton", "triton"]


def test_the_caches_are_bounded(gpu, monkeypatch):
    for name in ("MAX_PLANS", "MAX_FAMILIES", "MAX_VARIANTS"):
        monkeypatch.setattr(plan_cache, name, 3)
    make = tensor_maker(FLOAT, "meta")
    for width in range(8, 80, 8):
        for rows in range(300, 3000, 100):
            fv.linear(make(rows, width), make(8, width))
    assert len(plan_cache._plans) == len(plan_cache._families) == 3
    assert all(len(plans) <= 3 for each in plan_cache._families.values() for _, plans in each.values())


def _changes(tensor):
    yield tensor.double()
    yield tensor[None]
    yield tensor[0]
    yield tensor.new_empty(())
    yield tensor.transpose(0, -1)
    yield tensor[:1].expand(tensor.shape)
    for dim in range(tensor.dim()):
        yield tensor.narrow(dim, 0, 1)
        yield tensor.narrow(dim, 0, 0)
        yield tensor.narrow(dim, 0, tensor.shape[dim] - 1)
        yield torch.cat([tensor, tensor], dim)


@pytest.mark.parametrize("name", CALLS)
def test_an_altered_call_fares_the_same_after_good_ones(gpu, name):
    """Most of these are bad, and must raise as if nothing had been cached."""

    def outcome(function, arguments):
        gpu.launches = []
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        try:
            function(*args, **{key: value for key, value in arguments.items() if isinstance(key, str)})
        except (TypeError, ValueError) as error:
            return repr(error)
        return gpu.launches

    def arguments_of(size):
        function, args, kwargs = on_meta(name, size)
        return function, dict(enumerate(args)) | kwargs

    function, arguments = arguments_of((3, 50))
    altered = [
        arguments | {key: changed}
        for key, value in arguments.items()
        if isinstance(value, torch.Tensor)
        for changed in _changes(value)
    ]
    expected = []
    for each in altered:
        plan_cache.forget_plans()
        expected.append(outcome(function, each))
    for size in [(3, 50), (1, 50), (3, 1), (2, 51), (6, 50), (3, 100)]:
        outcome(*arguments_of(size))
    assert [outcome(function, each) for each in altered] == expected


def check_sweep(target, name):
    """Holds each call to the accuracy contract, and to the bits of a fresh plan."""
    sizes, width = [(2, 9), (3, 7)], 32
    if target.device != "cpu":
        sizes, width = [*sizes, (1, 30), (1, 17), *random_sizes(24, batches=4, longest=1300)], 128
    elif name == "decode":
        sizes = [(1, 600), (1, 610)]  # which split the keys
    elif name == "last_token":
        sizes.append((4, 9))  # Triton plans for each row stride, so only a new batch size shares a plan
    calls = [CALLS[name](target.make, *size, width) for size in sizes]
    before = plans_made()
    results = []
    for function, args, kwargs in calls:
        results.append(target.check(function, *args, **copy.deepcopy(kwargs)))
    assert plans_made() - before < len(sizes)
    for (function, args, kwargs), result in zip(calls, results, strict=True):
        plan_cache.forget_plans()
        torch.testing.assert_close(target.run(function, *args, **kwargs), result, rtol=0, atol=0)


@on_gemm_targets((HALF, FLOAT), ("native", "cublaslt", "triton"))
@pytest.mark.parametrize("name", LINEARS)
def test_linear_at_new_lengths(target, name):
    check_sweep(target, name)


@on_gemm_targets((HALF,), ("cutlass", "cublaslt"))
@pytest.mark.parametrize("name", ["bias", "last_token"])
def test_the_vendors_kernels_at_new_lengths_and_strides(target, name):
    check_sweep(target, name)


@on_gemm_targets(backends=("native", "triton"))
@pytest.mark.parametrize("name", ["gated", "odd_n", "last_token"])
def test_other_products_at_new_lengths(target, name):
    check_sweep(target, name)


@on_gemm_targets(backends=("native",))
def test_aligned_copies_at_new_lengths(target):
    weight = target.make(2048, 1001, scale=0.03)
    for batch, length in [(2, 300), (3, 199), (1, 601), (5, 123)]:
        target.check(fv.linear, target.make(batch, length, 1001), weight)


@on_row_targets((HALF,))
@pytest.mark.parametrize("name", ROWS)
def test_row_ops_at_new_lengths(target, name):
    check_sweep(target, name)


@on_triton()
@pytest.mark.parametrize("name", ["bias_act", *ATTENTIONS])
def test_triton_ops_at_new_lengths(target, name):
    check_sweep(target, name)


@on_gemm_targets((HALF, FLOAT), ("native", "cublaslt"))
def test_a_new_length_can_be_captured(target):
    function, args, kwargs = CALLS["gate"](target.make, 2, 50, 128)
    target.run(function, *args, **kwargs)
    function, args, kwargs = CALLS["gate"](target.make, 3, 35, 128)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = target.run(function, *args, **kwargs)
    args[0].normal_()
    graph.replay()
    plan_cache.forget_plans()
    assert torch.equal(result, target.run(function, *args, **kwargs))


@pytest.mark.parametrize(
    ("backend", "device", "name"),
    [
        ("torch", "cpu", "gate"),
        pytest.param("native", "cuda", "gate", marks=pytest.mark.gpu),
        pytest.param("triton", "cuda", "padded", marks=pytest.mark.gpu),
    ],
)
def test_threads_share_families(backend, device, name, monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_PLANS", 4)
    make = tensor_maker(HALF, device)
    calls = [CALLS[name](make, *size, 128) for size in random_sizes(200, longest=100)]

    def run(call):
        return call[0](*call[1], **call[2], backend=backend)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, calls))
    plan_cache.forget_plans()
    assert all(torch.equal(result, run(call)) for result, call in zip(results, calls, strict=True))


def test_a_tensor_with_no_dimensions_has_no_row_count_to_read(gpu):
    assert fv.log_softmax(torch.empty((), dtype=HALF, device="meta"), backend="native").shape == ()
