"""What the benchmarks report of OpenCL. Nothing here asserts a speed."""

import pytest
import torch

from benchmarks import result_file, run_all, suites
from benchmarks.cases import gemm_case, row_case
from benchmarks.opencl import __main__ as race
from benchmarks.opencl import clblast, steps
from fused_vendor.tools import timing

pytestmark = pytest.mark.opencl


def test_run_all_ranks_opencl_and_clblast_with_their_times_apart(tmp_path, capsys):
    flags = "--device cpu --dtype float32 --shape 24x40x56 --iters 3 --warmup 0"
    assert run_all.main([*flags.split(), "--json", str(tmp_path / "a.json")]) == 0
    (case,) = result_file.load(tmp_path / "a.json")["cases"]
    assert "kernel µs" in capsys.readouterr().out
    assert "kernel_us" not in result_file.path_named(case, "eager")
    for name in ("opencl", clblast.NAME):
        if "not installed" in case["skipped"].get(name, ""):
            pytest.skip(f"{name}: {case['skipped'][name]}")
        row = result_file.path_named(case, name)
        assert row["kernel_us"] > 0 and row["transfer_us"] > 0


@pytest.fixture
def small_race(monkeypatch):
    cases = {"gemm": gemm_case("gemm", suites.headline_form(24, 40, 56)), "rows": row_case("bias_act", 8, 64)}
    monkeypatch.setattr(race, "CASES", cases)
    monkeypatch.setattr(race, "SCHEDULE", timing.Schedule(samples=1, warmup=0))
    monkeypatch.setattr(clblast, "LIBRARY", "absent.so")


def test_the_race_goes_on_without_clblast(small_race, capsys):
    assert race.main([]) == 0
    output = capsys.readouterr()
    assert "Skipped CLBlast: it is not installed" in output.err
    assert [line.split("|")[6].strip() for line in output.out.splitlines()[4:]] == ["-", "copy", "copy"]


def test_a_wrong_kernel_fails_the_race(small_race, monkeypatch, capsys):
    monkeypatch.setattr(steps, "ours", lambda op, tensors, *_: steps.copy_of(tensors[0]))
    assert race.main(["--case", "rows", "--every-config"]) == 1
    assert "wrong results on bias_act" in capsys.readouterr().err


def test_the_yardstick_copies():
    x = torch.randn(5, 7)
    assert torch.equal(steps.copy_of(x).run(), x)
