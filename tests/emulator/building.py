"""Builds the emulator, and kernel libraries that run on it. Both are cached by their content."""

import fcntl
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

from fused_vendor.build import BuildError, cache_dir, toolchain

SOURCES = Path(__file__).parent / "cpp"
RUNTIME = "libcudaemulator.so"
# The version on each symbol keeps a library from binding to the real runtime, which torch has loaded.
RUNTIME_FLAGS = ("-O1", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-Wl,--default-symver")


def _run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise BuildError("build_failed", f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}")


def _cached(name, inputs, make):
    """The folder of the files that `make` builds and returns. One process builds, and the others wait."""
    folder = cache_dir() / "emulator" / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (kept := Path(scratch, "kept")).mkdir()
                for file in make(Path(scratch)):
                    Path(scratch, file).rename(kept / file)
                kept.rename(folder)
    return folder


@functools.cache
def runtime():
    toolkit = toolchain.find_toolkit()

    def make(folder):
        flags = [*RUNTIME_FLAGS, f"-Wl,-soname,{RUNTIME}", "-isystem", toolkit.home / "include"]
        _run([*toolchain.host_compiler_command(), *flags, SOURCES / "runtime.cpp", "-o", RUNTIME], folder)
        return [RUNTIME]

    sources = [file.read_bytes() for file in sorted(SOURCES.iterdir())]
    return _cached("runtime", (sources, RUNTIME_FLAGS, toolkit.version), make) / RUNTIME


def library(recipe):
    """A folder with the recipe's host code in variant.so, and its kernels in variant.ptx."""
    virtual = recipe.spec.arch.replace("sm_", "compute_")
    flags = [
        flag for flag in recipe.compile_flags if not flag.startswith(("-gencode", "-Xptxas", "-Xfatbin"))
    ]
    flags += [f"-gencode=arch={virtual},code={virtual}", "-lineinfo", "-keep"]

    def make(folder):
        compiler = toolchain.host_compiler_command()
        _run(
            [toolchain.find_toolkit().home / "bin" / "nvcc", *flags, "-c", recipe.lay_out(folder).name],
            folder,
        )
        _run([*compiler, "-shared", "-Wl,--no-undefined", "variant.o", runtime(), "-o", "variant.so"], folder)
        return ["variant.so", "variant.ptx"]

    return _cached(recipe.spec.name, (recipe.portable_name, toolchain.find_toolkit().version, flags), make)
