"""Which ops a back end has, and their kernels' source. It covers the extras, and needs no GPU."""

from dataclasses import dataclass
from pathlib import Path

from fused_vendor import extras  # noqa: F401 (importing the extras registers them)
from fused_vendor.backends import BACKENDS
from fused_vendor.build.sources import KERNEL_ROOT
from fused_vendor.core import checks
from fused_vendor.core.op import OPS

__all__ = ["Kernel", "kernels", "operators"]


@dataclass(frozen=True)
class Kernel:
    """A source file, and the names in it that an op launches."""

    file: Path
    entry_names: tuple[str, ...]

    @property
    def source(self) -> str:
        return self.file.read_text(encoding="utf-8")


def operators(backend: str = "torch") -> list[str]:
    """The names of the ops that `backend` implements. torch has them all."""
    checks.check_choice("backend", backend, BACKENDS)
    return sorted(name for name, op in OPS.items() if backend == "torch" or op.implementation(backend))


def kernels(op: str, backend: str) -> list[Kernel]:
    """The kernels that `backend` may launch for the op of that name."""
    checks.check_choice("op", op, tuple(operators()))
    checks.check_choice("backend", backend, tuple(each.backend for each in OPS[op].implementations))
    implementation = OPS[op].implementation(backend)
    assert implementation is not None
    names: dict[str, list[str]] = {}
    for file, name in implementation.entries:
        names.setdefault(file, []).append(name)
    return [Kernel(KERNEL_ROOT / file, tuple(each)) for file, each in names.items()]
