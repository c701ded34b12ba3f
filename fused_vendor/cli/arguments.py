"""Arguments that several commands share."""

import argparse
import itertools
import re

import torch

from fused_vendor.cli.console import CommandError
from fused_vendor.cli.parser import any_of, one_of
from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.core.checks import DTYPES, dtype_name
from fused_vendor.core.device import DeviceFacts, facts_of, missing_gpu
from fused_vendor.core.spellings import shape_of
from fused_vendor.tools import memory
from fused_vendor.tools.workloads import GemmWorkload

DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in DTYPES}
# torch cannot describe much larger tensors, even with no memory behind them.
MAX_BYTES = 2**62


def parse_shape(text: str) -> tuple[int, ...]:
    if (shape := shape_of(text)) is None:
        raise argparse.ArgumentTypeError(f"expected three positive numbers as MxNxK, got {text!r}")
    return shape


def parse_device(typed: str) -> DeviceFacts:
    text = typed.strip().lower().replace("gpu", "cuda")
    text = f"cuda:{text}" if text.isdecimal() else text
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise CommandError(f"--device must be cpu, cuda or cuda:N, got {typed!r}")
    if text == "cpu":
        return facts_of(torch.device("cpu"))
    if missing := missing_gpu():
        raise CommandError(f"{text} cannot be used: {missing[1]}")
    index = int(text.partition(":")[2] or torch.cuda.current_device())
    if index >= torch.cuda.device_count():
        raise CommandError(f"{text} does not exist: this machine has {torch.cuda.device_count()} GPU(s)")
    return facts_of(torch.device("cuda", index))


def add_workload_arguments(parser: argparse.ArgumentParser, *, required: bool) -> None:
    group = parser.add_argument_group("the calls")
    group.add_argument(
        "--shape", type=parse_shape, nargs="+", action="extend", metavar="MxNxK", required=required
    )
    group.add_argument("--op", **any_of(("linear", "gated_linear")), default=["linear"])
    activations = ("none", *filter(None, ACTIVATIONS))
    group.add_argument("--activation", **any_of(activations), help="default: the op's own")
    group.add_argument("--residual", **one_of(("same", "float32")), nargs="?", const="same", help="its dtype")
    group.add_argument("--output-scale", action="store_true")
    group.add_argument("--transposed-weight", action="store_true", help="the weight is stored as [K, N]")


def workloads_from(arguments: argparse.Namespace) -> list[GemmWorkload]:
    epilogue = arguments.activation or arguments.residual or arguments.output_scale
    if not arguments.shape and (epilogue or arguments.transposed_weight or arguments.op != ["linear"]):
        raise CommandError("flags that describe the calls need --shape")
    if "gated_linear" in arguments.op and (arguments.residual or arguments.output_scale):
        raise CommandError("gated_linear takes neither --residual nor --output-scale")
    workloads = [
        GemmWorkload(
            m,
            n,
            k,
            activation=None if activation == "none" else activation,
            residual=arguments.residual == "same",
            fp32_residual=arguments.residual == "float32",
            output_scale=arguments.output_scale,
            transposed_weight=arguments.transposed_weight,
            gated=op == "gated_linear",
        )
        for (m, n, k), op in itertools.product(dict.fromkeys(arguments.shape or ()), arguments.op)
        for activation in arguments.activation or ["silu" if op == "gated_linear" else "none"]
    ]
    for workload in workloads:
        if memory.least_bytes(workload, torch.float32) > MAX_BYTES:
            raise CommandError(f"{workload.shape} is too large for any memory")
    return workloads
