"""The registry as users see it."""

import re

import pytest
import torch

from fused_vendor import catalog, cli
from fused_vendor.core.op import OPS
from fused_vendor.tools import coverage
from fused_vendor.tools.workloads import problem_of, tensor_maker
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
    with pytest.raises(ValueError, match=r"^backend must be one of \('triton',\), got 'cutlass'"):
        catalog.kernels("attention", "cutlass")


def test_only_a_recorded_run_counts_as_one(monkeypatch, capsys):
    monkeypatch.setattr(coverage, "_runs", lambda: {"sm_90": {"layer_norm": ["triton"]}})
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
