"""Turns a BuildSpec into sources and flags, and names the library after everything that shapes it."""

from __future__ import annotations

import hashlib
import platform
import posixpath
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

from fused_vendor.build import toolchain
from fused_vendor.build.sources import KERNEL_ROOT, read_behind
from fused_vendor.build.spec import BINDING, BuildError, BuildSpec
from fused_vendor.core.activations import ACTIVATIONS

SOURCE_ROOT = KERNEL_ROOT / "cpp"

# No flag holds an absolute path: each is relative to the build folder, where `Recipe.lay_out` puts links.
# That keeps keys the same on every machine, and spaces in paths away from the shell.
HOST_FLAGS = ("-O3", "-DNDEBUG", "-fvisibility=hidden", "-fvisibility-inlines-hidden")
KERNEL_FLAGS = (
    "-O3",
    "-DNDEBUG",
    "-std=c++17",
    "--expt-relaxed-constexpr",
    "-Xptxas=-v",
    "-Xfatbin=-compress-all",
    # Without -fno-gnu-unique, all variants of a template would share its static variables.
    "-Xcompiler=-fPIC,-fvisibility=hidden,-fvisibility-inlines-hidden,-fno-gnu-unique,-Wno-psabi",
    "-Icpp",
    "-isystem=cuda/include",
)
# nvcc parses <cmath> three times. This include guard keeps out libstdc++'s Bessel functions and their kin,
# which are a quarter of the time that an empty file takes.
LEAN_HEADERS = "-D_GLIBCXX_BITS_SPECFUN_H"
DEPENDENCY_FLAGS = {
    "cutlass": ("-Icutlass", "-DCUTLASS_ENABLE_GDC_FOR_SM90=1", "-Xcompiler=-fno-strict-aliasing"),
    # As a system folder it is searched after the toolkit, whose runtime headers must match nvcc.
    "cublaslt": ("-isystem=cublas",),
}
LINK_FLAGS = ("-Llib", "-Wl,--as-needed", "-s")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Recipe:
    """The inputs of one build. It keeps the sources it was named after, so a later edit cannot slip in."""

    spec: BuildSpec
    files: dict[str, bytes]

    @classmethod
    def of(cls, spec: BuildSpec) -> Recipe:
        if not (files := read_behind(SOURCE_ROOT, posixpath.normpath(spec.source))):
            raise BuildError("source_not_found", f"{spec.source} is not a file under {SOURCE_ROOT}.")
        return cls(spec, files)

    @property
    def compile_flags(self) -> list[str]:
        if self.spec == BINDING:
            return [*HOST_FLAGS]
        arch = self.spec.arch
        virtual = arch.replace("sm_", "compute_")
        flags = [*KERNEL_FLAGS, f"-DFV_ACTIVATION_COUNT={len(ACTIVATIONS)}"]
        flags.append(f"-gencode=arch={virtual},code={arch}")
        if not arch.endswith("a"):
            flags.append(f"-gencode=arch={virtual},code={virtual}")
        if not self.spec.needs:  # other people's headers may count on all that <cmath> brings
            flags.append(LEAN_HEADERS)
        return flags + [flag for need in self.spec.needs for flag in DEPENDENCY_FLAGS[need]]

    @property
    def link_flags(self) -> list[str]:
        if self.spec == BINDING:
            return [*LINK_FLAGS]
        # A direct call into libcuda would stop the library from loading without a driver: fail it here.
        cublaslt = ["-lcublasLt"] if "cublaslt" in self.spec.needs else []
        return [*LINK_FLAGS, "-shared", "-Wl,--no-undefined", *cublaslt, "-lcudart"]

    @property
    def portable_name(self) -> str:
        """The name in a wheel: a hash of all that decides whether it runs here. It needs no compiler."""
        runtime = [platform.machine(), toolchain.torch_cuda_major()]
        if self.spec == BINDING:
            runtime += [str(torch.__version__), sysconfig.get_config_var("SOABI")]
        inputs = (sorted(self.files.items()), self.spec.defines, self.compile_flags, self.link_flags)
        return f"{self.spec.name}-{_digest(*inputs, runtime)}"

    @property
    def cache_name(self) -> str:
        """The name in the cache. It also hashes the tools' versions, so that upgrading one rebuilds."""
        tools = [str(torch.__version__), torch.version.cuda, toolchain.find_toolkit().version]
        if "cutlass" in self.spec.needs:
            tools.append(toolchain.find_cutlass().version)
        return f"{self.portable_name}-{_digest(tools)}"

    def lay_out(self, folder: Path) -> Path:
        """Fills an empty build folder, and returns the file to compile."""
        for name, content in self.files.items():
            (folder / "cpp" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "cpp" / name).write_bytes(content)
        links = {
            "cuda": toolchain.find_toolkit().home,
            "torch": Path(torch.__file__).parent / "lib",
            "lib/libcudart.so": toolchain.find_cudart(),  # NVIDIA's wheels have only the versioned names
        }
        if "cutlass" in self.spec.needs:
            links["cutlass"] = toolchain.find_cutlass().include
        if "cublaslt" in self.spec.needs:
            links["cublas"], links["lib/libcublasLt.so"] = toolchain.find_cublaslt()
        (folder / "lib").mkdir()
        for name, target in links.items():
            (folder / name).symlink_to(target)
        # Defines go in a file because nvcc splits -D values at commas.
        lines = [f"#define {name} {value}\n" for name, value in self.spec.defines]
        unit = folder / f"variant{Path(self.spec.source).suffix}"
        unit.write_text("".join(lines) + f'#include "cpp/{self.spec.source}"\n')
        return unit
