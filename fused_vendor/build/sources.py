"""Where the kernels' source lies."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from posixpath import dirname, join, normpath

_PACKAGE = Path(__file__).resolve().parents[1]

# The folder that holds cpp/ and triton_kernels/. An installed package has them inside, and a git checkout
# has links to them there. An unpacked zip or sdist has them only beside the package.
KERNEL_ROOT = _PACKAGE if (_PACKAGE / "cpp").is_dir() else _PACKAGE.parent

_USE = re.compile(rb'^(?:\s*#\s*include\s*["<]|from fused_vendor\.triton_kernels\.)([\w./-]+)', re.MULTILINE)


def read_behind(folder: Path, file: str) -> dict[str, bytes]:
    """A kernel's file and all in `folder` that it includes or imports, directly or not, by path."""
    files, pending = {}, [file]
    for name in pending:  # the list grows on the way
        if name not in files and not name.startswith(("/", "../")) and (folder / name).is_file():
            files[name] = (folder / name).read_bytes()
            for used in map(bytes.decode, _USE.findall(files[name])):
                pending += [used, f"{used}.py", normpath(join(dirname(name), used))]
    return files


def files_behind(file: str) -> set[str]:
    """Their names, as paths from KERNEL_ROOT."""
    folder, _, name = file.partition("/")
    return {f"{folder}/{each}" for each in read_behind(KERNEL_ROOT / folder, name)}


def source_version(files: Iterable[str]) -> str:
    """A hash of these kernels' files and of all behind them."""
    names = sorted({name for file in files for name in files_behind(file)})
    return hashlib.sha256(b"".join((KERNEL_ROOT / name).read_bytes() for name in names)).hexdigest()[:12]
