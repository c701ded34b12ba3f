"""Finding the tools, and saying what is missing."""

import pytest
import torch

from fused_vendor.build import BINDING, BuildError, BuildSpec, builder, ensure, toolchain

find_cutlass, find_toolkit = toolchain.find_cutlass.__wrapped__, toolchain.find_toolkit.__wrapped__


def cutlass_checkout(root, major, minor):
    headers = root / "include" / "cutlass"
    headers.mkdir(parents=True)
    (headers / "cutlass.h").touch()
    numbers = {"MAJOR": major, "MINOR": minor, "PATCH": 0}
    (headers / "version.h").write_text(
        "".join(f"#define CUTLASS_{part} {n}\n" for part, n in numbers.items())
    )
    return root


def fake_nvcc(home, version):
    nvcc = home / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho V{version}\n")
    nvcc.chmod(0o755)
    return nvcc


def test_cutlass_comes_from_the_variable_then_external_then_the_wheel(tmp_path, monkeypatch):
    monkeypatch.delenv("CUTLASS_DIR", raising=False)
    monkeypatch.setattr(toolchain, "CHECKOUT_CUTLASS", tmp_path / "external")
    wheel = tmp_path / "cutlass_library"
    monkeypatch.setattr(toolchain, "_package_folders", lambda name: [wheel])
    cutlass_checkout(wheel / "source", 4, 2)
    assert find_cutlass().version == "4.2.0"
    cutlass_checkout(tmp_path / "external", 4, 3)
    assert find_cutlass().version.startswith("4.3.0+")
    monkeypatch.setenv("CUTLASS_DIR", str(cutlass_checkout(tmp_path / "chosen", 5, 0)))
    version = find_cutlass().version
    assert version.startswith("5.0.0+")
    (tmp_path / "chosen/include/cutlass/cutlass.h").write_text("// edited")
    assert find_cutlass().version != version


def test_an_old_cutlass_is_refused_with_advice(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_DIR", str(cutlass_checkout(tmp_path, 3, 9)))
    with pytest.raises(BuildError, match=r"is 3\.9\.0\. Run: pip install") as caught:
        find_cutlass()
    assert caught.value.reason == "cutlass_too_old"


@pytest.mark.parametrize(
    ("version", "reason"), [(None, "nvcc_not_found"), ("11.8.89", "nvcc_version_mismatch")]
)
def test_a_missing_or_unfit_nvcc_gets_advice(tmp_path, monkeypatch, version, reason):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(toolchain, "_nvidia_wheel_folders", list)
    if version:
        fake_nvcc(tmp_path, version)
    with pytest.raises(BuildError, match="Install CUDA toolkit") as caught:
        find_toolkit()
    assert caught.value.reason == reason


@pytest.mark.parametrize(
    ("versions", "chosen"),
    [
        (["12.4.131", "13.0.88", "12.5.40", "12.9.86"], "12.5.40"),
        (["12.0.140", "12.10.1"], "12.10.1"),
        (["13.0.88", "12.4.131", "12.0.140"], "12.4.131"),
    ],
)
def test_a_toolkit_that_builds_every_kernel_is_preferred(tmp_path, monkeypatch, versions, chosen):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    candidates = [fake_nvcc(tmp_path / version, version) for version in versions]
    monkeypatch.setattr(toolchain, "_nvcc_candidates", lambda: candidates)
    assert find_toolkit().version == chosen


@pytest.mark.parametrize("version", ["12.0.140", "12.4.131"])
def test_an_old_nvcc_is_refused_for_just_the_kernels_that_it_cannot_build(tmp_path, monkeypatch, version):
    monkeypatch.setenv("FUSED_VENDOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(toolchain, "find_toolkit", lambda: toolchain.Toolkit(tmp_path, version))
    monkeypatch.setattr(toolchain, "missing_tool", lambda needs: None)
    started = []
    monkeypatch.setattr(builder, "_build_all", lambda missing: started.extend(missing) or [])
    sources = {"tiled": "native_fused/gemm/tiled.cu", "cublaslt": "cublaslt_fused/gemm.cu"}
    with pytest.raises(BuildError, match=rf"is {version}, .* Install CUDA toolkit 12\.5 or") as caught:
        ensure([BINDING, *[BuildSpec(name, source, "sm_90a") for name, source in sources.items()]])
    assert caught.value.reason == "nvcc_too_old"
    assert [recipe.spec.name for recipe, _ in started] == [BINDING.name, "cublaslt"]
