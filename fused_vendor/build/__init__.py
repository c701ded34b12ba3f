"""Compiles the C++ kernels on demand, caches them and makes them callable. See docs/build.md."""

from fused_vendor.build.builder import ensure
from fused_vendor.build.cache import cache_dir, has_prebuilt
from fused_vendor.build.loader import launcher, load_library, refitted
from fused_vendor.build.spec import BINDING, BuildError, BuildSpec
from fused_vendor.build.toolchain import missing_tool

__all__ = [
    "BINDING",
    "BuildError",
    "BuildSpec",
    "cache_dir",
    "ensure",
    "has_prebuilt",
    "launcher",
    "load_library",
    "missing_tool",
    "refitted",
]
