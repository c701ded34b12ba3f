"""Where libraries are kept: inside the package if it was built with them, else in the user's cache."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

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


def library_path(recipe: Recipe) -> Path:
    """Where the library is, or will be once built."""
    prebuilt = PREBUILT_DIR / f"{recipe.portable_name}.so"
    return prebuilt if prebuilt.is_file() else library_dir() / f"{recipe.cache_name}.so"


def has_prebuilt() -> bool:
    """Whether the package carries libraries that fit this Python and this torch."""
    try:
        return PREBUILT_DIR.is_dir() and library_path(Recipe.of(BINDING)).parent == PREBUILT_DIR
    except BuildError:
        return False


def export(specs: Iterable[BuildSpec], folder: Path) -> None:
    """Copies built libraries to `folder`, laid out as the package's `prebuilt`."""
    (folder / FORMAT).mkdir(parents=True, exist_ok=True)
    for recipe in map(Recipe.of, specs):
        shutil.copyfile(library_path(recipe), folder / FORMAT / f"{recipe.portable_name}.so")
