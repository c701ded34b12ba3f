"""Where the kernels' source lies."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]

# The folder that holds cpp/ and triton_kernels/. An installed package has them inside, and a git checkout
# has links to them there. An unpacked zip or sdist has them only beside the package.
KERNEL_ROOT = _PACKAGE if (_PACKAGE / "cpp").is_dir() else _PACKAGE.parent

_INCLUDE = re.compile(r'^\s*#\s*include\s*"(.+?)"', re.MULTILINE)
_IMPORT = re.compile(r"^from fused_vendor\.triton_kernels\.(\w+) import", re.MULTILINE)


def files_behind(file: str) -> set[str]:
    """A kernel's file and all that it includes or imports, directly or not. Paths start at KERNEL_ROOT."""
    found = [file]
    for each in found:  # the list grows on the way
        text = (KERNEL_ROOT / each).read_text(encoding="utf-8")
        used = [f"cpp/{name}" for name in _INCLUDE.findall(text)]
        used += [f"triton_kernels/{name}.py" for name in _IMPORT.findall(text)]
        found += [name for name in used if name not in found and (KERNEL_ROOT / name).is_file()]
    return set(found)


def source_version(files: Iterable[str]) -> str:
    """A hash of these kernels' files and of all behind them."""
    names = sorted({name for file in files for name in files_behind(file)})
    return hashlib.sha256(b"".join((KERNEL_ROOT / name).read_bytes() for name in names)).hexdigest()[:12]
