"""What is known of each op on each kind of hardware."""

import functools
import json
from pathlib import Path

from tabulate import tabulate

from fused_vendor import catalog
from fused_vendor.backends import KERNEL_BACKENDS
from fused_vendor.build.sources import source_version
from fused_vendor.core.device import KNOWN_GPUS, DeviceFacts
from fused_vendor.core.op import OPS, operators

RAN, COMPILES, REFERENCE = "ran", "compiles only", "reference only"
# By hardware, op and back end, the source that passed the parity tests. scripts/validate_gpu.sh writes it.
RUNS_FILE = Path(__file__).with_name("gpu_runs.json")
# The tests compile for each of these, except MPS.
HARDWARE = {
    **KNOWN_GPUS,
    "sm_100": DeviceFacts("cuda", 0, "NVIDIA B200", (10, 0), 148, 126 * 2**20, 227 * 1024),
    "gfx942": DeviceFacts("hip", 0, "AMD Instinct MI300X", (9, 4), 304, 4 * 2**20, 64 * 1024),
    "MPS": DeviceFacts("mps"),
    "OpenCL": DeviceFacts("cpu"),  # any OpenCL device, whose tensors stay on the CPU
}


@functools.cache
def _runs() -> dict[str, dict[str, dict[str, str]]]:
    return json.loads(RUNS_FILE.read_text(encoding="utf-8"))


def _backends(op: str) -> list[str]:
    return [each.backend for each in operators()[op].implementations]


@functools.cache
def version_of(op: str, backend: str) -> str:
    """A run counts only for as long as this stays the same."""
    implementation = operators()[op].implementation(backend)
    assert implementation is not None
    return source_version(file for file, _ in implementation.entries)


def status(op: str, backend: str, hardware: str) -> str:
    kernels, device = operators()[op].implementation(backend), HARDWARE[hardware]
    if kernels is None or KERNEL_BACKENDS[backend].unsupported_device(device):
        return REFERENCE
    is_interpreted = device.kind == "cpu" and KERNEL_BACKENDS[backend].is_automatic  # only for tests
    if is_interpreted or (kernels.needs_hopper and not device.is_hopper):
        return REFERENCE
    recorded = _runs().get(hardware, {}).get(op, {}).get(backend)
    return RAN if recorded == version_of(op, backend) else COMPILES


def table(backend: str | None = None, *, with_runs: bool = True) -> str:
    """As Markdown: of one back end, or of all."""

    def cell(op: str, hardware: str) -> str:
        backends = [backend] if backend else _backends(op)
        if not with_runs:
            return ", ".join(each for each in backends if status(op, each, hardware) != REFERENCE)
        parts = []
        for kind in (RAN, COMPILES):
            if names := [each for each in backends if status(op, each, hardware) == kind]:
                parts.append(kind if backend else f"{kind}: {', '.join(names)}")
        return "; ".join(parts) or REFERENCE

    forms = sorted(operators().keys() - OPS.keys())
    ops = [
        *catalog.operators(backend or "torch"),
        *[op for op in forms if backend is None or backend in _backends(op)],
    ]
    rows = [[op, *[cell(op, hardware) for hardware in HARDWARE]] for op in ops]
    return tabulate(rows, ["op", *HARDWARE], "github")
