"""Arguments that several commands share."""

from __future__ import annotations

import argparse
import re

import torch

from fused_vendor.activations import ACTIVATIONS
from fused_vendor.checks import DTYPES, dtype_name
from fused_vendor.device import DeviceFacts, facts_of, missing_gpu
from fused_vendor.workloads import GemmWorkload

DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in DTYPES}


class CommandError(Exception):
    """A mistake to report without a traceback."""


def parse_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x×][1-9]\d*){2}", text):
        raise argparse.ArgumentTypeError(f"expected three positive numbers as MxNxK, got {text!r}")
    return tuple(map(int, re.split("[x×]", text)))


def parse_device(text: str) -> DeviceFacts:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise CommandError(f"--device must be cpu, cuda or cuda:N, got {text!r}")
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
    group.add_argument("--op", choices=("linear", "gated_linear"), default="linear")
    group.add_argument("--activation", choices=("none", *ACTIVATIONS[1:]), help="default: the op's own")
    group.add_argument("--residual", nargs="?", const="same", choices=("same", "float32"), help="its dtype")
    group.add_argument("--output-scale", action="store_true")
    group.add_argument("--transposed-weight", action="store_true", help="the weight is stored as [K, N]")


def workloads_from(arguments: argparse.Namespace) -> list[GemmWorkload]:
    described = (
        arguments.activation,
        arguments.residual,
        arguments.output_scale,
        arguments.transposed_weight,
    )
    if not arguments.shape and (any(described) or arguments.op != "linear"):
        raise CommandError("flags that describe the calls need --shape")
    gated = arguments.op == "gated_linear"
    if gated and (arguments.residual or arguments.output_scale):
        raise CommandError("gated_linear takes neither --residual nor --output-scale")
    activation = arguments.activation or ("silu" if gated else "none")
    return [
        GemmWorkload(
            m,
            n,
            k,
            activation=None if activation == "none" else activation,
            residual=arguments.residual == "same",
            fp32_residual=arguments.residual == "float32",
            output_scale=arguments.output_scale,
            transposed_weight=arguments.transposed_weight,
            gated=gated,
        )
        for m, n, k in arguments.shape or ()
    ]
