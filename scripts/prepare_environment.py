"""Makes a virtual environment with the project's dependencies and the given extras.

The environment sees the packages of the Python that runs this, and never changes them. So on a machine that
already has everything, nothing is downloaded.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import itertools
import json
import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Without it the CUTLASS back end is skipped, which should not stop an offline machine.
OPTIONAL_EXTRA = "cutlass"
# Nor should these, which only a few tests need.
SELDOM_NEEDED = ("expecttest", "setuptools>=")
PIP = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--quiet"]
if not sys.dont_write_bytecode:
    # Most modules are never imported, and the rest get their bytecode when they are.
    PIP.append("--no-compile")


def inheritance() -> list[str]:
    """The lines of a .pth file that shows this Python's packages to another."""
    sites = [*[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE), *site.getsitepackages()]
    # When pip builds a package, it hides only folders that are named on plain lines. Any other would
    # come before the build's own tools, and an old setuptools there cannot read pyproject.toml.
    plain = itertools.dropwhile(lambda path: path not in sites, sys.path)
    return [*plain, *[f"import site; site.addsitedir({path!r})" for path in sites]]


def create(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, symlinks=True)
    if Path(sys.prefix).resolve() != folder.resolve():
        query = [str(python), "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
        packages = Path(subprocess.check_output(query, text=True).strip())
        if packages.parent.name != "python{}.{}".format(*sys.version_info):
            raise SystemExit(f"{folder} was made by another version of Python. Delete it, or use that one.")
        (packages / "inherited.pth").write_text("".join(f"{line}\n" for line in inheritance()))
    if subprocess.run([python, "-m", "pip", "--version"], capture_output=True).returncode:
        subprocess.run([python, "-m", "ensurepip"], check=True)
    return python


def is_met_offline(requirements: list[str]) -> bool:
    offline = [*PIP, "--no-index", *requirements]
    if subprocess.run(offline, capture_output=True).returncode == 0:
        return True
    # If all are there already, what they pin in turn is left to whoever installed them.
    plan = subprocess.run([*offline, "--no-deps", "--dry-run", "--report=-"], capture_output=True)
    return plan.returncode == 0 and not json.loads(plan.stdout)["install"]


def install(requirements: list[str], *, needed: bool = True) -> None:
    print("Installing", " ".join(requirements), file=sys.stderr, flush=True)
    if subprocess.run([*PIP, *["--retries=1"] * (not needed), *requirements], stdout=sys.stderr).returncode:
        if needed:
            raise SystemExit("These packages are needed, and could not be installed.")
        print("Going on without them.", file=sys.stderr)
    importlib.invalidate_caches()


def install_compiler(requirement: str) -> None:
    """nvcc wants the runtime's headers in its own folder, so an inherited runtime is installed here again."""
    install([requirement], needed=False)
    for runtime in itertools.islice(importlib.metadata.distributions(name="nvidia-cuda-runtime"), 1):
        if not Path(str(runtime.locate_file(""))).is_relative_to(sys.prefix):
            install(["--ignore-installed", "--no-deps", f"{runtime.name}=={runtime.version}"], needed=False)


def fill(extras: list[str]) -> None:
    """Runs inside the new environment."""
    toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "pip._vendor.tomli")
    project = toml.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    wanted = [*project["dependencies"], *[each for extra in extras for each in optional[extra]]]
    if not is_met_offline(wanted):
        required = [each for each in wanted if not each.startswith(SELDOM_NEEDED)]
        if wanted == required or not is_met_offline(required):
            install(required)
        if wanted != required:
            install(wanted, needed=False)

    sys.path.insert(0, str(ROOT))
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    import torch

    from fused_vendor.build import toolchain

    missing = toolchain.missing_tool((OPTIONAL_EXTRA,))
    if missing and missing.reason in ("nvcc_not_found", "nvcc_version_mismatch") and torch.version.cuda:
        install_compiler(toolchain.compiler_wheels())
    try:
        toolchain.find_cutlass()
    except toolchain.BuildError:
        install(optional[OPTIONAL_EXTRA], needed=False)
    if "test" in extras and not torch.cuda.is_available() and torch.__version__ < "2.12":
        old_numpy = ["numpy<2.4"]  # for the interpreter of this torch's Triton
        if not is_met_offline(old_numpy):
            install(old_numpy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("extras", nargs="*")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        fill(arguments.extras)
    else:
        python = create(arguments.folder.absolute())
        os.execv(python, [str(python), __file__, *sys.argv[1:], "--inside"])


if __name__ == "__main__":
    main()
