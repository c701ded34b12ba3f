"""Checks every path against fp64, times it, and prints a ranking for each case as Markdown."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from benchmarks import plot, report, result_file, suites
from benchmarks.cases import Case, gemm_case
from benchmarks.measure import Settings, build_ahead, measure
from benchmarks.measure_models import measure_model
from benchmarks.models import MODEL_CASES, SMALL_MODEL_CASES, ModelCase
from fused_vendor.backends import BUILD_NEEDS
from fused_vendor.cli.arguments import DTYPES_BY_NAME, CommandError, parse_device, parse_shape
from fused_vendor.device import missing_gpu

END_TO_END = "end-to-end"


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return count


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run_all", description=__doc__)
    add = parser.add_argument
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add("--dtype", choices=DTYPES_BY_NAME, nargs="+", help="default: float16, or all three for suite mlp")
    add("--suite", choices=[*suites.SUITES, END_TO_END], nargs="+", action="extend")
    add("--shape", type=parse_shape, nargs="+", action="extend", metavar="MxNxK", help="as the headline case")
    add("--sizes", type=_at_least(1), nargs="+", action="extend", metavar="N", help="square shapes")
    add("--warmup", type=_at_least(0), help="replays before each round (default: half a round)")
    add("--iters", type=_at_least(1), help="samples per path (default: as many as fill 9 rounds)")
    add("--max-autotune", action="store_true", help="add torch.compile's max-autotune, up to a minute a case")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--plot", type=Path, metavar="FILE", help=f"save a chart ({', '.join(plot.FORMATS)})")
    for backend in BUILD_NEEDS:
        add(f"--skip-{backend}", action="store_true")
    return parser


def _check_outputs(json_path: Path | None, plot_path: Path | None) -> None:
    """Before the run, so that a slip costs no measurements."""
    for path in filter(None, (json_path, plot_path)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise CommandError(f"{path} must be a file in a writable folder")
    if json_path and json_path.exists() and json_path.stat().st_size:
        try:
            result_file.load(json_path)
        except result_file.ResultFileError as error:
            raise CommandError(f"--json replaces only earlier results: {error}") from error
    if plot_path and (plot_path.suffix not in plot.FORMATS or plot_path == json_path):
        raise CommandError(f"--plot must be a file of its own that ends in {' or '.join(plot.FORMATS)}")
    if plot_path and not importlib.util.find_spec("matplotlib"):
        raise CommandError("--plot needs matplotlib. Run: pip install matplotlib")


def _check_end_to_end(arguments: argparse.Namespace) -> None:
    if not importlib.util.find_spec("transformers"):
        raise CommandError(f"suite {END_TO_END} needs transformers. Run: pip install transformers")
    if any(getattr(arguments, f"skip_{backend}") for backend in BUILD_NEEDS):
        raise CommandError(f"suite {END_TO_END} always takes `auto`, so it cannot skip a back end")


def _jobs(arguments: argparse.Namespace, *, small: bool) -> list[tuple[Case | ModelCase, torch.dtype]]:
    shapes = [*(arguments.shape or ()), *[(size,) * 3 for size in arguments.sizes or ()]]
    names = arguments.suite or ([] if shapes else ["default"])
    cases: list[Case | ModelCase] = [
        *suites.cases_of([each for each in names if each != END_TO_END], small=small)
    ]
    if END_TO_END in names:
        cases += SMALL_MODEL_CASES if small else MODEL_CASES
    cases += [
        gemm_case("x".join(map(str, each)), suites.headline_form(*each)) for each in dict.fromkeys(shapes)
    ]
    dtypes = arguments.dtype or (DTYPES_BY_NAME if arguments.suite == ["mlp"] else ["float16"])
    return [(case, DTYPES_BY_NAME[dtype]) for dtype in dict.fromkeys(dtypes) for case in cases]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        device = parse_device(arguments.device or ("cpu" if missing_gpu() else "cuda"))
        _check_outputs(arguments.json, arguments.plot)
        if END_TO_END in (arguments.suite or ()):
            _check_end_to_end(arguments)
    except CommandError as error:
        parser.error(str(error))
    if device.kind != "cpu":
        torch.cuda.set_device(device.index)
    skipped = [backend for backend in BUILD_NEEDS if getattr(arguments, f"skip_{backend}")]
    settings = Settings(device, skipped, arguments.max_autotune, arguments.iters, arguments.warmup)
    jobs = _jobs(arguments, small=device.kind == "cpu")
    build_ahead([(case, dtype) for case, dtype in jobs if isinstance(case, Case)], settings)

    print(report.heading(result_file.assemble(device, [])), end="\n\n", flush=True)
    cases = []
    for number, (case, dtype) in enumerate(jobs, 1):
        print(f"[{number}/{len(jobs)}] {case.name}", file=sys.stderr, flush=True)
        cases.append(
            measure(case, dtype, settings) if isinstance(case, Case) else measure_model(case, dtype, settings)
        )
        print(report.case_section(cases[-1]), end="\n\n", flush=True)
    results = result_file.assemble(device, cases)
    print(report.registry_section(results))
    if arguments.json:
        result_file.save(arguments.json, results)
    if arguments.plot:
        plot.save_chart(arguments.plot, cases, results["device"])
    if wrong := [f"{path} on {case['name']}" for case in cases for path in case["wrong"]]:
        print(f"error: wrong results from {', '.join(wrong)}", file=sys.stderr)
    return 1 if wrong else 0


if __name__ == "__main__":
    raise SystemExit(main())
