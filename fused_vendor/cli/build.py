"""Compile C++ kernels ahead of time. It needs no GPU."""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from fused_vendor import build
from fused_vendor.backends import CPP_BACKENDS, KERNEL_BACKENDS
from fused_vendor.backends.native.attention_prefill import default_tiles
from fused_vendor.build import cache
from fused_vendor.cli.arguments import DTYPES_BY_NAME, add_workload_arguments, parse_device, workloads_from
from fused_vendor.cli.console import CommandError
from fused_vendor.cli.parser import any_of, user_path
from fused_vendor.core.device import KNOWN_GPUS, DeviceFacts, missing_gpu
from fused_vendor.core.files import check_writable
from fused_vendor.core.op import OPS, Op, Sample
from fused_vendor.core.problems.masks import SummaryForm
from fused_vendor.core.quantized import DEFAULT_FORMAT, quantize
from fused_vendor.ops.attention import ATTENTION
from fused_vendor.ops.moe import MOE
from fused_vendor.ops.packed_attention import PAGED_ATTENTION, VARLEN_ATTENTION
from fused_vendor.ops.rowwise import RowOp
from fused_vendor.ops.shared_mask import MASK_SUMMARY
from fused_vendor.tools.workloads import GemmWorkload, problem_of, tensor_maker

HEADLINE = GemmWorkload(4096, 4096, 4096, "gelu_tanh", residual=True)
Call = tuple[Op[Any], Sample]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "With no --shape, it builds the native and cuBLASLt kernels, and CUTLASS's for bias, "
        "gelu_tanh and a residual. With --shape or --head-size, it builds only what those calls need."
    )
    parser.add_argument("--arch", **any_of(KNOWN_GPUS), help="default: this machine's GPU, or else sm_90")
    parser.add_argument("--dtype", **any_of(DTYPES_BY_NAME), default=["bfloat16", "float16"])
    parser.add_argument("--backend", **any_of(CPP_BACKENDS), help="default: all")
    parser.add_argument("--export", type=user_path, metavar="FOLDER", help="also copy them here, for a wheel")
    head_sizes: dict[str, Any] = any_of(map(str, range(8, 257, 8))) | {"metavar": "D"}
    parser.add_argument("--head-size", **head_sizes, default=[], help="build native attention for these")
    add_workload_arguments(parser, required=False)


def _every_product(dtype: torch.dtype) -> Iterator[Call]:
    """Each form of GEMM and of `moe` that has builds of its own."""
    make = tensor_maker(dtype, "meta")
    forms: list[dict[str, Any]] = [{}, {"gated": True}, {"fp32_residual": True}]
    weights: list[dict[str, Any]] = [{}, {"transposed_weight": True}, {"scheme": "row"}, {"scheme": "block"}]
    for form, weight in itertools.product(forms, weights):
        workload = GemmWorkload(4096, 4096, 4096, None, **form, **weight)
        yield workload.op, workload.sample(make)
    x, experts = make(1, 128), (make(2, 256, 128), make(2, 128, 128))
    quantized, routing = [quantize(each, "row") for each in experts], (make(1, 1).long(), make(1, 1))
    yield MOE, Sample("", (x, *experts, *routing))
    yield MOE.in_format[DEFAULT_FORMAT], Sample("", (x, *quantized, *routing))


def _row_calls(dtype: torch.dtype) -> Iterator[Call]:
    """Calls for which `auto` takes the native row kernels: wide ones, or any where Triton cannot build."""
    for width in (4096, 50257):  # rows that are aligned, and rows that are not
        x = torch.empty(2, width, dtype=dtype, device="meta")
        for op, mask in itertools.product(OPS.values(), (None, x > 0, x)):
            operands = {"x": x, "residual": x, "weight": x[0], "bias": x[0], "mask": mask}
            if isinstance(op, RowOp) and op.implementation("native"):
                yield op, Sample("", tuple(operands[name] for name in op.tensor_names))


def _attention_calls(dtype: torch.dtype, width: int) -> Iterator[Call]:
    """A decode step, a speculative one and a prefill. No other size of call takes other kernels."""
    make, index = tensor_maker(dtype, "meta"), partial(torch.empty, dtype=torch.int32, device="meta")
    for queries in (1, 8, 512):
        q, k = make(2, 8, queries, width), make(2, 2, 512, width)
        yield from [(ATTENTION, Sample("", (q, k, k, mask))) for mask in (None, make(512) > 0)]
        q, k = make(2 * queries, 8, width), make(64, 16, 2, width)
        yield VARLEN_ATTENTION, Sample("", (q, k[0], k[0], index(3), index(3), queries, 16))
        yield PAGED_ATTENTION, Sample("", (q, k, k, index(2, 32), index(3), index(2), queries))
    tiles = default_tiles(width, is_masked=True)
    yield (
        MASK_SUMMARY,
        Sample("", (make(2, 1, 512, 512) > 0, SummaryForm("bits", tiles.rows, tiles.keys).name)),
    )


def specs_for(
    backend: str,
    dtype: torch.dtype,
    device: DeviceFacts,
    workloads: Sequence[GemmWorkload],
    head_sizes: Sequence[int] = (),
) -> Iterator[build.BuildSpec]:
    """With no workloads and no head sizes, the back end's usual kernels."""
    if KERNEL_BACKENDS[backend].unsupported_device(device):
        return
    is_usual = not (workloads or head_sizes)
    make = tensor_maker(dtype, "meta")
    calls: list[Call] = [(each.op, each.sample(make)) for each in ([HEADLINE] if is_usual else workloads)]
    calls += [call for width in head_sizes for call in _attention_calls(dtype, width)]
    if takes_all := is_usual and KERNEL_BACKENDS[backend].builds_every_config:
        calls += [*_every_product(dtype), *_row_calls(dtype)]
        yield from KERNEL_BACKENDS[backend].helper_builds
    for op, sample in calls:
        problem = problem_of(op, sample, device)
        if (kernels := op.implementation(backend)) and not kernels.decline(problem):
            for config in kernels.configs(problem) if takes_all else [kernels.default_config(problem)]:
                yield from kernels.builds(problem, config)


def run(arguments: argparse.Namespace) -> None:
    use_known = arguments.arch or missing_gpu()
    devices = (
        [KNOWN_GPUS[arch] for arch in arguments.arch or ["sm_90"]] if use_known else [parse_device("cuda")]
    )
    if arguments.export:
        check_writable(arguments.export / "library.so", new_folders=True)
    backends = arguments.backend or list(CPP_BACKENDS)
    if not arguments.backend and not build.missing_tool():
        for backend in KERNEL_BACKENDS.values():
            if backend.is_optional and (missing := build.missing_tool(backend.build_needs or ())):
                print(f"Skipping {backend.name}. {missing}")
                backends.remove(backend.name)
    workloads, head_sizes = workloads_from(arguments), [*map(int, arguments.head_size)]
    specs: dict[build.BuildSpec, None] = {}
    for device in devices:
        needed = [
            spec
            for backend, dtype in itertools.product(backends, arguments.dtype)
            for spec in specs_for(backend, DTYPES_BY_NAME[dtype], device, workloads, head_sizes)
        ]
        if not needed:
            raise CommandError(f"{' and '.join(backends)} cannot run these calls on {device.name}")
        specs |= dict.fromkeys(needed)
    libraries = build.ensure([build.BINDING, *specs])
    if arguments.export:
        cache.export([build.BINDING, *specs], arguments.export)
    names = " and ".join(device.name for device in devices)
    print(f"{len(libraries)} libraries for {names} are ready in {libraries[-1].parent}")
