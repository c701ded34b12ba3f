"""The map's nodes and edges."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fused_vendor import catalog, extras
from fused_vendor.backends import BACKENDS
from fused_vendor.build.sources import KERNEL_ROOT
from fused_vendor.tools import coverage

from ..result_file import Results, fastest, over_yardstick
from .test_links import TestLinks


@dataclass
class Graph:
    nodes: dict[str, dict[str, Any]] = field(default_factory=dict)
    edges: list[dict[str, Any]] = field(default_factory=list)

    def node(self, kind: str, name: str, key: str | None = None, **properties: Any) -> str:
        identifier = f"{kind}:{key or name}"
        self.nodes.setdefault(
            identifier, {"id": identifier, "kind": kind, "name": name, "properties": properties}
        )
        return identifier

    def link(self, source: str, kind: str, target: str, **properties: Any) -> None:
        self.edges.append({"source": source, "kind": kind, "target": target, "properties": properties})


def _add_registry(graph: Graph) -> None:
    for op in catalog.operators():
        graph.node("Op", op, package="fused_vendor.extras" if op in extras.__all__ else "fused_vendor")
    for backend in BACKENDS:
        owner = graph.node("Backend", backend)
        for op in catalog.operators(backend):
            statuses = {hardware: coverage.status(op, backend, hardware) for hardware in coverage.HARDWARE}
            graph.link(owner, "IMPLEMENTS", graph.node("Op", op), **statuses)
            for kernel in catalog.kernels(op, backend) if backend != "torch" else ():
                file = kernel.file.relative_to(KERNEL_ROOT).as_posix()
                if f"Kernel:{file}" not in graph.nodes:
                    graph.link(owner, "HAS", graph.node("Kernel", file))
                graph.link(
                    graph.node("Op", op), "LAUNCHES", f"Kernel:{file}", entries=", ".join(kernel.entry_names)
                )


def _add_case(graph: Graph, key: str, case: dict[str, Any], results: Results) -> None:
    facts = {name: case[name] for name in ("shape", "detail", "dtype")}
    yardstick = fastest(case, "yardstick")
    ratios = {row["path"]: round(over_yardstick(case, row), 3) for row in case["paths"]}
    ours = ratios.get("auto", ratios.get("optimize"))
    node = graph.node(
        "Benchmark",
        f"{case['name']} ({case['dtype']})",
        key,
        **facts,
        device=results["device"],
        date=results["date"],
        yardstick=yardstick["path"],
        yardstick_us=yardstick["p50_us"],
        **({} if ours is None else {"over_yardstick": ours}),
        ranking=", ".join(f"{path} {ratio}" for path, ratio in ratios.items()),
    )
    if f"Op:{case['op']}" in graph.nodes:  # a whole model is no op
        graph.link(node, "MEASURES", f"Op:{case['op']}")
    for row in case["paths"]:
        for backend in dict.fromkeys(row["backend"].split("+")) if row.get("backend") else ():
            speed = {
                "p50_us": row["p50_us"],
                "over_yardstick": ratios[row["path"]],
                "config": row.get("config") or "",
            }
            graph.link(node, "TIMED", graph.node("Backend", backend), path=row["path"], **speed)


def build(runs: Mapping[Path, Results], tests: TestLinks) -> Graph:
    graph = Graph()
    _add_registry(graph)
    for file, names_by_op in tests.items():
        for op, names in names_by_op.items():
            graph.link(graph.node("Test", file), "TESTS", f"Op:{op}", tests=", ".join(names))
    for run, results in enumerate(runs.values()):
        for number, case in enumerate(results["cases"]):
            _add_case(graph, f"{run}.{number}", case, results)
    return graph
