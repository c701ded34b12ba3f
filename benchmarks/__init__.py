"""Benchmarks. Start with `python -m benchmarks.run_all --help`.

Its modules import each other relatively, since it installs under another name: `fused_vendor.benchmarks`.
"""
