"""Checks every path against fp64, times it, and prints a ranking for each case as Markdown."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from fused_vendor.backends import CPP_BACKENDS
from fused_vendor.cli import console
from fused_vendor.cli.arguments import DTYPES_BY_NAME, parse_device, parse_shape
from fused_vendor.cli.console import CommandError, show
from fused_vendor.cli.parser import Parser, any_of, user_path
from fused_vendor.core import files
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.device import DeviceFacts, missing_gpu
from fused_vendor.tools import memory

from . import compiled_calls, plot, provenance, report, result_file, serving, signals, suites, vllm_cases
from .cases import Case, gemm_case
from .compiled_calls import CompiledCallCase
from .measure import Settings, build_ahead, measure
from .measure_models import measure_model
from .model_families import FAMILY_CASES
from .models import MODEL_CASES, SMALL_MODEL_CASES, ModelCase
from .serving import ServingCase
from .vllm_cases import VllmCase
from .vllm_race import Race

# The suites that need transformers and always take `auto`: their cases on a GPU, and on the CPU.
MODEL_SUITES: dict[str, tuple[Sequence[ModelCase | ServingCase | CompiledCallCase | VllmCase], ...]] = {
    "end-to-end": ([*MODEL_CASES, *FAMILY_CASES], SMALL_MODEL_CASES),
    "serving": ([*serving.CASES, *compiled_calls.CASES], [*serving.SMALL_CASES, *compiled_calls.SMALL_CASES]),
    "vllm": (vllm_cases.CASES, ()),
}
DEFAULT_DTYPES = {("mlp",): [*DTYPES_BY_NAME], ("vllm",): ["bfloat16"]}
NOT_REACHED = "the run ended before it"

AnyCase = Case | ModelCase | ServingCase | CompiledCallCase | VllmCase
Job = tuple[AnyCase, torch.dtype]


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return count


def _file_or_stdout(text: str) -> Path:
    return user_path("/dev/stdout" if text == "-" else text)


def _parser(command: str) -> Parser:
    parser = Parser(prog=command, description=__doc__)
    add = parser.add_argument
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add("--dtype", **any_of(DTYPES_BY_NAME), help="default: float16; bfloat16 for suite vllm, all for mlp")
    add("--suite", **any_of([*suites.SUITES, *MODEL_SUITES]))
    add("--shape", type=parse_shape, nargs="+", action="extend", metavar="MxNxK", help="as the headline case")
    add("--sizes", type=_at_least(1), nargs="+", action="extend", metavar="N", help="square shapes")
    add("--case", nargs="+", action="extend", metavar="NAME", help="only these cases; * matches any text")
    add("--warmup", type=_at_least(0), help="replays before each round (default: half a round)")
    add("--iters", type=_at_least(1), help="samples per path (default: as many as fill 9 rounds)")
    add("--max-autotune", action="store_true", help="add torch.compile's max-autotune, up to a minute a case")
    add("--json", type=_file_or_stdout, metavar="FILE", help="save the results; - is standard output")
    add("--plot", type=user_path, metavar="FILE", help=f"save a chart ({', '.join(plot.FORMATS)})")
    for backend in CPP_BACKENDS:
        add(f"--skip-{backend}", action="store_true")
    return parser


def _check_outputs(json_path: Path | None, plot_path: Path | None) -> None:
    """Before the run, so that a slip costs no measurements."""
    for path in filter(None, (json_path, plot_path)):
        files.check_writable(path)
    if json_path and json_path.exists() and not files.is_stream(json_path) and json_path.stat().st_size:
        try:
            result_file.load(json_path)
        except result_file.ResultFileError as error:
            raise CommandError(f"--json replaces only earlier results: {error}") from error
    is_shared = plot_path and json_path and plot_path.resolve() == json_path.resolve()
    if plot_path and (plot_path.suffix.lower() not in plot.FORMATS or is_shared):
        raise CommandError(f"--plot must be a file of its own that ends in {' or '.join(plot.FORMATS)}")
    if plot_path and not importlib.util.find_spec("matplotlib"):
        raise CommandError("--plot needs matplotlib. Run: pip install matplotlib")


def _check_model_suite(name: str, arguments: argparse.Namespace, device: DeviceFacts) -> None:
    if name == "vllm" and not (device.kind == "cuda" and importlib.util.find_spec("vllm")):
        raise CommandError("suite vllm needs an NVIDIA GPU, and vLLM. Run: pip install vllm")
    if name == "vllm" and (len(arguments.suite) > 1 or arguments.shape or arguments.sizes):
        raise CommandError("suite vllm needs all of the GPU's memory, so it runs by itself")
    if not importlib.util.find_spec("transformers"):
        raise CommandError(f"suite {name} needs transformers. Run: pip install transformers")
    if any(getattr(arguments, f"skip_{backend}") for backend in CPP_BACKENDS):
        raise CommandError(f"suite {name} always takes `auto`, so it cannot skip a back end")


def _matching(patterns: list[str], names: list[str]) -> set[str]:
    if unknown := [each for each in patterns if not fnmatch.filter(names, each)]:
        raise CommandError(f"--case {unknown[0]} matches none of {', '.join(names)}")
    return {name for each in patterns for name in fnmatch.filter(names, each)}


def _jobs(arguments: argparse.Namespace, *, small: bool) -> list[Job]:
    shapes = [*(arguments.shape or ()), *[(size,) * 3 for size in arguments.sizes or ()]]
    names = arguments.suite or ([] if shapes else ["default"])
    cases: list[AnyCase] = [
        *suites.cases_of([each for each in names if each not in MODEL_SUITES], small=small)
    ]
    cases += [case for name, sized in MODEL_SUITES.items() if name in names for case in sized[small]]
    cases = [case for case in cases if arguments.max_autotune or not getattr(case, "autotuned", False)]
    cases += [
        gemm_case("x".join(map(str, each)), suites.headline_form(*each)) for each in dict.fromkeys(shapes)
    ]
    if arguments.case:
        chosen = _matching(arguments.case, [case.name for case in cases])
        cases = [case for case in cases if case.name in chosen]
    dtypes = arguments.dtype or DEFAULT_DTYPES.get((*names,), ["float16"])
    return [(case, DTYPES_BY_NAME[dtype]) for dtype in dtypes for case in cases]


def _obstacle(job: Job, device: DeviceFacts) -> str | None:
    case, dtype = job
    for library in case.needs if isinstance(case, ModelCase) else ():
        if not importlib.util.find_spec(library):
            return f"{case.name} needs {library}, which is not installed"
    return memory.shortage(case.workload, dtype, device) if isinstance(case, Case) and case.workload else None


def _measure(job: Job, settings: Settings) -> dict[str, Any]:
    case, dtype = job
    assert not isinstance(case, VllmCase)
    if isinstance(case, ServingCase):
        return serving.measure_serving(case, dtype, settings)
    if isinstance(case, CompiledCallCase):
        return compiled_calls.measure_compiled(case, dtype, settings)
    return measure(case, dtype, settings) if isinstance(case, Case) else measure_model(case, dtype, settings)


def _run(
    jobs: list[Job],
    obstacles: dict[Job, str],
    settings: Settings,
    json_path: Path | None,
    plot_path: Path | None,
    engines: Race | None = None,
) -> list[dict[str, Any]]:
    """However the run ends, the finished cases are saved. With none, earlier results stay as they are."""
    # JSON on standard output must stand alone, so that another program can read it.
    output = sys.stderr if json_path and files.is_same_file(json_path, sys.stdout) else sys.stdout
    cases: list[dict[str, Any]] = []
    reasons = obstacles | dict.fromkeys(jobs, NOT_REACHED)

    def results() -> result_file.Results:
        skipped = [
            {"name": case.name, "dtype": dtype_name(dtype), "reason": reason}
            for (case, dtype), reason in reasons.items()
        ]
        return result_file.assemble(settings.device, cases, skipped)

    def print_section(text: str) -> None:
        if not show(text, output, end="\n\n") and not (json_path or plot_path):
            raise BrokenPipeError  # nobody is left to take the results

    print_section(report.heading(results()))
    try:
        with signals.stopping_as_on_ctrl_c(), engines.running() if engines else contextlib.nullcontext():
            for number, job in enumerate(jobs, 1):
                show(f"[{number}/{len(jobs)}] {job[0].name}", sys.stderr)
                try:
                    race = functools.partial(
                        provenance.with_sources, functools.partial(_measure, job, settings)
                    )
                    cases.append(engines.measure(*job) if engines else memory.run_if_it_fits(race))
                except memory.DoesNotFit as reason:
                    reasons[job] = str(reason)
                    continue
                del reasons[job]
                if json_path and not files.is_stream(json_path):
                    result_file.save(json_path, results())  # a crash or SIGKILL leaves no time to save
                print_section(report.case_section(cases[-1]))
    finally:
        if json_path and cases:
            result_file.save(json_path, results())
        if plot_path and cases:
            plot.save_chart(plot_path, cases, settings.device.name)
        if reasons:
            print_section(report.skipped_section(results()))
    show(report.registry_section(results()), output)
    return cases


@console.command()
def main(
    argv: Sequence[str] | None = None,
    *,
    only_paths: Sequence[str] = (),
    command: str = "python -m benchmarks.run_all",
) -> None:
    parser = _parser(command)
    arguments = parser.parse_args(argv)
    try:
        _check_outputs(arguments.json, arguments.plot)
        device = parse_device(arguments.device or ("cpu" if missing_gpu() else "cuda"))
        for name in filter(MODEL_SUITES.__contains__, arguments.suite or ()):
            _check_model_suite(name, arguments, device)
    except (CommandError, OSError) as error:
        parser.error(str(error))
    if device.kind != "cpu":
        torch.cuda.set_device(device.index)
    skipped = [backend for backend in CPP_BACKENDS if getattr(arguments, f"skip_{backend}")]
    settings = Settings(
        device, skipped, arguments.max_autotune, arguments.iters, arguments.warmup, only_paths
    )
    wanted = _jobs(arguments, small=device.kind == "cpu")
    engines = Race.on(device) if arguments.suite == ["vllm"] else None
    reasons = {job: engines.obstacle(*job) if engines else _obstacle(job, device) for job in wanted}
    obstacles = {job: reason for job, reason in reasons.items() if reason}
    if not (jobs := [job for job in wanted if job not in obstacles]):
        parser.error("; ".join(obstacles.values()))
    for reason in obstacles.values():
        show(f"warning: {reason}. It is skipped.", sys.stderr)
    build_ahead([(case, dtype) for case, dtype in jobs if isinstance(case, Case)], settings)
    serving.build_kernels([(case, dtype) for case, dtype in jobs if isinstance(case, ServingCase)], settings)

    jobs = engines.plan(jobs) if engines else jobs
    if not (cases := _run(jobs, obstacles, settings, arguments.json, arguments.plot, engines)):
        raise CommandError("stock vLLM ran no case" if engines else "every case ran out of memory")
    if wrong := [f"{path} on {case['name']}" for case in cases for path in case["wrong"]]:
        raise CommandError(f"wrong results from {', '.join(wrong)}")


if __name__ == "__main__":
    raise SystemExit(main())
