"""The environment that the scripts make, and the command that builds the GPU tests' kernels."""

import subprocess

from tests.support import run_python

BACKEND = """
import importlib.util

def get_requires_for_build_wheel(config_settings=None):
    raise SystemExit(f"the build sees torch: {importlib.util.find_spec('torch') is not None}")
"""


def test_a_build_by_pip_does_not_see_the_inherited_packages(tmp_path):
    """An old setuptools among them would hide the one that pyproject.toml asks for."""
    create = "import sys, pathlib, scripts.prepare_environment as p; p.create(pathlib.Path(sys.argv[1]))"
    run_python("-c", create, tmp_path / "venv")
    (tmp_path / "backend.py").write_text(BACKEND)
    system = ["[build-system]", "requires = []", "build-backend = 'backend'", "backend-path = ['.']"]
    (tmp_path / "pyproject.toml").write_text("\n".join(system))

    def run(*arguments):
        command = [tmp_path / "venv" / "bin" / "python", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert run("-c", "import importlib.util; assert importlib.util.find_spec('torch')").returncode == 0
    assert "the build sees torch: False" in run("-m", "pip", "wheel", "--no-index", ".").stderr


def test_a_rehearsal_finds_the_kernels_of_a_gpu_test():
    test = "tests/gemm/test_numbers.py::test_infinity_passes_through_each_activation"
    names = run_python("-m", "tests.build_ahead", "--list", "--jobs=1", test).stdout.split()
    assert {name.partition("_")[0] for name in names} == {"native", "cutlass", "triton"}
    assert any(name.endswith("_silu_residual") for name in names)
