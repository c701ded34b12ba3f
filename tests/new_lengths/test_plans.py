"""A call with a new batch size or length resizes an earlier plan, and must get what planning would give."""

import functools
import json
import random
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
from fused_vendor.core.op import OPS
from fused_vendor.models import warming
from fused_vendor.ops.qkv import QKV_LINEAR, QKV_LINEAR_INTO_CACHE
from fused_vendor.ops.rotary import ROTARY
from fused_vendor.policy import backends
from fused_vendor.runtime import plan_cache, planning, usage
from fused_vendor.runtime.tuning import store
from fused_vendor.tools import accuracy
from fused_vendor.tools.workloads import GemmWorkload, tensor_maker
from tests.new_lengths.calls import (
    CALLS,
    EXPERT_CALLS,
    FLOAT,
    FP8_CALLS,
    HALF,
    PRIVATE_CALLS,
    ROTARY_CALLS,
    SHAPED_ATTENTIONS,
    plans_made,
    random_sizes,
)
from tests.support import GEMM_BACKENDS, H100

pytestmark = pytest.mark.usefixtures("cold_plans")


@pytest.fixture
def gpu(monkeypatch):
    """Runs all of the host's part on meta tensors, and notes the launches that a GPU would get."""
    # tests/attention has the native kernels' plans.
    listed = backends.RULES["attention"]
    for name, rule in {
        "attention": lambda *given: [each for each in listed(*given) if each != "native"],
        **dict.fromkeys(("varlen_attention", "paged_attention"), lambda *_: ["triton"]),
    }.items():
        monkeypatch.setitem(backends.RULES, name, rule)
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
            if hasattr(filled, "q"):
                filled.k.m = filled.v.m = filled.q.m  # as the library does first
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
        if "row_blocks" in named:  # a mask's, which resizing gives as planning does
            return named["strides"]
        if "k_length" not in named:
            return named["strides"][1] * (named["heads"] > 1), named["strides"][2] * (named["q_length"] > 1)
        of_q = (named["batches"], named["heads"], named["q_length"], 2)
        of_k = (named["batches"], named["heads"] // named["group"], named["k_length"], 2)
        return [
            strides and [stride * (size > 1) for size, stride in zip((*shape, 2, 2), strides, strict=False)]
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
    call = (CALLS | EXPERT_CALLS | FP8_CALLS | PRIVATE_CALLS | SHAPED_ATTENTIONS)[name]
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


@pytest.mark.parametrize("name", EXPERT_CALLS)
def test_so_it_is_for_the_native_experts(gpu, name):
    assert assert_like_fresh_plans(gpu, name, random_sizes(40, longest=300), backend="native") <= 12


@pytest.mark.parametrize("name", SHAPED_ATTENTIONS)
def test_so_it_is_for_windows_and_packed_sequences(gpu, name):
    assert assert_like_fresh_plans(gpu, name, random_sizes(60)) < 45


@pytest.mark.parametrize("name", ["varlen", "paged"])
def test_packed_attention_compiles_nothing_after_its_first_call(gpu, name):
    ready = None
    for size in [(1, 1), *random_sizes(100, batches=300, longest=40_000)]:
        function, args, kwargs = on_meta(name, size)
        function(*args, **kwargs)
        ready = ready or set(gpu.kernels)
    assert gpu.kernels == ready and len(ready) == 2


@pytest.mark.parametrize("name", PRIVATE_CALLS)
def test_so_it_is_for_qkv_and_rotary(gpu, name, monkeypatch):
    for op in (QKV_LINEAR, QKV_LINEAR_INTO_CACHE, ROTARY):
        monkeypatch.setitem(OPS, op.name, op)  # so that `explain` takes it
    plans = assert_like_fresh_plans(gpu, name, random_sizes(150))
    assert plans <= (2 if name in ROTARY_CALLS else 45)
    assert {each["backend"] for each in usage.entries()} == {"triton" if name in ROTARY_CALLS else "native"}


@pytest.mark.parametrize("example", [(1, 1), (2, 7)], ids=str)
@pytest.mark.parametrize("name", PRIVATE_CALLS)
def test_warming_up_qkv_or_rotary_at_one_size_builds_for_all(gpu, name, example):
    function, args, _ = on_meta(name, example)
    ((call, _),) = warming.rehearse(function, *args)
    specs, others = warming.needs(call, H100)
    for problem, choice in others:
        choice.implementation.prepare(problem, choice.config)
    ready, gpu.kernels = specs | gpu.kernels, set()
    for size in random_sizes(150):
        function(*on_meta(name, size)[1])
    assert gpu.kernels and gpu.kernels <= ready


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


@pytest.mark.parametrize("name", [*CALLS, "qkv_into_slots", "rotary", "varlen", "paged"])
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


def test_a_tensor_with_no_dimensions_has_no_row_count_to_read(gpu):
    assert fv.log_softmax(torch.empty((), dtype=HALF, device="meta"), backend="native").shape == ()
