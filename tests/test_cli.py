import argparse
import itertools
import os
import re
import shlex
import sys

import pytest
import torch

from fused_vendor import build, cli
from fused_vendor.backends import BACKENDS
from fused_vendor.cli.arguments import parse_shape
from fused_vendor.cli.build import specs_for
from fused_vendor.core.device import missing_gpu
from fused_vendor.tools.workloads import GemmWorkload
from tests.support import H100, run_python


def test_info_reports_every_back_end_even_with_no_tools(tmp_path):
    output = run_python(
        "-m", "fused_vendor", "info", CUTLASS_DIR=tmp_path, FUSED_VENDOR_CACHE_DIR=tmp_path
    ).stdout
    assert all(f"\n{backend} " in output for backend in BACKENDS)
    assert "has no include/cutlass/cutlass.h" in output
    assert f"0 libraries, 0.0 MiB in {tmp_path}" in output


@pytest.mark.gpu
def test_info_asks_the_driver(capsys):
    assert cli.main(["info"]) == 0
    assert "GB/s" in capsys.readouterr().out


@pytest.mark.compile
def test_build_needs_no_gpu(capsys):
    assert (
        cli.main(
            ["build", "--arch", "sm_90", "--backend", "native", "--dtype", "float16", "--shape", "1x64x64"]
        )
        == 0
    )
    assert "2 libraries for NVIDIA H100" in capsys.readouterr().out


@pytest.mark.parametrize(
    "form", [{}, {"gated": True}, {"fp32_residual": True}, {"output_scale": True}], ids=str
)
def test_a_plain_build_covers_any_native_gemm(form):
    built = set(specs_for("native", torch.bfloat16, H100, []))
    for m, n, transposed in itertools.product((3, 300, 9000), (1024, 1028, 50257), (False, True)):
        workload = GemmWorkload(m, n, 768, transposed_weight=transposed, **form)
        assert set(specs_for("native", torch.bfloat16, H100, [workload])) <= built, workload


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build --arch sm_80 --backend native", "native cannot run these calls"),
        ("build --shape 8x8x8 --op gated_linear --residual", "takes neither"),
        ("build --shape 9999999999x9999999999x8", "too large for any memory"),
        ("build --export /proc/kernels", "cannot be written"),
        ("build --activation silu", "need --shape"),
        ("tune --shape 8x8x8 --device cpu", "tuning needs a GPU"),
        ("tune --shape 8x8x8 --device cuda:99", "cannot be used" if missing_gpu() else "does not exist"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    assert cli.main(arguments.split()) == 1
    assert message in capsys.readouterr().err


@pytest.fixture
def built(monkeypatch, tmp_path):
    """What `build` would compile for some flags."""
    specs = []
    monkeypatch.setattr(build, "ensure", lambda wanted: specs.append(set(wanted)) or [tmp_path / "a.so"])

    def run(flags):
        assert cli.main(["build", *shlex.split(flags)]) == 0
        return specs.pop()

    return run


@pytest.mark.parametrize(
    ("flag", "first", "second", "others"),
    [
        ("--dtype", "float16", "bfloat16", "--backend native"),
        ("--backend", "native", "cublaslt", ""),
        ("--arch", "sm_80", "sm_90", "--backend cublaslt"),
        ("--op", "linear", "gated_linear", "--backend native"),
        ("--activation", "gelu", "relu", "--backend cutlass"),
    ],
)
def test_a_repeated_flag_adds_to_the_first(built, flag, first, second, others):
    start = f"--shape 512x512x512 {others} {flag}"
    one, other = built(f"{start} {first}"), built(f"{start} {second}")
    assert one != other
    assert built(f"{start} {first} {flag} {second}") == built(f"{start} {first},{second}") == one | other


def test_ops_shows_each_back_end_that_is_named(capsys):
    assert cli.main(["ops", "--backend", "Native", "--backend", "cuBLASLt"]) == 0
    assert re.findall("## (.*)", capsys.readouterr().out) == ["native", "cublaslt"]


def test_a_flag_with_one_value_says_which_it_dropped(capsys):
    assert cli.main(["tune", "--shape", "8x8x8", "--device", "cuda:1", "--device", "CPU"]) == 1
    assert "CPU is used and cuda:1 is not\nerror: tuning needs a GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "usual", "others"),
    [
        ("--dtype", "bfloat16", ["bf16", "BF16", "torch.bfloat16"]),
        ("--dtype", "float16", ["fp16", "half", "torch.half"]),
        ("--arch", "sm_90", ["sm_90a", "sm90", "SM90", "9.0", "90"]),
        ("--activation", "gelu_tanh", ["GELU-tanh", "gelu_new"]),
        ("--residual", "float32", ["fp32"]),
    ],
)
def test_names_are_taken_as_people_spell_them(built, flag, usual, others):
    start = f"--shape 512x512x512 --backend cutlass {flag}"
    assert [built(f"{start} {each}") for each in others] == [built(f"{start} {usual}")] * len(others)


@pytest.mark.parametrize(
    "text", ["1X20X3", "1,20,3", "1×20x3", "1*20*3", "1 x 20 x 3", "(1, 20, 3)", "1 20 3"]
)
def test_shapes_are_taken_as_people_write_them(text):
    assert parse_shape(text) == (1, 20, 3)


@pytest.mark.parametrize("text", ["16,384x768", "4,096,096", "8x8", "8x8x8x8", "0x8x8", "8x8x8.5"])
def test_an_unclear_shape_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="MxNxK"):
        parse_shape(text)


def test_a_closed_pipe_ends_a_command_quietly(monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        assert cli.main(["ops"]) in (0, 141)
    assert not capsys.readouterr().err
