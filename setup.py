"""The metadata is in pyproject.toml. Installing compiles nothing: kernels are built when first needed."""

from pathlib import Path
from typing import Any

from setuptools import Distribution, find_namespace_packages, setup

PREBUILT = Path("fused_vendor/prebuilt")
# These install inside the package. They are read from the top level, since a zip loses any links to them.
FOLDERS = {f"fused_vendor.{name}": name for name in ("benchmarks", "cpp", "triton_kernels")}
FOR_MAINTAINERS = ("benchmarks.cost_model", "benchmarks.results", "benchmarks.superset_map")


def packages() -> list[str]:
    links = [pattern for name in FOLDERS for pattern in (name, f"{name}.*")]
    own = find_namespace_packages(include=["fused_vendor", "fused_vendor.*"], exclude=links)
    beside = [pattern.removeprefix("fused_vendor.") for pattern in links]
    return [*own, *[f"fused_vendor.{name}" for name in find_namespace_packages(".", FOR_MAINTAINERS, beside)]]


class WithPrebuiltKernels(Distribution):
    """Libraries that `build --export` has put inside tie the wheel to this platform, Python and torch."""

    install_requires: list[str]

    def has_ext_modules(self) -> bool:
        return PREBUILT.is_dir()

    def parse_config_files(self, *args: Any, **kwargs: Any) -> None:
        super().parse_config_files(*args, **kwargs)
        if PREBUILT.is_dir():
            pin = PREBUILT / "torch-pin.txt"
            if not pin.is_file():
                raise SystemExit(f"{pin} is missing. Delete {PREBUILT}, or export the kernels again.")
            self.install_requires = self.metadata.install_requires = [*self.install_requires, pin.read_text()]


setup(distclass=WithPrebuiltKernels, packages=packages(), package_dir=FOLDERS)
