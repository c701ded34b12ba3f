"""Results as Markdown."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from .result_file import Results, fastest, over_yardstick, path_named

NO_GPU = (
    "**No GPU path ran**, unless OpenCL's device is a GPU. These tensors are on the CPU, and the suites' "
    "shapes are small, so they say nothing about the CUDA kernels."
)
OPENCL_COLUMNS = {"kernel_us": "kernel µs", "transfer_us": "transfer µs"}
# By the op of a case of suite `vllm`: each field's title, unit and format.
ENGINE_COLUMNS = {
    "engine step": {"p50_us": ("ms", 1e3, ".2f"), "gpu_us": ("GPU ms", 1e3, ".2f")},
    "server start": {"p50_us": ("s", 1e6, ".1f"), "cache_tokens": ("KV cache, tokens", 1, ".0f")},
    "server requests": {
        "tokens_per_s": ("output tokens a second", 1, ".0f"),
        "p99_us": ("P99 ms: request", 1e3, ".0f"),
        "first_token_p99_us": ("first token", 1e3, ".1f"),
        "next_token_p99_us": ("each next token", 1e3, ".2f"),
    },
}
MOST_REGISTRY_ROWS = 200  # suite `serving` makes one for every bucket of rows


def table(rows: Sequence[dict[str, Any]]) -> str:
    return tabulate(rows, "keys", "github", disable_numparse=True, missingval="-")


def formatted(value: float | None, spec: str, unit: str = "") -> str | None:
    return None if value is None else f"{value:{spec}}{unit}"


def label(row: dict[str, Any]) -> str:
    return f"auto ({row['backend']})" if row["path"] == "auto" else row["path"]


def setting(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items() if version)
    return f"{results['device']}; {versions}"


def heading(results: Results) -> str:
    return "\n\n".join(["# Benchmark", setting(results), *[NO_GPU] * (not results["gpu"])])


def _rate(case: dict[str, Any], row: dict[str, Any]) -> dict[str, str | None]:
    if case["flops"]:
        return {"TFLOP/s": f"{case['flops'] / 1e6 / row['p50_us']:.1f}"}
    if case["bytes"]:  # a copy may move fewer bytes than the op does
        return {"GB/s": None if row["kind"] == "yardstick" else f"{case['bytes'] / 1e3 / row['p50_us']:.1f}"}
    return {"peak MiB": formatted(row.get("peak_mib"), ".0f")}


def serving_cells(row: dict[str, Any]) -> dict[str, Any]:
    def joined(*fields: str) -> str:
        return " / ".join(formatted(row.get(field), ".1f") or "-" for field in fields)

    return {
        "host µs: mean / P50 / P99": joined("host_us", "host_p50_us", "host_p99_us"),
        "µs to the result: P50 / P99": joined("p50_us", "p99_us"),
        "plans made": row.get("plans"),
    }


def engine_cells(case: dict[str, Any], row: dict[str, Any]) -> dict[str, Any]:
    """Suite `vllm`. In brackets is how many times as good a figure is as the best of stock vLLM's."""
    stock = [each for each in case["paths"] if each["kind"] == "yardstick"]
    cells = {"path": row["path"]}
    for field, (title, unit, spec) in ENGINE_COLUMNS[case["op"]].items():
        if row.get(field) is None:
            continue
        cells[title] = f"{row[field] / unit:{spec}}"
        if row["kind"] == "ours" and (theirs := [each[field] for each in stock if each.get(field)]):
            gain = min(theirs) / row[field] if field.endswith("_us") else row[field] / max(theirs)
            cells[title] += f" (**{gain:.2f}×**)"
    return cells


def case_section(case: dict[str, Any]) -> str:
    eager, yardstick = path_named(case, "eager"), fastest(case, "yardstick")
    ranked = [row for row in case["paths"] if row is not yardstick]
    parts_of_time = OPENCL_COLUMNS if any("kernel_us" in row for row in ranked) else {}

    def cells(row: dict[str, Any]) -> dict[str, Any]:
        if case["op"] in ENGINE_COLUMNS:
            return engine_cells(case, row)
        if row.get("host_p50_us") is not None:
            return {"path": label(row), **serving_cells(row)}
        return {
            "rank": None if row is yardstick else ranked.index(row) + 1,
            "path": f"*{row['path']}*" if row is yardstick else label(row),
            "P50 µs": f"{row['p50_us']:.1f}",
            "P99 µs": f"{row['p99_us']:.1f}",
            **{title: formatted(row.get(field), ".1f") for field, title in parts_of_time.items()},
            **_rate(case, row),
            "speed-up over eager": formatted((eager and eager["p50_us"] / row["p50_us"]) or None, ".2f", "×"),
            f"time over {yardstick['path']}": f"{over_yardstick(case, row):.3f}",
            "launches": row.get("launches"),
            "host µs": formatted(row.get("host_us"), ".1f"),
            "max abs error": formatted(row.get("max_abs_error"), ".1e"),
            "config": row.get("config"),
        }

    notes = [
        *[f"- **{name} is wrong**: {why}" for name, why in case["wrong"].items()],
        *[f"- {label(row)}: {row['note']}" for row in case["paths"] if row.get("note")],
        *[f"- Skipped {name}: {why}" for name, why in case["skipped"].items()],
    ]
    facts = ", ".join(filter(None, [case["op"], case["shape"], case["dtype"], case["detail"]]))
    parts = [f"## {case['name']}: {facts}", table([cells(row) for row in case["paths"]]), "\n".join(notes)]
    return "\n\n".join(filter(None, parts))


def skipped_section(results: Results) -> str:
    lines = [
        f"- Skipped {case['name']} ({case['dtype']}): {case['reason']}" for case in results["skipped_cases"]
    ]
    return "\n".join(["## Skipped cases\n", *lines])


def registry_section(results: Results) -> str:
    rows = [entry for entry in results["autotune_registry"] if entry["backend"] != "torch"]
    if len(rows) > MOST_REGISTRY_ROWS:
        return f"## Autotune registry\n\nIt has {len(rows)} entries. The file that --json writes lists them."
    return "## Autotune registry\n\n" + (table(rows) if rows else "No kernel was configured.")
