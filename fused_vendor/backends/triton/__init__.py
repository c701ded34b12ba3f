"""Triton kernels. Triton itself is imported only when one is prepared."""

import functools
import importlib.util
import os

from fused_vendor.backends.backend import Backend
from fused_vendor.core.reasons import Decline


@functools.cache
def is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


class Triton(Backend):
    name = "triton"
    device_kinds = ("cuda", "hip", "cpu")
    build_needs = None

    def missing_tool(self) -> Decline | None:
        return None if is_installed() else Decline("triton_not_installed", "Run: pip install triton")

    def runs_on_cpu_if_named(self) -> bool:
        """Triton's interpreter is for tests, so `auto` never takes it."""
        return os.environ.get("TRITON_INTERPRET") == "1"
