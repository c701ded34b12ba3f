"""What run_all prints, saves and refuses. Nothing here asserts a speed."""

import json

import pytest
import torch

from benchmarks import peers, report, result_file, run_all, suites
from benchmarks.measure import Settings, measure
from fused_vendor import extras
from fused_vendor.device import facts_of
from fused_vendor.registry import OPS
from tests.support import ROOT, SHAPED_OPS

QUICK = ["--device", "cpu", "--iters", "11", "--warmup", "0"]


CORE_OPS = set(OPS) - set(extras.__all__)


def test_every_op_has_a_case():
    assert {case.op.name for case in suites.SUITES["default"]} == CORE_OPS
    assert {case.op.name for case in suites.SUITES["extras"]} == set(extras.__all__)


def test_the_attention_and_extras_suites_run(tmp_path):
    assert run_all.main([*QUICK, "--suite", "attention", "extras", "--json", str(tmp_path / "a.json")]) == 0
    assert {case["op"] for case in result_file.load(tmp_path / "a.json")["cases"]} == set(SHAPED_OPS)


def test_a_cpu_run_says_so_and_saves_its_results(tmp_path, capsys):
    assert run_all.main([*QUICK, "--json", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.png")]) == 0
    output = capsys.readouterr().out
    assert "No GPU path ran" in output
    assert "Skipped triton: it needs a GPU" in output
    results = result_file.load(tmp_path / "a.json")
    assert {case["op"] for case in results["cases"]} == CORE_OPS
    assert {case["dtype"] for case in results["cases"]} == {"float16"}
    assert {row["samples"] for case in results["cases"] for row in case["paths"]} == {11}
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_shapes_sizes_and_skips(capsys):
    assert run_all.main([*QUICK, "--shape", "3x5x7", "--sizes", "8", "16", "--skip-cutlass"]) == 0
    output = capsys.readouterr().out
    assert [line.split()[3] for line in output.splitlines() if ": linear," in line] == [
        "3×5×7,",
        "8×8×8,",
        "16×16×16,",
    ]
    assert "Skipped cutlass: --skip-cutlass was given" in output


def test_the_mlp_suite_runs_in_every_dtype(tmp_path):
    run_all.main([*QUICK, "--suite", "mlp", "--json", str(tmp_path / "a.json")])
    assert len({case["dtype"] for case in result_file.load(tmp_path / "a.json")["cases"]}) == 3


def test_the_end_to_end_suite_checks_and_ranks_whole_models(tmp_path):
    assert run_all.main([*QUICK, "--suite", "end-to-end", "--json", str(tmp_path / "a.json")]) == 0
    cases = result_file.load(tmp_path / "a.json")["cases"]
    assert [{row["path"] for row in case["paths"]} for case in cases] == [{"eager", "optimize"}] * 4


def test_a_wrong_path_fails_the_run_and_is_not_ranked(monkeypatch, capsys):
    monkeypatch.setattr(
        peers, "eager", lambda op, *_: lambda *arguments: op.reference(*arguments[:-1], "relu")
    )
    assert run_all.main([*QUICK, "--sizes", "32"]) == 1
    output = capsys.readouterr().out
    assert "**eager is wrong**" in output
    assert "| eager" not in output


@pytest.mark.parametrize(
    "arguments",
    ["--shape 8x8", "--sizes 0", "--iters 0", "--device tpu", "--json absent/a.json", "--plot a.txt"],
)
def test_bad_arguments_stop_the_run_before_it_starts(arguments, capsys):
    with pytest.raises(SystemExit):
        run_all.main([*QUICK, *arguments.split()])
    captured = capsys.readouterr()
    assert "error:" in captured.err
    assert not captured.out


@pytest.mark.parametrize("content", ["notes", json.dumps({"format": result_file.FORMAT, "version": 99})])
def test_json_overwrites_nothing_but_its_own_results(tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(SystemExit):
        run_all.main([*QUICK, "--json", str(tmp_path / "a.json")])
    assert (tmp_path / "a.json").read_text() == content


def test_a_version_1_file_opens_whole():
    stored = ROOT / "tests" / "stored" / "benchmark-v1.json"
    results = result_file.load(stored)
    assert results == json.loads(stored.read_text())
    assert "auto (native)" in report.case_section(results["cases"][0])
    assert "heuristic" in report.registry_section(results)


@pytest.mark.gpu
def test_a_gpu_case_counts_launches_and_names_back_ends():
    settings = Settings(facts_of(torch.device("cuda", 0)), ["cutlass"], samples=3, warmup=0)
    case = measure(suites.SMALL_CASES[0], torch.bfloat16, settings)
    launches = {row["path"]: row["launches"] for row in case["paths"]}
    assert [launches[name] for name in ("auto", "triton", "cublaslt", "eager")] == [1, 1, 2, 3]
    assert result_file.path_named(case, "native")["path"] == "auto"
    assert not case["wrong"]
