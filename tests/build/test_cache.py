"""The cache's keys, locks and failures, with a tiny library compiled by the real tools."""

import ctypes
import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import filelock
import psutil
import pytest
import torch

from fused_vendor import build
from fused_vendor.build import builder, cache, compiler, jobs, recipe, toolchain
from fused_vendor.build.recipe import Recipe
from tests.support import ROOT

pytestmark = pytest.mark.compile
SPEC = build.BuildSpec("tiny", "tiny.cu", "sm_90a", (("ANSWER", "42"),))
SOURCE = """
#include "answer.h"
__global__ void kernel() { asm volatile("wgmma.fence.sync.aligned;"); }  // assembles for sm_90a alone
extern "C" __attribute__((visibility("default"))) int answer() { return kAnswer; }
"""
LOAD = """
import ctypes, os, pathlib, sys
from fused_vendor import build
build.recipe.SOURCE_ROOT = pathlib.Path(sys.argv[1])
for _ in range(int(sys.argv[2])):  # they share one import of torch, and so start at the same moment
    os.fork()
(path,) = build.ensure([build.BuildSpec("tiny", "tiny.cu", "sm_90a", (("ANSWER", "42"),))])
os.write(1, b"%d %d," % (ctypes.CDLL(str(path)).answer(), path.stat().st_ino))
"""


@pytest.fixture
def sources(tmp_path, monkeypatch):
    folder = tmp_path / "the sources"
    folder.mkdir()
    (folder / "tiny.cu").write_text(SOURCE)
    (folder / "answer.h").write_text("constexpr int kAnswer = ANSWER;")
    monkeypatch.setattr(recipe, "SOURCE_ROOT", folder)
    monkeypatch.setenv("FUSED_VENDOR_CACHE_DIR", str(tmp_path / "a cache with spaces"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    return folder


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The bytes of a small shared library."""
    path = tmp_path_factory.mktemp("whole") / "library.so"
    command = [toolchain.find_host_compiler(), "-shared", "-fPIC", "-s", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=b'extern "C" int answer() { return 42; }', check=True)
    return path.read_bytes()


@pytest.fixture
def quick_builds(sources, whole, tmp_path, monkeypatch):
    """Every build gives `whole` at once. The package's prebuilt libraries move to a temporary folder."""

    def compile_(self, recipe, folder, log):
        log.touch()
        (folder / "built.so").write_bytes(whole)
        return folder / "built.so"

    monkeypatch.setattr(builder.Compiler, "compile", compile_)
    monkeypatch.setattr(cache, "PREBUILT_DIR", tmp_path / "prebuilt" / cache.FORMAT)
    (sources / "common").mkdir()
    (sources / build.BINDING.source).touch()


def start_loading(sources, doublings=0):
    return subprocess.Popen(
        [sys.executable, "-c", LOAD, sources, str(doublings)], cwd=ROOT, stdout=subprocess.PIPE, text=True
    )


def test_eight_processes_share_one_build(sources):
    output, _ = start_loading(sources, doublings=3).communicate(timeout=600)
    (library,) = build.ensure([SPEC])
    assert output == f"42 {library.stat().st_ino}," * 8


def test_a_killed_build_is_redone(sources):
    victim = start_loading(sources)
    while not list(build.cache_dir().glob("**/variant.cu")):
        assert victim.poll() is None
        time.sleep(0.02)
    for process in [psutil.Process(victim.pid), *psutil.Process(victim.pid).children(recursive=True)]:
        subprocess.run(["kill", "-9", str(process.pid)], capture_output=True)
    victim.communicate()
    assert not list(build.cache_dir().glob("*/*.so"))
    assert start_loading(sources).communicate(timeout=600)[0].startswith("42 ")
    assert not list(build.cache_dir().glob("**/variant.cu"))


def test_an_interrupted_build_stops_its_compiler_and_starts_no_other(sources, tmp_path, monkeypatch):
    def interrupt(*_):
        while not (tmp_path / "started").exists():
            time.sleep(0.02)
        raise KeyboardInterrupt

    hang = f"echo $$ >> {tmp_path}/ids; touch {tmp_path}/started; exec sleep 1000"
    monkeypatch.setattr(compiler, "_commands", lambda *_: [["sh", "-c", hang]] * 2)
    monkeypatch.setattr(builder, "wait", interrupt)
    monkeypatch.setenv("MAX_JOBS", "1")
    with pytest.raises(KeyboardInterrupt):
        build.ensure([SPEC, replace(SPEC, name="second")])
    (only,) = (tmp_path / "ids").read_text().split()
    assert not psutil.pid_exists(int(only))


def test_whatever_shapes_a_library_changes_its_name(sources, monkeypatch):
    spec = replace(SPEC, needs=("cutlass",))
    names = [
        Recipe.of(each).cache_name for each in (spec, replace(spec, arch="sm_80"), replace(spec, defines=()))
    ]
    toolkit, cutlass = toolchain.find_toolkit(), toolchain.find_cutlass()
    for change in [
        lambda: (sources / "answer.h").write_text("constexpr int kAnswer = 7;"),
        lambda: monkeypatch.setattr(recipe, "KERNEL_FLAGS", ("-O1",)),
        lambda: monkeypatch.setattr(torch, "__version__", "9.9"),
        lambda: monkeypatch.setattr(toolchain, "find_toolkit", lambda: replace(toolkit, version="13.99.0")),
        lambda: monkeypatch.setattr(toolchain, "find_cutlass", lambda: replace(cutlass, version="9.9.9")),
    ]:
        change()
        names.append(Recipe.of(spec).cache_name)
    assert len(set(names)) == len(names)
    (sources / "unrelated.h").write_text("")
    assert Recipe.of(spec).cache_name == names[-1]


def test_a_compile_error_is_quoted_and_the_other_builds_finish(sources):
    with pytest.raises(build.BuildError, match="nonsense") as caught:
        build.ensure([replace(SPEC, name="broken", defines=(("ANSWER", "nonsense"),)), SPEC])
    assert caught.value.reason == "build_failed"
    assert [path.name.split("-")[0] for path in build.cache_dir().glob("*/*.so")] == ["tiny"]


def test_an_unwritable_cache_says_what_to_set(sources, monkeypatch):
    monkeypatch.setenv(
        "FUSED_VENDOR_CACHE_DIR", os.path.join(os.devnull, "cache")
    )  # root cannot write here either
    with pytest.raises(build.BuildError, match="Set FUSED_VENDOR_CACHE_DIR") as caught:
        build.ensure([SPEC])
    assert caught.value.reason == "cache_not_writable"


def test_a_full_cache_says_so(sources, monkeypatch):
    monkeypatch.setattr(builder.Compiler, "compile", lambda *_: None)
    monkeypatch.setattr(builder.shutil, "disk_usage", lambda _: psutil.disk_usage("/")._replace(free=0))
    with pytest.raises(build.BuildError, match="no space left"):
        build.ensure([SPEC])


def test_a_warm_cache_is_never_written_to(sources):
    def listing():
        return json.dumps(
            sorted((str(path), path.stat().st_mtime_ns) for path in build.cache_dir().rglob("*"))
        )

    built, before = build.ensure([SPEC]), listing()
    assert build.ensure([SPEC]) == built
    assert listing() == before


DAMAGES = {
    "empty": lambda data: b"",
    "part of the header": lambda data: data[:20],
    "half": lambda data: data[: len(data) // 2],
    "one byte short": lambda data: data[:-1],
    "ends in zeros": lambda data: data[:4096].ljust(len(data), b"\0"),
    "garbage": lambda data: data[::-1],
    "garbage after the magic number": lambda data: data[:16].ljust(len(data), b"\xff"),
}


@pytest.mark.parametrize("spec", [SPEC, build.BINDING], ids=["kernel", "binding"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_library_is_rebuilt(quick_builds, whole, spec, damage):
    (library,) = build.ensure([spec])
    library.write_bytes(DAMAGES[damage](whole))
    assert build.ensure([spec]) == [library]
    assert library.read_bytes() == whole
    assert ctypes.CDLL(str(library)).answer() == 42


def test_a_damaged_library_in_a_read_only_cache_is_named(quick_builds, whole, monkeypatch):
    def refuse(*_, **__):  # file modes would not stop root
        raise PermissionError("Read-only file system")

    sound, damaged = build.ensure([build.BINDING, SPEC])
    damaged.write_bytes(whole[:4096])
    monkeypatch.setattr(filelock, "FileLock", refuse)
    assert build.ensure([build.BINDING]) == [sound]
    with pytest.raises(build.BuildError, match=rf"{damaged.name} is damaged.* Set FUSED_VENDOR") as caught:
        build.ensure([SPEC])
    assert caught.value.reason == "cache_not_writable"


def test_a_damaged_prebuilt_library_is_passed_over_or_else_named(quick_builds, whole, monkeypatch):
    (cached,) = build.ensure([build.BINDING])
    cache.export([build.BINDING], cache.PREBUILT_DIR.parent)
    (prebuilt,) = build.ensure([build.BINDING])
    assert prebuilt != cached and build.has_prebuilt()

    prebuilt.write_bytes(whole[:4096])
    cached.unlink()
    assert build.ensure([build.BINDING]) == [cached]
    assert cached.read_bytes() == whole and not build.has_prebuilt()

    def no_toolkit():
        raise build.BuildError("nvcc_not_found", "nvcc was not found.")

    monkeypatch.setattr(toolchain, "find_toolkit", no_toolkit)
    with pytest.raises(build.BuildError, match=rf"{prebuilt.name} is damaged.* nvcc was not found"):
        build.ensure([build.BINDING])


def test_jobs_are_capped_by_memory(monkeypatch):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr(jobs, "usable_cores", lambda: 16)
    monkeypatch.setattr(jobs, "usable_memory", lambda: 16 * 2**30)
    assert jobs.job_count([replace(SPEC, needs=("cutlass",))] * 20) == 4
    assert jobs.job_count([SPEC] * 20) == 8
    monkeypatch.setenv("MAX_JOBS", "3")
    assert jobs.job_count([SPEC] * 20) == 3
