"""What a wheel holds and requires, and working from a zip of the repository, which loses symbolic links."""

import ast
import importlib.metadata
import os
import shutil
import sys
import zipfile
from email import message_from_bytes

import pytest
from packaging.requirements import Requirement

import fused_vendor as fv
from fused_vendor.build import cache
from tests.support import ROOT, run_python

KERNEL_FOLDERS = ("cpp", "triton_kernels")
DISTRIBUTIONS = {"cuda": "cuda-bindings"}
BENCHMARK = ["-m", "fused_vendor", "benchmark", "--device", "cpu", "--sizes", "8", "--iters", "3"]
USE_THE_KERNELS = """
import fused_vendor.triton_kernels.norm
from fused_vendor import build, catalog
print(fused_vendor.triton_kernels.norm.__file__)
assert build.recipe.Recipe.of(build.BINDING).files
assert all(kernel.source for backend in ("native", "triton") for kernel in catalog.kernels("linear", backend))
"""


@pytest.fixture
def unzipped(tmp_path):
    """A copy of the project in which each link has become a text file."""
    folder = tmp_path / "unzipped"
    left_out = shutil.ignore_patterns("__pycache__", "prebuilt", *KERNEL_FOLDERS)
    for name in ("fused_vendor", "benchmarks", *KERNEL_FOLDERS):
        shutil.copytree(ROOT / name, folder / name, ignore=left_out)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for name in KERNEL_FOLDERS:
        (folder / "fused_vendor" / name).write_text(f"../{name}")
    return folder


def wheel_of(folder):
    pytest.importorskip("setuptools", minversion="77")
    run_python("-c", "from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=folder)
    (wheel,) = folder.glob("dist/*.whl")
    return wheel


def test_an_unpacked_zip_finds_its_kernels(unzipped):
    assert run_python("-c", USE_THE_KERNELS, cwd=unzipped, PYTHONPATH=None).stdout.startswith(str(unzipped))


def test_a_wheel_made_from_a_zip_holds_every_source_inside_the_package(unzipped):
    def files(name):
        return {str(path.relative_to(unzipped)) for path in (unzipped / name).rglob("*.*")}

    kernels = {f"fused_vendor/{file}" for name in KERNEL_FOLDERS for file in files(name)}
    left_out = tuple(f"benchmarks/{name}/" for name in ("cost_model", "results", "superset_map"))
    benchmarks = {f"fused_vendor/{file}" for file in files("benchmarks") if not file.startswith(left_out)}
    expected = files("fused_vendor") | kernels | benchmarks
    with zipfile.ZipFile(wheel_of(unzipped)) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        assert wheel.filename.endswith("-none-any.whl")


def test_a_wheel_runs_the_benchmark_away_from_any_checkout(unzipped, tmp_path):
    shutil.unpack_archive(wheel_of(unzipped), tmp_path / "site", "zip")
    assert {path.name for path in (tmp_path / "site").iterdir()} == {
        "fused_vendor",
        f"fused_vendor-{fv.__version__}.dist-info",
    }
    report = run_python(*BENCHMARK, cwd=tmp_path, PYTHONPATH=tmp_path / "site").stdout
    assert "linear, 8x8x8" in report.replace("×", "x")


def test_a_checkout_runs_the_benchmark_by_the_same_command():
    assert "bare matmul" in run_python(*BENCHMARK).stdout


@pytest.mark.parametrize("place", ["triton_kernels", "vllm/third_party/triton_kernels", None])
def test_a_checkout_hides_nobodys_triton_kernels(place, tmp_path):
    """With -S, no installed package can take part."""
    if place:
        (tmp_path / place).mkdir(parents=True)
        (tmp_path / place / "__init__.py").write_text("from triton_kernels import norm")
        (tmp_path / place / "norm.py").touch()
    script = "import triton_kernels; print(triton_kernels.norm.__file__)"
    done = run_python("-S", "-c", script, check=False, PYTHONPATH=f"{ROOT}{os.pathsep}{tmp_path}")
    assert done.stdout.strip() == (str(tmp_path / place / "norm.py") if place else "")
    assert place or "No module named 'triton_kernels'" in done.stderr


def test_a_wheel_with_kernels_inside_pins_torch(unzipped):
    cache.export([], unzipped / "fused_vendor" / "prebuilt")
    with zipfile.ZipFile(wheel_of(unzipped)) as wheel:
        (metadata,) = [wheel.read(name) for name in wheel.namelist() if name.endswith("/METADATA")]
    assert cache.torch_pin() in message_from_bytes(metadata).get_all("Requires-Dist")


@pytest.mark.parametrize("installed", ["2.11.0", "2.11.0+cu130"])
def test_only_the_same_build_of_torch_meets_the_pin(monkeypatch, installed):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: installed)
    builds = ["2.11.0", "2.11.0+cu130", "2.11.0+cu126", "2.11.0+cpu", "2.11.1", "2.14.1+cu130"]
    assert list(Requirement(cache.torch_pin()).specifier.filter(builds)) == [installed]


def third_party_imports(folder):
    modules = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    names = {module.partition(".")[0] for module in modules}
    names -= {*sys.stdlib_module_names, "fused_vendor", "benchmarks"}
    return {DISTRIBUTIONS.get(name, name.replace("_", "-")) for name in names}


@pytest.mark.parametrize("folder", ["fused_vendor", "triton_kernels", "benchmarks", "scripts"])
def test_every_import_is_declared(folder):
    toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    project = toml.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    extras = optional if folder in ("benchmarks", "scripts") else ["opencl", "transformers", "triton", "vllm"]
    declared = [*project["dependencies"], *[each for extra in extras for each in optional[extra]]]
    assert third_party_imports(folder) <= {Requirement(each).name for each in declared}
