"""Tuning files, and the command that writes them."""

import contextlib
import hashlib
import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

import fused_vendor as fv
from fused_vendor import build, cli
from fused_vendor.build.sources import files_behind
from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.core.op import OPS
from fused_vendor.runtime.selection import choose_auto
from fused_vendor.runtime.tuning import store
from fused_vendor.runtime.tuning.entries import understood
from fused_vendor.tools import tuner
from fused_vendor.tools.workloads import GemmWorkload, tensor_maker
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


def test_every_op_has_a_kernel_version():
    assert hashlib.sha256().hexdigest()[:12] not in map(store.kernel_version, OPS.values())


@pytest.mark.parametrize(
    "file, used, unused",
    [
        ("cpp/native_fused/gemm/tiled.cu", "cpp/common/activations.cuh", "cpp/native_fused/rows/rows.cuh"),
        ("triton_kernels/conv.py", "triton_kernels/activations.py", "triton_kernels/softmax.py"),
    ],
)
def test_a_kernel_version_covers_what_the_kernel_includes(file, used, unused):
    assert files_behind(file) & {file, used, unused} == {file, used}


def test_results_for_other_kernel_versions_are_ignored_and_kept(path):
    store.save(path, H100, [entry() | {"kernel_version": "older"}])
    assert first_choice() == ("native", "heuristic")
    store.save(path, H100, [entry()])
    assert len(store.read(path, H100)) == 2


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


def write_entries(path, *entries, **fields):
    content = {"format": store.FORMAT, "version": 1, "gpu": store.gpu_name(H100), "entries": entries}
    path.write_text(json.dumps(content | fields))


def warnings_of_two_calls():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first_choice()
        first_choice(replace(WORKLOAD, m=4000))
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    "change",
    [
        {"op": "Linear"},
        {"dtype": "bf16"},
        {"dtype": "torch.bfloat16 "},
        {"bucket": "4000X4096X4096, GELU"},
        {"bucket": "4096,4096,4096,gelu"},
        {"ranking": [{"backend": "cuBLASLt", "config": "Heuristic1_m4096"}]},
    ],
    ids=str,
)
def test_an_entry_whose_meaning_is_plain_is_used(path, change):
    write_entries(path, entry() | change)
    assert not warnings_of_two_calls()
    assert first_choice() == ("cublaslt", "heuristic1_m4096")


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        ({"op": "lineal"}, "op 'lineal'"),
        ({"dtype": "int8"}, "dtype 'int8'"),
        ({"bucket": "4096x4096x4096,glue"}, "part 'glue'"),
        ({"bucket": "4096x4096"}, "MxNxK"),
        ({"ranking": [{"backend": "natve", "config": "a"}]}, "backend 'natve'"),
        ({"ranking": [{"backend": "native", "config": "gone"}]}, "configuration 'gone'"),
    ],
    ids=str,
)
def test_an_unclear_entry_gets_one_warning_and_is_kept(path, change, culprit):
    write_entries(path, unclear := entry() | change, comment="mine")
    (message,) = warnings_of_two_calls()
    assert culprit in message
    assert f"entry {unclear['op']} {unclear['bucket']} {unclear['dtype']}" in message
    assert first_choice() == ("native", "heuristic")
    store.save(path, H100, [entry(replace(WORKLOAD, n=8))])
    saved = json.loads(path.read_text())
    assert (saved["entries"][0], saved["comment"]) == (unclear, "mine")


def test_every_bucket_that_tune_writes_reads_back_as_it_is():
    full = GemmWorkload(300, 64, 63, transposed_weight=True, output_scale=True, fp32_residual=True)
    entries = [
        tuner.entry_for(replace(full, activation=activation), dtype, H100, TIMES)
        for activation in ACTIVATIONS
        for dtype in (torch.float16, torch.float32)
    ]
    entries.append(entry() | {"bucket": replace(full.problem(torch.float32, H100), tf32=True).bucket()})
    assert [understood(each) for each in entries] == [(each, []) for each in entries]


def test_a_second_entry_for_the_same_calls_is_reported_until_tune_replaces_both(path):
    write_entries(path, entry(), entry() | {"op": "LINEAR"})
    (message,) = warnings_of_two_calls()
    assert "replaces an earlier entry" in message
    store.save(path, H100, [entry()])
    assert json.loads(path.read_text())["entries"] == [entry()]


def test_only_a_missing_file_that_was_named_gets_a_warning(path, monkeypatch):
    (message,) = warnings_of_two_calls()
    assert f"{path}, which does not exist" in message
    monkeypatch.setenv("FUSED_VENDOR_TUNING_FILE", os.devnull)
    assert not warnings_of_two_calls()
    monkeypatch.delenv("FUSED_VENDOR_TUNING_FILE")
    monkeypatch.setenv("FUSED_VENDOR_CACHE_DIR", str(path.parent))
    assert not warnings_of_two_calls()


def test_a_malformed_entry_names_its_field(path):
    write_entries(path, entry(), entry() | {"ranking": [{"backend": "native", "config": None}]})
    with pytest.raises(
        store.TuningFileError, match=r"entries\[1\].ranking\[0\].config must be text, not null"
    ):
        store.read(path, H100)


@pytest.fixture
def raced(monkeypatch):
    """The races that `tune` starts on a pretended H100, where any with 32 rows runs out of memory."""
    races = []

    def measure(workload, dtype, device, field):
        races.append((workload.m, dtype, {each.backend for each, _ in field}))
        if workload.m == 32:
            raise torch.OutOfMemoryError
        return TIMES

    monkeypatch.setattr(cli.tune, "parse_device", lambda text: H100)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: Mock(total_memory=80 * 2**30))
    monkeypatch.setattr(tuner, "build_all", lambda wanted: None)
    monkeypatch.setattr(tuner, "measure", measure)
    return races


def test_tune_uses_repeated_flags_and_goes_on_after_running_out_of_memory(path, raced, capsys):
    flags = "--shape 32x64x64 --shape 16x64x64 --dtype fp16 --dtype bf16 --backend native --backend cutlass"
    assert cli.main(["tune", *flags.split()]) == 1
    dtypes = (torch.float16, torch.bfloat16)
    assert raced == [(m, dtype, {"native", "cutlass"}) for m in (32, 16) for dtype in dtypes]
    assert [key[1:3] for key in store.read(path, H100)] == [("16x64x64", "float16"), ("16x64x64", "bfloat16")]
    assert "32×64×64 in torch.float16 was skipped: it ran out of memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shape 200000x200000x64", "is too large"),
        ("--file /proc/tuning.json", "cannot be written"),
        (f"--file {os.devnull}", "must be a regular file"),
    ],
)
def test_tune_refuses_before_it_races(path, raced, flags, message, capsys):
    assert cli.main(["tune", "--shape", "16x64x64", *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert not raced
