"""The formats of quantised weights. Each file here that defines a `FORMAT` adds one."""

import importlib
import pkgutil

from fused_vendor.core.formats.base import Format

__all__ = ["FORMATS", "Format"]

_modules = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
FORMATS: dict[str, Format] = {each.FORMAT.name: each.FORMAT for each in _modules if hasattr(each, "FORMAT")}
