"""What a benchmark case is, and how each kind makes its inputs and its yardstick."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from fused_vendor.core.op import OPS, MakeTensor, Op, Sample
from fused_vendor.tools.workloads import GemmWorkload

BARE_MATMUL = "bare matmul"
COPY = "copy"

# A call's arguments, and the yardstick's work on the same memory.
Inputs = tuple[Sample, Callable[[], Any]]


@dataclass(frozen=True)
class Case:
    name: str
    op: Op[Any]
    shape: str
    detail: str
    yardstick: str
    make_inputs: Callable[[MakeTensor], Inputs]
    # Where the op's arguments do not tell: its arithmetic, and the elements that it moves.
    flops: int | None = None
    elements: int | None = None
    workload: GemmWorkload | None = None  # of a GEMM, whose need for memory can be foreseen
    bytes_moved: Callable[[torch.dtype], int] | None = None  # where a call reads only part of its inputs


def gemm_case(name: str, workload: GemmWorkload) -> Case:
    def make_inputs(make: MakeTensor) -> Inputs:
        weight = workload.weight(make)
        sample = workload.sample(make, weight)
        return sample, functools.partial(F.linear, sample.args[0], weight)

    return Case(
        name, workload.op, workload.shape, workload.epilogue, BARE_MATMUL, make_inputs, workload=workload
    )


def mlp_case(name: str, rows: int, features: int, hidden: int) -> Case:
    def make_inputs(make: MakeTensor) -> Inputs:
        x = make(rows, features)
        w1, w2 = make(hidden, features, scale=features**-0.5), make(features, hidden, scale=hidden**-0.5)
        return Sample(name, (x, w1, w2)), lambda: F.linear(F.linear(x, w1), w2)

    return Case(
        name, OPS["mlp"], f"{rows}×{hidden}×{features}", "Linear, silu, Linear", BARE_MATMUL, make_inputs
    )


def row_case(op_name: str, rows: int, width: int) -> Case:
    op = OPS[op_name]
    adds = op.outputs == 2
    options = {"activation": "gelu"} if op_name == "bias_act" else {}
    vectors = [name for name in op.tensor_names if name in ("weight", "bias")]

    def make_inputs(make: MakeTensor) -> Inputs:
        matrices = make(1 + adds, rows, width)  # in one buffer, so that one copy moves the op's bytes
        extras: dict[str, torch.Tensor] = {name: make(width) for name in vectors}
        if "mask" in op.tensor_names:
            extras["mask"] = make(rows, width) > -1
        return Sample(op_name, tuple(matrices), extras | options), matrices.clone

    detail = ", ".join([*vectors, *options.values(), *["full boolean mask"] * ("mask" in op.tensor_names)])
    return Case(f"{op_name}-{rows}x{width}", op, f"{rows}×{width}", detail, COPY, make_inputs)
