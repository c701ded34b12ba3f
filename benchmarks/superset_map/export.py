"""The map's files."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fused_vendor.core.files import check_writable, read_versioned, write_atomically

from .graph import Graph

FORMAT = "fused-vendor-superset-map"
VERSION = 1
FILES = ("superset_map.json", "html/superset_map.html", "neo4j/nodes.csv", "neo4j/relationships.csv")
TEMPLATE = Path(__file__).with_name("page.html")
FORMULA_STARTS = ("=", "+", "-", "@")


class MapFileError(ValueError):
    """Writing there would replace something that is not an earlier map."""


def check_folder(folder: Path) -> None:
    for name in FILES:
        check_writable(folder / name, new_folders=True)
    if any((folder / name).exists() for name in FILES):
        try:
            read_versioned(folder / FILES[0], FORMAT, VERSION, "a superset map", MapFileError)
        except MapFileError as error:
            raise MapFileError(f"--output replaces only an earlier map: {error}") from error


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts as a formula does. Neo4j's importer wants one line."""
    if not isinstance(value, str):
        return value
    line = " ".join(value.split())
    return f"'{line}" if line.startswith(FORMULA_STARTS) else line


def _csv(records: Sequence[Mapping[str, Any]], columns: Mapping[str, str]) -> str:
    """`columns` gives the header of each field. The properties follow, typed as Neo4j wants them."""
    types = {
        name: "string" if isinstance(value, str) else "double"
        for record in records
        for name, value in record["properties"].items()
    }
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow([*columns.values(), *[f"{name}:{kind}" for name, kind in types.items()]])
    for record in records:
        writer.writerow(map(_cell, [*map(record.get, columns), *map(record["properties"].get, types)]))
    return stream.getvalue()


def write(graph: Graph, folder: Path) -> list[Path]:
    nodes = list(graph.nodes.values())
    content = {"format": FORMAT, "version": VERSION, "nodes": nodes, "edges": graph.edges}
    # Without "<", no name can end the script element that holds the data.
    embedded = json.dumps(content).replace("<", "\\u003c")
    texts = (
        json.dumps(content, indent=1) + "\n",
        TEMPLATE.read_text(encoding="utf-8").replace("{{map}}", embedded),
        _csv(nodes, {"id": "id:ID", "kind": ":LABEL", "name": "name"}),
        _csv(graph.edges, {"source": ":START_ID", "kind": ":TYPE", "target": ":END_ID"}),
    )
    paths = [folder / name for name in FILES]
    for path, text in zip(paths, texts, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)
    return paths
