"""Finds the compilers, headers and libraries, or says what is missing and how to get it."""

import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from fused_vendor.build.spec import BuildError

CHECKOUT_CUTLASS = Path(__file__).resolve().parents[2] / "external" / "cutlass"
OLDEST_CUTLASS = (4, 2)
# The newest part of CUDA that any kernel calls, and the toolkit that brought it.
NEWEST_CALL, NEWEST_CALL_SINCE = "cudaGetDriverEntryPointByVersion", (12, 5)


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str

    @property
    def builds_every_kernel(self) -> bool:
        return tuple(map(int, self.version.split("."))) >= NEWEST_CALL_SINCE


@dataclass(frozen=True)
class Cutlass:
    include: Path
    version: str  # for a checkout, followed by a hash of its headers


def _package_folders(name: str) -> list[Path]:
    """Where a top-level package lies, without importing it."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def torch_cuda_major() -> str:
    if torch.version.cuda is None:
        found = f"torch {torch.__version__} was built without CUDA"
        raise BuildError("torch_without_cuda", f"{found}. Install a CUDA build from pytorch.org.")
    return torch.version.cuda.split(".")[0]


def _nvidia_wheel_folders() -> list[Path]:
    # CUDA 13 wheels share one folder; CUDA 12 wheels have one each.
    names = (f"cu{torch_cuda_major()}", "cuda_runtime", "cublas")
    return [root / name for root in _package_folders("nvidia") for name in names if (root / name).is_dir()]


def _nvcc_candidates() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        yield Path(home, "bin", "nvcc")
    else:
        if on_path := shutil.which("nvcc"):
            yield Path(on_path)
        yield Path("/usr/local/cuda/bin/nvcc")
    for folder in _nvidia_wheel_folders():
        yield folder / "bin" / "nvcc"


def _identify(nvcc: Path) -> Toolkit | None:
    def ask(*arguments: str) -> str:
        command: list[Path | str] = [nvcc.resolve(), *arguments]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        return result.stdout + result.stderr

    try:
        version = re.search(r"\bV(\d+\.\d+\.\d+)", ask("--version"))
        # nvcc may be a wrapper script, so only it knows where its toolkit is.
        here = re.search(r"^#\$ _HERE_=(.*)$", ask("--dryrun", "-E", "-x", "cu", os.devnull), re.MULTILINE)
    except OSError:
        return None
    if version is None:
        return None
    return Toolkit((Path(here[1]) if here else nvcc.parent).resolve().parent, version[1])


def compiler_wheels() -> str:
    """The pip requirement for an nvcc that fits torch. Such wheels exist from CUDA 13 on."""
    return f"cuda-toolkit[nvcc,cccl,crt,nvvm]=={torch.version.cuda}.*"


def _toolkit_advice() -> str:
    major = torch_cuda_major()
    if int(major) >= 13:
        return f'Install CUDA toolkit {major}.x and set CUDA_HOME, or run: pip install "{compiler_wheels()}"'
    return "Install CUDA toolkit {0}.{1} or a later {0}.x, and set CUDA_HOME".format(*NEWEST_CALL_SINCE)


@functools.cache
def find_toolkit() -> Toolkit:
    """The first CUDA toolkit of torch's major version: kernels share torch's CUDA runtime.

    One that can build only some of the kernels is taken only if there is no better.
    """
    major, advice = torch_cuda_major(), _toolkit_advice()
    others = []
    for toolkit in filter(None, map(_identify, _nvcc_candidates())):
        if toolkit.version.startswith(f"{major}.") and toolkit.builds_every_kernel:
            return toolkit
        others.append(toolkit)
    if old := [each for each in others if each.version.startswith(f"{major}.")]:
        return old[0]
    if others:
        found = f"nvcc in {others[0].home} is {others[0].version}, but torch uses CUDA {torch.version.cuda}"
        raise BuildError("nvcc_version_mismatch", f"{found}. {advice}")
    raise BuildError("nvcc_not_found", f"nvcc was not found. {advice}")


def check_toolkit_can_build(sources: Iterable[bytes]) -> None:
    toolkit = find_toolkit()
    if not toolkit.builds_every_kernel and any(NEWEST_CALL.encode() in text for text in sources):
        raise BuildError(
            "nvcc_too_old",
            f"nvcc in {toolkit.home} is {toolkit.version}, which lacks the {NEWEST_CALL} that the native "
            f"GEMM kernels call. {_toolkit_advice()}",
        )


def find_cuda_file(pattern: str, reason: str) -> Path:
    """A header or library: from the wheels that torch itself loads if it can, else from the toolkit."""
    home = find_toolkit().home
    subfolders = ("include", "lib64", "lib", f"lib/{sysconfig.get_config_var('MULTIARCH')}")
    for root in (*_nvidia_wheel_folders(), home):
        for subfolder in subfolders:
            if (root / subfolder / pattern).is_file():
                return root / subfolder / pattern
    advice = "Install the full CUDA toolkit, or torch from PyPI, which brings those wheels."
    raise BuildError(reason, f"{pattern} is neither in {home} nor in NVIDIA's wheels. {advice}")


@functools.cache
def find_cudart() -> Path:
    return find_cuda_file(f"libcudart.so.{torch_cuda_major()}", "cudart_not_found")


@functools.cache
def find_cublaslt() -> tuple[Path, Path]:
    """The folder of cublasLt.h, and the library."""
    header = find_cuda_file("cublasLt.h", "cublaslt_not_found")
    return header.parent, find_cuda_file(f"libcublasLt.so.{torch_cuda_major()}", "cublaslt_not_found")


def _cutlass_at(root: Path, *, editable: bool) -> Cutlass:
    include = root.resolve() / "include"
    advice = 'Run: pip install "nvidia-cutlass>=4.2", or point CUTLASS_DIR at a checkout of 4.2 or later.'
    if not (include / "cutlass" / "cutlass.h").is_file():
        raise BuildError("cutlass_not_found", f"{root} has no include/cutlass/cutlass.h. {advice}")
    header = include / "cutlass" / "version.h"
    text = header.read_text() if header.is_file() else ""
    numbers = re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", text)
    version = ".".join(numbers)
    if tuple(map(int, numbers)) < OLDEST_CUTLASS:
        raise BuildError("cutlass_too_old", f"CUTLASS in {root} is {version or 'older than 4.2'}. {advice}")
    if editable:
        # A checkout changes from commit to commit while its version stays the same.
        digest = hashlib.sha256()
        for path in sorted(path for path in include.rglob("*") if path.is_file()):
            digest.update(path.read_bytes())
        version += f"+{digest.hexdigest()[:12]}"
    return Cutlass(include, version)


@functools.cache
def find_cutlass() -> Cutlass:
    if chosen := os.environ.get("CUTLASS_DIR"):
        return _cutlass_at(Path(chosen).expanduser(), editable=True)
    if (CHECKOUT_CUTLASS / "include").is_dir():
        return _cutlass_at(CHECKOUT_CUTLASS, editable=True)
    for folder in _package_folders("cutlass_library"):
        if (folder / "source").is_dir():
            return _cutlass_at(folder / "source", editable=False)
    advice = 'Run: pip install "nvidia-cutlass>=4.2", or set CUTLASS_DIR.'
    raise BuildError("cutlass_not_found", f"The CUTLASS headers were not found. {advice}")


def host_compiler_command() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def find_host_compiler() -> Path:
    name = host_compiler_command()[0]
    if found := shutil.which(name):
        return Path(found)
    raise BuildError(
        "compiler_not_found", f"The C++ compiler {name!r} was not found. Install g++, or set CXX."
    )


def find_ninja() -> Path:
    # The second place serves a virtual environment that has not been activated.
    if found := shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts")):
        return Path(found)
    raise BuildError("ninja_not_found", "ninja was not found. Run: pip install ninja")


def find_python_headers() -> Path:
    folder = Path(sysconfig.get_path("include", scheme="posix_prefix"))
    if (folder / "Python.h").is_file():
        return folder
    advice = "Install Python's development package, such as python3-dev."
    raise BuildError("python_headers_not_found", f"Python.h is not in {folder}. {advice}")


@functools.cache
def missing_tool(needs: tuple[str, ...] = ()) -> BuildError | None:
    """What stands in the way of compiling, if anything. Prebuilt libraries load regardless."""
    try:
        find_toolkit()
        find_cudart()
        if "cutlass" in needs:
            find_cutlass()
        if "cublaslt" in needs:
            find_cublaslt()
        find_host_compiler()
        find_ninja()
        find_python_headers()
    except BuildError as error:
        return error
    return None
