"""Checks the OpenCL kernels, and races them on their device against CLBlast or a copy."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fused_vendor.backends.opencl import driver
from fused_vendor.backends.opencl.calls import DTYPES
from fused_vendor.cli import console
from fused_vendor.cli.console import CommandError, show
from fused_vendor.cli.parser import Parser, any_of
from fused_vendor.core.checks import dtype_name
from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools import accuracy, timing
from fused_vendor.tools.workloads import tensor_maker

from .. import extras_cases, report
from ..cases import COPY, Case, gemm_case, row_case
from ..measure import PEER_SLACK
from ..peers import Unavailable
from ..suites import headline_form
from . import clblast, steps

SCHEDULE = timing.Schedule(rounds=7, round_ms=20)
# Each is larger than a GPU's cache, even in float16.
ROW_SHAPES = {
    "layer_norm": [(49152, 768), (8192, 4096), (2048, 16384)],
    "masked_softmax": [(65536, 512), (8192, 4096)],
    "log_softmax": [(8192, 4096)],
    "bias_act": [(12288, 3072)],
}


def _matmul(size: int) -> Case:
    return extras_cases.product_case(f"matmul-{size}", "matmul", (size, size), (size, size), 2 * size**3)


_PRODUCTS = [
    *map(_matmul, (512, 1024, 2048)),
    gemm_case("linear-2048", headline_form(2048, 2048, 2048)),
    gemm_case("linear-decode", headline_form(16, 4096, 4096)),
    extras_cases.conv_case("conv2d-3x3", (32, 128, 28, 28), 128, (3, 1, 1), "relu", channels_last=True),
]
_ROWS = [row_case(op, *shape) for op, shapes in ROW_SHAPES.items() for shape in shapes]
CASES = {case.name: case for case in (*_PRODUCTS, *_ROWS)}


def _race(case: Case, dtype: torch.dtype, every_config: bool) -> Iterator[dict[str, Any]]:
    """A table's row for each configuration, with the default first. A wrong result is an error."""
    torch.manual_seed(0)
    sample, _ = case.make_inputs(tensor_maker(dtype, "cpu"))
    tensors, options = bind(case.op, *sample.args, **sample.kwargs)
    implementation, problem = steps.implementation_and_problem(case.op, tensors, options)
    if decline := implementation.decline(problem):
        raise CommandError(f"{case.name} cannot run: {decline.message}")
    configs = implementation.configs(problem)[: None if every_config else 1]
    paths = {config: steps.ours(case.op, tensors, options, config) for config in configs}

    (yardstick,) = accuracy.yardsticks(case.op.reference, (*tensors, *options))
    violations = {config: yardstick.violation(each.run()) for config, each in paths.items()}
    rival = None
    if case.yardstick == COPY:
        rival, paths[COPY] = COPY, steps.copy_of(tensors[0])
    elif case.op.name in clblast.OPS:
        try:
            rival, paths[clblast.NAME] = clblast.NAME, clblast.product(case.op, *tensors)
            result = clblast.finder(case.op)(*tensors, *options)
            violations[clblast.NAME] = yardstick.violation(result, slack=PEER_SLACK)
        except Unavailable as reason:
            show(f"Skipped {clblast.NAME}: {reason}", sys.stderr)
            rival = None
            paths.pop(clblast.NAME, None)
    if wrong := [f"{name}: {violation}" for name, violation in violations.items() if violation]:
        raise CommandError(f"wrong results on {case.name} from {'; '.join(wrong)}")

    kernels = steps.kernel_microseconds(paths, SCHEDULE)
    transfers = steps.transfer_microseconds({configs[0]: paths[configs[0]]}, SCHEDULE)
    for config in configs:
        yield {
            "case": case.name,
            "dtype": dtype_name(dtype),
            "config": config + " (default)" * (every_config and config == configs[0]),
            "kernel µs": f"{kernels[config]:.1f}",
            "transfer µs": report.formatted(transfers.get(config), ".0f"),
            "against": rival,
            "its µs": rival and f"{kernels[rival]:.1f}",
            "ratio": rival and f"{kernels[config] / kernels[rival]:.2f}",
        }


@console.command()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m benchmarks.opencl", description=__doc__)
    parser.add_argument("--case", **any_of(CASES), help="default: all")
    parser.add_argument("--every-config", action="store_true", help="race all tiles, not only the default")
    arguments = parser.parse_args(argv)
    if obstacle := driver.obstacle():
        raise CommandError(obstacle.message)
    show(f"# {driver.device().limits.name}", sys.stdout, end="\n\n")
    rows: list[dict[str, Any]] = []
    try:
        for name in arguments.case or CASES:
            show(name, sys.stderr)
            for dtype in DTYPES if CASES[name].yardstick == COPY else [torch.float32]:
                rows += _race(CASES[name], dtype, arguments.every_config)
    finally:
        show(report.table(rows), sys.stdout)


if __name__ == "__main__":
    raise SystemExit(main())
