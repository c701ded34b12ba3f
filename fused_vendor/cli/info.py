"""Show the device, the toolchain, the cache and the state of each back end."""

import argparse
import importlib.metadata
import platform
from collections.abc import Callable, Iterator

import torch
from tabulate import tabulate

import fused_vendor
from fused_vendor.backends import KERNEL_BACKENDS, availability
from fused_vendor.build import BuildError, cache, toolchain
from fused_vendor.core.device import facts_of, missing_gpu
from fused_vendor.runtime.tuning import store

Rows = Iterator[tuple[str, object]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def _driver_rows() -> Rows:
    try:
        from cuda.bindings import driver
    except ImportError:
        yield "driver", "unknown. Run: pip install cuda-bindings"
        return
    _, version = driver.cuDriverGetVersion()
    yield "driver", f"supports CUDA {version // 1000}.{version % 1000 // 10}"
    _, device = driver.cuDeviceGet(torch.cuda.current_device())

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return driver.cuDeviceGetAttribute(which, device)[1] or 0

    transfers_per_second = 2 * 1000 * attribute("MEMORY_CLOCK_RATE")
    yield "peak bandwidth", f"{transfers_per_second * attribute('GLOBAL_MEMORY_BUS_WIDTH') / 8e9:.0f} GB/s"
    yield "clusters", "supported" if attribute("CLUSTER_LAUNCH") else "not supported"


def _device_rows() -> Rows:
    if missing := missing_gpu():
        yield "GPU", f"none: {missing[1]}"
        return
    facts = facts_of(torch.device("cuda", torch.cuda.current_device()))
    yield "GPU", f"{facts.name}, compute capability {facts.capability[0]}.{facts.capability[1]}"
    memory = torch.cuda.get_device_properties(facts.index).total_memory
    yield "size", f"{facts.sm_count} SMs, {facts.l2_bytes >> 20} MiB of L2, {memory >> 30} GiB of memory"
    if facts.kind == "cuda":
        yield from _driver_rows()
    path = store.path_for(facts)
    try:
        yield "tuning file", f"{path} ({len(store.read(path, facts))} entries)"
    except store.TuningFileError as error:
        yield "tuning file", f"not used: {error}"


def _toolchain_rows() -> Rows:
    yield "fused_vendor", fused_vendor.__version__
    yield "Python", platform.python_version()
    yield "torch", torch.__version__
    finders: dict[str, Callable[[], object]] = {
        "Triton": lambda: importlib.metadata.version("triton"),
        "nvcc": lambda: "{0.version} in {0.home}".format(toolchain.find_toolkit()),
        "CUTLASS": lambda: "{0.version} in {0.include}".format(toolchain.find_cutlass()),
        "cuBLASLt": lambda: toolchain.find_cublaslt()[1],
        "C++ compiler": toolchain.find_host_compiler,
        "ninja": toolchain.find_ninja,
    }
    for name, find in finders.items():
        try:
            yield name, find()
        except (BuildError, importlib.metadata.PackageNotFoundError) as error:
            yield name, f"missing: {error}"


def _cache_rows() -> Rows:
    for name, folder in (("cache", cache.library_dir()), ("prebuilt", cache.PREBUILT_DIR)):
        sizes = [path.stat().st_size for path in folder.glob("*.so")]
        yield name, f"{len(sizes)} libraries, {sum(sizes) / 2**20:.1f} MiB in {folder}"


def _backend_rows() -> Rows:
    for name, status in availability().items():
        if not status:
            yield name, f"{status.reason}: {status.message}"
        elif name in KERNEL_BACKENDS and (device := KERNEL_BACKENDS[name].own_device()):
            yield name, f"usable, on {device}"
        else:
            yield name, "usable"


def run(arguments: argparse.Namespace) -> None:
    sections = {
        "Device": _device_rows,
        "Toolchain": _toolchain_rows,
        "Kernels": _cache_rows,
        "Back ends": _backend_rows,
    }
    for title, rows in sections.items():
        print(title, tabulate(list(rows()), disable_numparse=True), "", sep="\n")
