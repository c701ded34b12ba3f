"""Part of suite `serving`: what one call inside a compiled graph costs the host."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_vendor as fv
from fused_vendor.compile import backend
from fused_vendor.core.checks import dtype_name
from fused_vendor.tools.workloads import tensor_maker

from . import serving
from .measure import Settings

OP = "compiled call"
YARDSTICK = "Inductor's addmm"
WIDTH, HEAD = 256, 64

Step = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x, a weight and a bias, and with x's shape


def _attention(x: Tensor, _weight: Tensor, _bias: Tensor) -> Tensor:
    heads = x.unflatten(-1, (-1, HEAD)).transpose(1, 2)
    return fv.attention(heads, heads, heads).transpose(1, 2).flatten(2)


THEIRS: dict[str, Step] = {YARDSTICK: F.linear, "Inductor's mm": lambda x, weight, _: F.linear(x, weight)}
OURS: dict[str, Step] = {
    "linear": fv.linear,
    "linear, gelu, residual": lambda x, weight, bias: fv.linear(
        x, weight, bias, activation="gelu", residual=x
    ),
    "gated_linear": lambda x, weight, _: fv.gated_linear(x, weight, weight),
    "rms_norm": lambda x, _, bias: fv.rms_norm(x, bias),
    "attention": _attention,
}


@dataclass(frozen=True)
class CompiledCallCase:
    name: str
    detail: str
    lengths: Sequence[int]  # that the graph is called with in turn
    depth: int = 32  # calls in the graph, whose own cost they share
    calls: int = 200  # of the graph that are timed, after as many that are not


CASES = [
    CompiledCallCase("compiled-static", "static shapes", (40,)),
    CompiledCallCase("compiled-dynamic", "dynamic shapes, 8 lengths in turn", range(33, 41)),
    CompiledCallCase("compiled-new-lengths", "dynamic shapes, each length new", range(129, 529)),
]
SMALL_CASES = [CompiledCallCase("small-compiled", "dynamic shapes", (3, 5), depth=2, calls=4)]


def _chain(step: Step, depth: int, *operands: Tensor) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Tensor:
        for _ in range(depth):
            x = step(x, *operands)
        return x

    return run


@torch.no_grad()
@torch._dynamo.config.patch(recompile_limit=64)  # all paths run one function
def measure_compiled(case: CompiledCallCase, dtype: torch.dtype, settings: Settings) -> dict[str, Any]:
    """One entry of a result file's `cases`, with times for one call."""
    torch.manual_seed(0)
    torch.compiler.reset()
    make = tensor_maker(dtype, settings.device.torch_device)
    operands = make(WIDTH, WIDTH, scale=0.5 * WIDTH**-0.5), make(WIDTH)
    chains = {name: _chain(step, case.depth, *operands) for name, step in (THEIRS | OURS).items()}
    compiled = functools.partial(torch.compile, fullgraph=True)
    paths = {
        name: compiled(chain, backend=backend if name in OURS else "inductor")
        for name, chain in chains.items()
    }

    def inputs(length: int) -> tuple[Tensor]:
        x = make(1, length, WIDTH)
        (torch._dynamo.mark_dynamic if len(case.lengths) > 1 else torch._dynamo.mark_static)(x, 1)
        return (x,)

    (x,) = inputs(case.lengths[0])
    differing = [name for name in OURS if not torch.equal(paths[name](x), chains[name](x))]
    paths = {name: path for name, path in paths.items() if name not in differing}
    timed, warm_up = (
        settings.samples or case.calls,
        case.calls if settings.warmup is None else settings.warmup,
    )
    lengths, on_gpu = itertools.cycle(case.lengths), settings.device.kind != "cpu"
    serving.microseconds(paths, map(inputs, itertools.islice(lengths, 1 + warm_up)), on_gpu)
    times = serving.microseconds(paths, map(inputs, itertools.islice(lengths, timed)), on_gpu)
    rows = [
        serving.row_of(
            name,
            "ours" if name in OURS else "yardstick" if name == YARDSTICK else "peer",
            [(host / case.depth, whole / case.depth) for host, whole in times[name]],
        )
        for name in paths
    ]
    return {
        "name": case.name,
        "op": OP,
        "shape": f"{case.depth} calls of width {WIDTH}",
        "detail": case.detail,
        "dtype": dtype_name(dtype),
        "flops": 0,
        "bytes": 0,
        "paths": sorted(rows, key=lambda row: row["p50_us"]),
        "skipped": {},
        "wrong": dict.fromkeys(differing, "it differs from the same calls with no compiling"),
    }
