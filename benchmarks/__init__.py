"""Benchmarks. Start with `python -m benchmarks.run_all --help`."""
