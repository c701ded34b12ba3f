"""The metadata is in pyproject.toml. Installing compiles nothing: kernels are built when first needed."""

from pathlib import Path

from setuptools import setup

for name in ("cpp", "triton_kernels"):
    if not (Path(__file__).parent / "fused_vendor" / name).is_dir():
        raise SystemExit(f"fused_vendor/{name} must be a link to ../{name}. Clone with core.symlinks=true.")

setup()
