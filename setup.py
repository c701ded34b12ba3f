"""The metadata is in pyproject.toml. Installing compiles nothing: kernels are built when first needed."""

from pathlib import Path

from setuptools import Distribution, setup

PACKAGE = Path(__file__).parent / "fused_vendor"

for name in ("cpp", "triton_kernels"):
    if not (PACKAGE / name).is_dir():
        raise SystemExit(f"fused_vendor/{name} must be a link to ../{name}. Clone with core.symlinks=true.")


class WithPrebuiltKernels(Distribution):
    def has_ext_modules(self) -> bool:
        """Libraries that scripts/build_wheel.sh has put inside tie the wheel to this platform and Python."""
        return (PACKAGE / "prebuilt").is_dir()


setup(distclass=WithPrebuiltKernels)
