"""Runs the native Hopper kernels on the CPU, by interpreting their PTX. See docs/development.md."""

from tests.emulator.library import SCHEDULES, KernelFault, Library, launch_count, run_ptx
from tests.emulator.ops import emulated

__all__ = ["SCHEDULES", "KernelFault", "Library", "emulated", "launch_count", "run_ptx"]
