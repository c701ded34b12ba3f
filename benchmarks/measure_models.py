"""Checks and times a whole model: eager, optimized, and compiled with and without our back end."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

import fused_vendor as fv
from fused_vendor.compile import backend
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.quantized import Quantized
from fused_vendor.integrations import read_weight
from fused_vendor.tools import accuracy, timing

from .measure import Settings, timing_fields
from .models import Compiling, GenerationCase, Inputs, ModelCase, Runner

ERROR_OVER_EAGER = 1.1
# One call is long enough for a graph, and the weights alone overflow L2.
ONE_CALL_PER_GRAPH = timing.Work(flops=10**13, bytes=0)
OUR_COMPILE = "compile, fused_vendor"


def _copy(model: nn.Module, of_parameter: Callable[[nn.Parameter], nn.Parameter] = lambda each: each) -> Any:
    """By default it shares the weights, so that even the largest model fits for every path."""
    return copy.deepcopy(model, {id(each): of_parameter(each) for each in model.parameters()})


def _widened(parameter: nn.Parameter) -> nn.Parameter:
    fp8 = read_weight(parameter)
    return nn.Parameter(fp8.dequantize(torch.float32) if isinstance(fp8, Quantized) else parameter.float())


def in_fp32(case: ModelCase, model: nn.Module, inputs: Inputs) -> torch.Tensor:
    def widen(value: Any) -> Any:
        for layer in getattr(value, "layers", ()):
            layer.keys, layer.values = layer.keys.float(), layer.values.float()
        return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    arguments = {name: widen(value) for name, value in copy.deepcopy(inputs()).items()}
    wide = _copy(model, _widened).float()
    return case.runner(wide, lambda: arguments, None).checked()


def _variants(case: ModelCase, on_gpu: bool) -> Iterator[tuple[str, bool, Compiling]]:
    """Each path's name, whether it is optimized, and how it is compiled."""
    yield "eager", False, None
    yield "optimize", True, None
    if on_gpu and case.compiles:
        yield "torch.compile", False, {}
        yield "optimize + compile", True, {}
        yield OUR_COMPILE, False, {"backend": backend}
        if case.autotuned:
            yield "max-autotune", False, {"mode": "max-autotune-no-cudagraphs"}


def _runners(case: ModelCase, model: nn.Module, inputs: Inputs, settings: Settings) -> dict[str, Runner]:
    runners = {}
    for name, is_optimized, compiling in _variants(case, settings.device.kind != "cpu"):
        if name == "eager" or settings.wants(name):  # eager's error sets the limit
            own = _copy(model)
            if is_optimized:
                fv.optimize(own)
            runners[name] = case.runner(own, inputs, compiling)
    return runners


def _run(runner: Runner, _input_set: int) -> Any:
    return runner.timed()


def _peak_mib(run: timing.Path) -> float:
    """Beyond what is allocated before the call."""
    run(0)  # another path's graph capture may have freed cuBLAS's workspace, which is not this path's cost
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run(0)
    return round((torch.cuda.max_memory_allocated() - before) / 2**20, 1)


@torch.no_grad()
def measure_model(case: ModelCase, dtype: torch.dtype, settings: Settings) -> dict[str, Any]:
    """One entry of a result file's `cases`."""
    device, on_gpu = settings.device, settings.device.kind != "cpu"
    torch.manual_seed(0)
    torch.compiler.reset()
    with device.torch_device:
        model, inputs = case.build(dtype)
    runners = _runners(case, model, inputs, settings)
    yardstick = accuracy.Yardstick(in_fp32(case, model, inputs).double(), runners["eager"].checked(), dtype)
    # All paths count against one limit, past which a new size would run in eager.
    with torch._dynamo.config.patch(recompile_limit=64):
        errors = {name: yardstick.errors(runner.checked()) for name, runner in runners.items()}
    limit = max(ERROR_OVER_EAGER * yardstick.eager.norm, 1e-5)
    wrong = {
        name: f"its norm-wise error against fp32 is {each.norm:.3g}, and the limit is {limit:.3g}"
        for name, each in errors.items()
        if each.norm > limit
    }
    paths = {name: functools.partial(_run, each) for name, each in runners.items() if name not in wrong}
    peaks = {name: _peak_mib(path) for name, path in paths.items()} if on_gpu else {}
    schedule = timing.Schedule(round_ms=50 if on_gpu else 2, samples=settings.samples, warmup=settings.warmup)
    if isinstance(case, GenerationCase):  # one call takes seconds
        schedule = replace(schedule, rounds=3, warmup=settings.warmup or 0)
    timings = timing.race(paths, 1, ONE_CALL_PER_GRAPH, device, schedule, graphed=case.graphed)
    baseline = "torch.compile" if "torch.compile" in paths else "eager"
    ours = ("optimize", "optimize + compile", OUR_COMPILE)
    return {
        "name": case.name,
        "op": "model",
        "shape": case.shape,
        "detail": "in a CUDA graph" if on_gpu and case.graphed else "with no graph",
        "dtype": dtype_name(dtype),
        "flops": 0,
        "bytes": 0,
        "paths": [
            {
                "path": name,
                "kind": "yardstick" if name == baseline else "ours" if name in ours else "peer",
                **timing_fields(timings[name]),
                "host_us": None,
                "launches": None,
                "max_abs_error": errors[name].worst,
                "peak_mib": peaks.get(name),
            }
            for name in sorted(paths, key=lambda name: timings[name].p50)
        ],
        "skipped": {},
        "wrong": wrong,
    }
