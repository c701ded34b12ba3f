"""What to build, and how a build says that it cannot be done."""

import re
from dataclasses import dataclass

DEPENDENCIES = ("cutlass", "cublaslt")


@dataclass(frozen=True)
class BuildSpec:
    """A source file with one set of macros, which becomes one shared library."""

    name: str  # readable, and unique to this build
    source: str  # one .cu file, relative to cpp/
    arch: str  # such as "sm_90a" or "sm_80"
    defines: tuple[tuple[str, str], ...] = ()
    needs: tuple[str, ...] = ()  # any of DEPENDENCIES

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.+-]*", self.name):
            raise ValueError(f"name must be usable as a file name, got {self.name!r}")
        if self.arch != "host" and not re.fullmatch(r"sm_\d+[af]?", self.arch):
            raise ValueError(f"arch must look like 'sm_80' or 'sm_90a', got {self.arch!r}")
        if not set(self.needs) <= set(DEPENDENCIES):
            raise ValueError(f"needs must be among {DEPENDENCIES}, got {self.needs!r}")


# The only library that includes torch. It turns tensors into addresses, and calls the kernels' libraries.
BINDING = BuildSpec("fused_vendor_binding", "common/binding.cpp", "host")


class BuildError(RuntimeError):
    """A library cannot be built or loaded. `reason` is a short code, such as "nvcc_not_found"."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason

    def __str__(self) -> str:
        return self.args[1]
