"""What `auto` and named back ends choose, on given device facts."""

import warnings
from dataclasses import replace

import pytest
import torch

import fused_vendor as fv
from fused_vendor import backends, build
from fused_vendor.core.device import KNOWN_GPUS, DeviceFacts
from fused_vendor.core.op import OPS, Launch
from fused_vendor.policy.backends import preferred
from fused_vendor.runtime import planning, usage
from fused_vendor.tools.workloads import GemmWorkload, problem_of, tensor_maker
from tests.support import H100, run_python

A100 = KNOWN_GPUS["sm_80"]
LARGE = GemmWorkload(4096, 4096, 4096, "gelu_tanh", residual=True)
LINEAR = OPS["linear"]


@pytest.fixture
def explain_on(monkeypatch, cold_plans):
    """Runs the real dispatcher on meta tensors, with given facts and with launches that do nothing."""
    monkeypatch.setattr(build, "missing_tool", lambda needs=(): None)
    monkeypatch.setattr(planning, "_warned", set())
    for each in LINEAR.implementations:
        monkeypatch.setattr(type(each), "prepare", lambda *_: Launch(lambda *tensors: None, "stand-in"))

    def explain(device, workload, dtype=torch.bfloat16, **options):
        monkeypatch.setattr(planning, "facts_of", lambda _: device)
        sample = workload.sample(tensor_maker(dtype, "meta"))
        return fv.explain(workload.op.function, *sample.args, **sample.kwargs, **options)

    return explain


@pytest.mark.parametrize(
    ("device", "workload", "dtype", "backend", "reason"),
    [
        (H100, LARGE, torch.bfloat16, "native", None),
        (H100, replace(LARGE, m=1), torch.float16, "native", None),
        (H100, replace(LARGE, n=50257), torch.float16, "native", None),
        (H100, replace(LARGE, k=1001), torch.float16, "native", None),
        (H100, replace(LARGE, m=64, k=1001), torch.float16, "native", None),
        (H100, replace(LARGE, m=64, k=1004), torch.float16, "cublaslt", "unaligned"),
        (H100, replace(LARGE, m=8, k=1001), torch.float16, "triton", "unaligned"),
        (H100, LARGE, torch.float32, "cublaslt", None),
        (H100, replace(LARGE, k=0), torch.float16, "triton", "empty_reduction"),
        (A100, LARGE, torch.bfloat16, "cutlass", None),
        (A100, replace(LARGE, m=16), torch.bfloat16, "cublaslt", None),
        (A100, replace(LARGE, m=1, k=1001, transposed_weight=True), torch.float16, "cublaslt", None),
        (A100, replace(LARGE, k=1001), torch.bfloat16, "cublaslt", "unaligned"),
        (replace(H100, capability=(10, 0)), LARGE, torch.bfloat16, "cublaslt", None),
        (replace(A100, capability=(7, 5)), LARGE, torch.float16, "torch", "unsupported_architecture"),
        (replace(A100, kind="hip"), LARGE, torch.float16, "triton", None),
        (DeviceFacts("mps"), LARGE, torch.float16, "torch", "unsupported_device"),
    ],
)
def test_autos_choice(explain_on, device, workload, dtype, backend, reason):
    result = explain_on(device, workload, dtype)
    assert (result.backend, result.fallback_reason) == (backend, reason)


def test_a_missing_compiler_is_recorded_and_warns_once(explain_on, monkeypatch):
    monkeypatch.setattr(
        build, "missing_tool", lambda needs=(): build.BuildError("nvcc_not_found", "Get nvcc.")
    )
    with pytest.warns(RuntimeWarning, match="Get nvcc"):
        result = explain_on(H100, LARGE)
    assert (result.backend, result.fallback_reason) == ("triton", "nvcc_not_found")
    assert set(result.meta["passed_over"]) == {"native", "cutlass", "cublaslt"}
    monkeypatch.setattr(backends.triton, "is_installed", lambda: False)
    with pytest.warns(RuntimeWarning) as caught:
        result = explain_on(H100, replace(LARGE, m=5))
    assert result.backend == "torch"
    assert [str(each.message).split()[4] for each in caught] == ["triton"]


def fail_with(monkeypatch, backend, error):
    def prepare(*_):
        raise error

    monkeypatch.setattr(type(LINEAR.implementation(backend)), "prepare", prepare)


def test_a_failed_build_loses_auto_a_back_end_and_stops_a_named_one(explain_on, monkeypatch):
    fail_with(monkeypatch, "native", build.BuildError("build_failed", "See the log."))
    with pytest.warns(RuntimeWarning, match="See the log"):
        result = explain_on(H100, LARGE)
    assert (result.backend, result.fallback_reason) == ("cutlass", "build_failed")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        explain_on(H100, replace(LARGE, m=5))
    with pytest.raises(fv.BackendError, match="See the log"):
        explain_on(H100, LARGE, backend="native")


def test_a_launch_error_never_falls_back(explain_on, monkeypatch):
    fail_with(monkeypatch, "native", RuntimeError("an illegal memory access"))
    with pytest.raises(RuntimeError, match="illegal"):
        explain_on(H100, LARGE)


def test_a_named_back_end_raises_with_its_reason(explain_on):
    with pytest.raises(fv.BackendError) as caught:
        explain_on(H100, LARGE, torch.float32, backend="cutlass")
    assert caught.value.reason == "unsupported_dtype"


def test_a_config_is_pinned_or_refused(explain_on):
    meta = explain_on(H100, LARGE, backend="cutlass", config="sm80_128x128").meta
    assert (meta["config"], meta["config_source"]) == ("sm80_128x128", "pinned")
    with pytest.raises(ValueError, match=r"\(sm80_128x128, sm80_128x256\), got 'pingpong"):
        explain_on(A100, LARGE, backend="cutlass", config="pingpong_128x192_c2x1")


def test_the_registry_counts_hits_misses_and_launches(explain_on, monkeypatch):
    monkeypatch.setattr(usage, "_records", {})
    for m in (4096, 4096, 4096, 4095):
        explain_on(H100, replace(LARGE, m=m), backend="cutlass")
    (entry,) = usage.entries()
    assert (entry["source"], entry["launches"], entry["hits"], entry["misses"]) == ("heuristic", 4, 2, 2)


@pytest.mark.parametrize("backend", ["native", "cutlass", "cublaslt", "triton"])
def test_512_row_counts_need_few_builds(backend):
    implementation, builds = LINEAR.implementation(backend), set()
    for m in range(1, 513):
        problem = replace(LARGE, m=m).problem(torch.bfloat16, H100)
        config = implementation.default_config(problem)
        if backend == "triton":
            (call,) = implementation.kernel_calls(problem, config)
            builds.add((config, str(call.scalars["strides"])))
        builds.update(implementation.builds(problem, config))
    assert 1 <= len(builds) <= 10


@pytest.mark.parametrize(
    ("name", "width", "backend"),
    [("layer_norm", 16384, "triton"), ("layer_norm", 131072, "native"), ("masked_softmax", 16384, "native")],
)
def test_wide_rows_go_to_the_cluster_kernels_on_hopper_only(name, width, backend):
    op, x = OPS[name], torch.empty(8, width, device="meta")
    sample = replace(next(op.samples(tensor_maker(x.dtype, "meta"))), args=(x, x > 0)[: 1 + ("mask" in name)])
    assert preferred(op, problem_of(op, sample, H100))[0] == backend
    assert preferred(op, problem_of(op, sample, A100)) == ("triton",)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_apples_gpu_takes_torch_with_a_reason(op, monkeypatch, cold_plans):
    monkeypatch.setattr(planning, "facts_of", lambda _: DeviceFacts("mps"))
    sample = next(op.samples(tensor_maker(torch.float16, "cpu")))
    result = fv.explain(op.function, *sample.args, **sample.kwargs)
    assert (result.backend, result.fallback_reason) == ("torch", "unsupported_device")


def test_cpu_tensors_take_torch_with_a_reason():
    result = fv.explain(fv.linear, torch.ones(2, 8), torch.ones(4, 8))
    assert result.backend == "torch"
    assert result.fallback_reason in ("cuda_unavailable", "cuda_device_not_found", "tensor_not_on_cuda")
    assert [name for name, status in fv.availability("cpu").items() if status] in (
        ["torch"],
        ["opencl", "torch"],
    )


def test_importing_needs_no_triton_or_compiler_and_starts_nothing(tmp_path):
    script = """
import sys
sys.modules["triton"] = None
import torch, fused_vendor as fv
assert fv.layer_norm(torch.ones(2, 4)).eq(0).all()
assert not torch.cuda.is_initialized()
assert "fused_vendor.extras" not in sys.modules
import fused_vendor.extras
assert fv.extras.max_pool2d(torch.ones(1, 2, 2), 2).eq(1).all()
"""
    run_python("-c", script, FUSED_VENDOR_CACHE_DIR=tmp_path, PATH="", CUDA_HOME=tmp_path)
    assert not list(tmp_path.iterdir())
