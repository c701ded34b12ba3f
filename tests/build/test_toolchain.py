"""Finding the tools, and saying what is missing."""

import pytest

from fused_vendor.build import BuildError, toolchain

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
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\necho V{version}\n")
        (tmp_path / "bin/nvcc").chmod(0o755)
    with pytest.raises(BuildError, match="Install CUDA toolkit") as caught:
        find_toolkit()
    assert caught.value.reason == reason
