"""Compares `auto`'s choice with the best configuration of any back end, on shapes from real models."""

from __future__ import annotations

import json
import statistics
from typing import Any

import torch

from fused_vendor.backends import BACKENDS
from fused_vendor.backends.native.gemm_cost import reaches_power_limit
from fused_vendor.cli import console
from fused_vendor.cli.arguments import parse_device
from fused_vendor.cli.parser import Parser, user_path
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.files import check_writable
from fused_vendor.runtime.selection import Choice, choose_auto
from fused_vendor.tools import tuner
from fused_vendor.tools.timing import Schedule
from fused_vendor.tools.workloads import GemmWorkload

from .. import provenance, report
from .collect import SUSTAINED
from .shapes import HELD_OUT

DTYPES = (torch.bfloat16, torch.float16)
# The least of many rough timings is too low, so the leaders are timed again.
HEAT = Schedule(rounds=1, round_ms=0.5, warmup=0)
FINAL = Schedule(rounds=15, round_ms=1.5, warmup=1)
FINALISTS = 6


def compare(
    workload: GemmWorkload, dtype: torch.dtype, device: DeviceFacts, field: list[tuple[Any, str]]
) -> dict[str, Any]:
    outcomes = choose_auto(workload.op, workload.problem(dtype, device))
    chosen = next((backend, each.config) for backend, each in outcomes if isinstance(each, Choice))
    heat = tuner.measure(workload, dtype, device, field, HEAT)
    leaders = {chosen, *list(heat)[:FINALISTS]}
    finalists = [(each, config) for each, config in field if (each.backend, config) in leaders]
    schedule = SUSTAINED if reaches_power_limit(workload.m, workload.n, workload.k) else FINAL
    final = tuner.measure(workload, dtype, device, finalists, schedule)
    best = next(iter(final))
    return {
        "shape": workload.shape,
        "dtype": dtype_name(dtype),
        "configs": len(heat),
        "chosen": " ".join(chosen),
        "best": " ".join(best),
        "best_us": round(final[best], 2),
        "over_best": round(final[chosen] / final[best], 4),
        "sources": provenance.sources_of({(workload.op.name, each.backend) for each, _ in field}),
    }


@console.command()
def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("output", type=user_path, help="a new file, with one line of JSON for each shape")
    arguments = parser.parse_args()
    check_writable(arguments.output)
    if arguments.output.exists():
        raise console.CommandError(f"{arguments.output} exists, and the output must be a new file")
    device = parse_device("cuda")
    fields = {
        (name, dtype): tuner.candidates(workload, dtype, device, BACKENDS, exhaustive=True)
        for dtype in DTYPES
        for name, workload in HELD_OUT.items()
    }
    tuner.build_all(
        [
            (HELD_OUT[name].problem(dtype, device), each)
            for (name, dtype), field in fields.items()
            for each in field
        ]
    )
    rows = []
    with arguments.output.open("x", encoding="utf-8") as stream:
        for (name, dtype), field in fields.items():
            rows.append({"name": name, **compare(HELD_OUT[name], dtype, device, field)})
            print(json.dumps(rows[-1], ensure_ascii=False), file=stream, flush=True)
    print(report.table([{key: row[key] for key in row if key != "sources"} for row in rows]))
    for name in map(dtype_name, DTYPES):
        print(
            name, f"{statistics.geometric_mean(row['over_best'] for row in rows if row['dtype'] == name):.4f}"
        )


if __name__ == "__main__":
    raise SystemExit(main())
