"""The registry as users see it."""

import json
import re
import shutil
from unittest.mock import Mock

import pytest
import torch

from fused_vendor import catalog, cli
from fused_vendor.build import sources
from fused_vendor.core.op import OPS
from fused_vendor.tools import coverage
from fused_vendor.tools.workloads import problem_of, tensor_maker
from tests.gpu_runs import RunRecorder
from tests.support import H100


def test_each_back_end_lists_its_ops():
    assert catalog.operators() == catalog.operators("triton") == sorted(OPS)
    assert catalog.operators("cutlass") == catalog.operators("cublaslt") == ["linear", "mlp"]
    assert {"linear", "conv2d", "layer_norm"} < set(catalog.operators("opencl"))


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_entry_name_is_in_its_source(op):
    for implementation in op.implementations:
        kernels = catalog.kernels(op.name, implementation.backend)
        assert kernels
        for kernel in kernels:
            assert all(re.search(rf"\b{name}\b", kernel.source) for name in kernel.entry_names), kernel


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.name != "mlp"], ids=lambda op: op.name)
def test_the_entry_names_are_what_triton_launches(op):
    triton = op.implementation("triton")
    problems = [problem_of(op, sample, H100) for sample in op.samples(tensor_maker(torch.float16, "meta"))]
    calls = [
        call
        for each in problems
        for config in triton.configs(each)
        for call in triton.kernel_calls(each, config)
    ]
    listed = {
        (kernel.file.stem, name)
        for kernel in catalog.kernels(op.name, "triton")
        for name in kernel.entry_names
    }
    assert {(call.module, call.kernel) for call in calls} == listed


def test_a_wrong_name_lists_the_right_ones():
    with pytest.raises(ValueError, match=r"^backend must be one of .*'native'"):
        catalog.operators("metal")
    with pytest.raises(ValueError, match=r"^op must be one of .*'conv2d'"):
        catalog.kernels("conv4d", "triton")
    with pytest.raises(ValueError, match=r"^backend must be one of \('native', 'triton'\), got 'cutlass'"):
        catalog.kernels("attention", "cutlass")


def test_a_run_records_the_source_that_passed(tmp_path):
    recorder = RunRecorder(tmp_path / "runs.json")
    for op, passed in [("linear", True), ("linear", True), ("conv2d", False), ("conv2d", True)]:
        recorder.pytest_runtest_logreport(Mock(user_properties=[("runs", (op, "opencl"))], passed=passed))
    recorder.pytest_sessionfinish(pytest.ExitCode.INTERRUPTED)
    assert not recorder.path.exists()
    recorder.pytest_sessionfinish(pytest.ExitCode.TESTS_FAILED)
    runs = json.loads(recorder.path.read_text())["OpenCL"]
    assert (runs["linear"], runs["conv2d"]) == ({"opencl": coverage.version_of("linear", "opencl")}, {})


def test_a_change_to_an_included_file_is_a_new_source(tmp_path, monkeypatch):
    shutil.copytree(sources.KERNEL_ROOT / "cpp", tmp_path / "cpp")
    before = [coverage.version_of(op, "native") for op in ("linear", "layer_norm")]
    monkeypatch.setattr(sources, "KERNEL_ROOT", tmp_path)
    with (tmp_path / "cpp/native_fused/sm90/wgmma.cuh").open("a") as header:
        header.write("\n")
    after = [coverage.version_of.__wrapped__(op, "native") for op in ("linear", "layer_norm")]
    assert after[0] != before[0] and after[1] == before[1]


def test_only_a_run_of_the_present_source_counts_as_one(monkeypatch, capsys):
    versions = {"triton": coverage.version_of("layer_norm", "triton"), "native": "of another source"}
    monkeypatch.setattr(coverage, "_runs", lambda: {"sm_90": {"layer_norm": versions}})
    assert cli.main(["ops"]) == 0
    (row,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| layer_norm ")]
    assert [cell.strip() for cell in row.split("|")[2:-1]] == [
        "ran: triton; compiles only: native",
        *["compiles only: triton"] * 3,
        "reference only",
        "compiles only: opencl",
    ]
    assert cli.main(["ops", "--backend", "cutlass"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 5
