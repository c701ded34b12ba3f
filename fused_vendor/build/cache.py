"""Where libraries are kept: inside the package if it was built with them, else in the user's cache."""

import importlib.metadata
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from fused_vendor.build.elf import is_whole
from fused_vendor.build.recipe import Recipe
from fused_vendor.build.spec import BINDING, BuildError, BuildSpec

FORMAT = "v1"
PREBUILT_DIR = Path(__file__).resolve().parents[1] / "prebuilt" / FORMAT


def cache_dir() -> Path:
    """The folder for everything that fused_vendor stores. It may not exist yet."""
    if chosen := os.environ.get("FUSED_VENDOR_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "fused_vendor"


def library_dir() -> Path:
    return cache_dir() / f"libraries-{FORMAT}"


def prebuilt_path(recipe: Recipe) -> Path:
    return PREBUILT_DIR / f"{recipe.portable_name}.so"


def library_path(recipe: Recipe) -> Path:
    """Where the library is, or will be once built. A damaged prebuilt one is passed over."""
    prebuilt = prebuilt_path(recipe)
    return prebuilt if is_whole(prebuilt) else library_dir() / f"{recipe.cache_name}.so"


def has_prebuilt() -> bool:
    """Whether the package carries libraries that fit this Python and this torch."""
    try:
        return PREBUILT_DIR.is_dir() and is_whole(prebuilt_path(Recipe.of(BINDING)))
    except BuildError:
        return False


def torch_pin() -> str:
    """The requirement that only this build of torch meets."""
    # pip reads the metadata, where PyPI's torch lacks the "+cu130" of torch.__version__. Without such a
    # label, "==" would accept every build of that version, even the CPU's.
    version = importlib.metadata.version("torch")
    return f"torch=={version}" if "+" in version else f"torch==={version}"


def export(specs: Iterable[BuildSpec], folder: Path) -> None:
    """Copies built libraries to `folder`, laid out as the package's `prebuilt`."""
    (folder / FORMAT).mkdir(parents=True, exist_ok=True)
    for recipe in map(Recipe.of, specs):
        shutil.copyfile(library_path(recipe), folder / FORMAT / f"{recipe.portable_name}.so")
    (folder / "torch-pin.txt").write_text(torch_pin())  # setup.py puts it in the wheel's metadata
