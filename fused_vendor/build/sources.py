"""Where the kernels' source lies."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]

# The folder that holds cpp/ and triton_kernels/. An installed package has them inside, and a git checkout
# has links to them there. An unpacked zip or sdist has them only beside the package.
KERNEL_ROOT = _PACKAGE if (_PACKAGE / "cpp").is_dir() else _PACKAGE.parent
