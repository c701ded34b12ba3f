"""Writes the superset map as JSON, as a page that works offline, and as Neo4j import files."""

from __future__ import annotations

from collections.abc import Sequence

from fused_vendor.cli import console
from fused_vendor.cli.parser import Parser, user_path

from .. import result_file
from ..publish import RESULTS, ROOT
from . import export, graph, test_links


@console.command()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m benchmarks.superset_map", description=__doc__)
    parser.add_argument(
        "results", type=user_path, nargs="*", help="benchmark JSON (default: benchmarks/results/)"
    )
    parser.add_argument(
        "--output", type=user_path, default=ROOT / "graphs", metavar="FOLDER", help="default: graphs/"
    )
    arguments = parser.parse_args(argv)
    try:
        runs = {path: result_file.load(path) for path in arguments.results or sorted(RESULTS.glob("*.json"))}
        export.check_folder(arguments.output)
        written = export.write(graph.build(runs, test_links.collect(ROOT)), arguments.output)
    except (result_file.ResultFileError, export.MapFileError, test_links.CollectionError, OSError) as error:
        parser.error(str(error))
    print(*written, sep="\n")


if __name__ == "__main__":
    raise SystemExit(main())
