"""Finding the device, and what happens when there is none, or when it cannot take a call."""

import os
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

import fused_vendor as fv
from fused_vendor import cli, extras
from fused_vendor.backends.opencl import driver
from fused_vendor.backends.opencl.tiles import TILES, ranked_tiles
from fused_vendor.core.reasons import BackendError
from tests.support import run_python

X = torch.ones(8, 8)
H100 = driver.Limits("H100", False, 132, 1024, 48 * 1024, 20 * 2**30, 80 * 2**30)


def refusal(function, *args, **kwargs):
    with pytest.raises(fv.BackendError) as caught:
        function(*args, **kwargs, backend="opencl")
    return caught.value


@pytest.fixture
def unopened(monkeypatch, cold_plans):
    """Each use looks for the device afresh."""
    monkeypatch.setattr(driver, "_opened", driver._opened.__wrapped__)


@pytest.fixture
def limit_device(monkeypatch, cold_plans):
    device = driver.device()
    return lambda **limits: monkeypatch.setattr(device, "limits", replace(device.limits, **limits))


def test_without_pyopencl_the_error_says_how_to_get_it(unopened, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    assert "pip install pyopencl" in str(error := refusal(fv.linear, X, X))
    assert error.reason == fv.availability()["opencl"].reason == "pyopencl_not_installed"


@pytest.mark.opencl
def test_auto_leaves_opencl_alone_and_a_missing_driver_is_named(tmp_path):
    script = """
import sys, torch, fused_vendor as fv
run = fv.explain(fv.layer_norm, torch.ones(4, 4))
assert run.backend == "torch" and "opencl" not in run.meta["passed_over"] and "pyopencl" not in sys.modules
fv.layer_norm(torch.ones(4, 4), backend="opencl")
"""
    done = run_python("-c", script, check=False, OCL_ICD_VENDORS=tmp_path, OCL_ICD_FILENAMES=None)
    assert done.stderr.strip().endswith("apt install pocl-opencl-icd (opencl_platform_not_found)")


@pytest.mark.opencl
@pytest.mark.parametrize("choice", ["absent", "99", "0:absent", "0:0:0"])
def test_a_wrong_choice_of_device_lists_the_right_ones(unopened, monkeypatch, choice):
    monkeypatch.setenv("PYOPENCL_CTX", choice)
    assert (error := refusal(fv.linear, X, X)).reason == "opencl_device_not_found"
    assert f"PYOPENCL_CTX={choice} " in str(error) and "Set it to 0:0 for " in str(error)


@pytest.mark.opencl
def test_nothing_prompts_on_a_terminal(unopened, monkeypatch, capsys):
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert fv.availability()["opencl"]
    assert capsys.readouterr().out == ""


@pytest.mark.opencl
def test_info_and_explain_name_the_device(capsys):
    name = driver.device().limits.name
    assert cli.main(["info"]) == 0
    assert f"usable, on {name}" in capsys.readouterr().out
    meta = fv.explain(fv.linear, X, X, backend="opencl").meta
    assert meta["kernel"] == "opencl_gemm" and meta["config"] in TILES and name in meta["note"]


@pytest.mark.opencl
def test_a_forked_process_is_refused_and_does_not_hang(monkeypatch):
    fv.linear(X, X, backend="opencl")
    monkeypatch.setattr(driver.device(), "process", os.getppid())
    assert refusal(fv.linear, X, X).reason == "opencl_forked"


@pytest.mark.opencl
def test_calls_that_it_cannot_take_are_refused():
    huge = torch.ones(1, 1).expand(2**16, 2**16)
    for reason, function, *arguments in [
        ("unsupported_dtype", fv.linear, X.bfloat16(), X.bfloat16()),
        ("not_implemented", fv.rms_norm, X),
        ("too_large", fv.log_softmax, huge),
        ("too_large", extras.matmul, huge, huge),
        ("too_large", extras.conv1d, X[None], torch.ones(2, 8, 3), None, 2**31, 2**31),
    ]:
        assert refusal(function, *arguments).reason == reason
    assert fv.availability("meta")["opencl"].reason == "unsupported_device"


@pytest.mark.opencl
def test_bad_input_is_named_and_leaves_out_alone():
    out = torch.full((8, 8), 7.0)
    for error, name, arguments in [
        (ValueError, "weight", {"weight": X[:, :7]}),
        (TypeError, "bias", {"bias": X[0].long()}),
        (ValueError, "residual", {"residual": X[:3]}),
        (ValueError, "activation", {"activation": "swish"}),
        (ValueError, "config", {"config": "fastest"}),
        (ValueError, "out", {"x": out}),
    ]:
        with pytest.raises(error, match=f"^{name} must"):
            fv.linear(**{"x": X, "weight": X} | arguments, out=out, backend="opencl")
    assert (out == 7).all()


@pytest.mark.opencl
@pytest.mark.parametrize(
    ("limit", "words"), [("buffer_bytes", "2.0 MiB in one buffer"), ("memory_bytes", "4.0 MiB in all")]
)
def test_too_little_memory_is_refused_with_the_amounts(limit_device, limit, words):
    limit_device(**{limit: 2**20})
    assert (error := refusal(fv.layer_norm, torch.ones(512, 1024))).reason == "out_of_device_memory"
    assert words in str(error) and "allows 1.0" in str(error)


def fail_with(monkeypatch, step, kind, code):
    cl = driver.device().cl
    record = cl._cl._ErrorRecord(msg="made up", code=getattr(cl.status_code, code), routine=step)
    monkeypatch.setattr(cl, step, mock.Mock(side_effect=getattr(cl, kind)(record)))


@pytest.mark.opencl
@pytest.mark.parametrize(
    "step", ["get_platforms", "Context", "CommandQueue", "Program", "Buffer", "enqueue_copy"]
)
@pytest.mark.parametrize(
    ("kind", "code"),
    [
        ("MemoryError", "MEM_OBJECT_ALLOCATION_FAILURE"),
        ("RuntimeError", "OUT_OF_RESOURCES"),
        ("RuntimeError", "OUT_OF_HOST_MEMORY"),
    ],
)
def test_a_shortage_is_reported_wherever_it_arises(monkeypatch, step, kind, code):
    fail_with(monkeypatch, step, kind, code)
    with pytest.raises(BackendError) as caught:
        driver._opened.__wrapped__()
        driver.device()._compile("", "none", ()) if step == "Program" else fv.linear(X, X, backend="opencl")
    assert caught.value.reason == "out_of_device_memory" and driver.LESS_MEMORY in str(caught.value)


@pytest.mark.opencl
def test_another_error_is_not_called_a_shortage(monkeypatch):
    fail_with(monkeypatch, "Buffer", "LogicError", "INVALID_VALUE")
    with pytest.raises(driver.device().cl.LogicError):
        fv.linear(X, X, backend="opencl")


@pytest.mark.opencl
def test_work_groups_follow_the_devices_limits(limit_device):
    limit_device(group_items=32, local_bytes=1024)
    x = torch.randn(3, 40000)
    run = fv.explain(fv.log_softmax, x, backend="opencl")
    assert run.meta["config"].startswith("1x32_")
    torch.testing.assert_close(run.output, x.log_softmax(-1))
    assert refusal(fv.linear, X, X).reason == "unsupported_architecture"


def test_a_gpu_gets_tiles_that_fit_it_and_fill_it():
    def first(m, n, limits=H100):
        return TILES[ranked_tiles(1, m, n, limits)[0]]

    assert (first(2048, 2048).m, first(2048, 2048).n) == (128, 128)
    assert first(512, 512).groups(1, 512, 512) >= 64
    assert first(16, 4096).m <= 32
    small = first(2048, 2048, replace(H100, group_items=64, local_bytes=16384))
    assert small.items <= 64 and small.local_bytes <= 16384
