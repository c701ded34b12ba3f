"""Tuning files, and the command that writes them."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import fused_vendor as fv
from fused_vendor import build, cli
from fused_vendor.selection import choose_auto
from fused_vendor.tuning import store, tuner
from fused_vendor.workloads import GemmWorkload, tensor_maker
from tests.support import GPU, H100, ROOT

WORKLOAD = GemmWorkload(4096, 4096, 4096, "gelu")
TIMES = {
    ("cublaslt", "heuristic1_m4096"): 1.0,
    ("cutlass", "sm80_128x128"): 2.0,
    ("cublaslt", "heuristic0_m4096"): 3.0,
}


@pytest.fixture
def path(tmp_path, monkeypatch, cold_plans):
    monkeypatch.setenv("FUSED_VENDOR_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(build, "missing_tool", lambda needs=(): None)
    return tmp_path / "tuning.json"


def entry(workload=WORKLOAD):
    return tuner.entry_for(workload, torch.bfloat16, H100, TIMES)


def first_choice(workload=WORKLOAD, dtype=torch.bfloat16):
    backend, choice = next(choose_auto(workload.op, workload.problem(dtype, H100)))
    return backend, choice.config if choice.source == "tuned" else choice.source


def test_a_result_applies_to_its_bucket_alone(path):
    store.save(path, H100, [entry()])
    assert first_choice() == first_choice(replace(WORKLOAD, m=4000)) == ("cublaslt", "heuristic1_m4096")
    others = [replace(WORKLOAD, m=2048), replace(WORKLOAD, n=4104), replace(WORKLOAD, residual=True)]
    assert {*map(first_choice, others), first_choice(dtype=torch.float16)} == {("native", "heuristic")}


def test_results_for_other_kernel_versions_are_ignored_and_kept(path):
    store.save(path, H100, [entry() | {"kernel_version": "older"}])
    assert first_choice() == ("native", "heuristic")
    store.save(path, H100, [entry()])
    assert len(store.read(path, H100)) == 2


def test_a_config_that_no_longer_exists_gives_way_to_the_default(path):
    store.save(path, H100, [entry() | {"ranking": [{"backend": "native", "config": "gone"}]}])
    assert first_choice() == ("native", "heuristic")


DAMAGES = {
    "truncated": lambda text: text[: len(text) // 2],
    "other_gpu": lambda text: text.replace("H100", "A100"),
    "newer": lambda text: text.replace('"version": 1', '"version": 99'),
    "malformed": lambda text: text.replace('"ranking"', '"rank"'),
    "foreign": lambda text: "[1, 2]",
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_an_unusable_file_warns_once_and_is_kept(path, damage):
    store.save(path, H100, [entry()])
    path.write_text(damaged := DAMAGES[damage](path.read_text()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert first_choice() == first_choice(replace(WORKLOAD, m=8)) == ("native", "heuristic")
    assert len(caught) == 1
    with pytest.raises(store.TuningFileError):
        store.save(path, H100, [entry()])
    assert path.read_text() == damaged


def test_concurrent_saves_lose_nothing(path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: store.save(path, H100, [entry(replace(WORKLOAD, n=8 * n))]), range(1, 17)))
    assert len(store.read(path, H100)) == 16


def test_a_version_1_file_opens_whole():
    stored = ROOT / "tests" / "stored" / "tuning-v1.json"
    assert list(store.read(stored, H100).values()) == json.loads(stored.read_text())["entries"]


@pytest.mark.gpu
def test_tune_saves_a_winner_that_calls_then_use(path):
    assert cli.main(["tune", "--shape", "16x1024x1024", "--backend", "native", "cublaslt", "triton"]) == 0
    (saved,) = json.loads(path.read_text())["entries"]
    assert {place["backend"] for place in saved["ranking"]} == {"native", "cublaslt", "triton"}
    result = fv.explain(
        fv.linear, *GemmWorkload(13, 1024, 1024).sample(tensor_maker(torch.bfloat16, GPU)).args
    )
    winner = saved["ranking"][0]
    assert (result.backend, result.meta["config"]) == (winner["backend"], winner["config"])
    assert result.meta["config_source"] == "tuned"
