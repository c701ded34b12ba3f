"""Checks and times a whole model: eager, compiled, optimized, and both."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import fused_vendor as fv
from benchmarks.measure import Settings, timing_fields
from benchmarks.models import ModelCase
from fused_vendor.core.checks import dtype_name
from fused_vendor.tools import accuracy, timing

# Rounding errors add up differently through many layers, so the bound is looser than an op's.
ERROR_OVER_EAGER = 1.5
# One call is long enough for a graph, and the weights alone overflow L2.
ONE_CALL_PER_GRAPH = timing.Work(flops=10**13, bytes=0)


def _call(model: Callable[..., Any], inputs: Callable[[], dict[str, Any]], _: int = 0) -> torch.Tensor:
    return model(**inputs())[0]


def _in_fp32(model: nn.Module, inputs: dict[str, Any]) -> torch.Tensor:
    def widen(value: Any) -> Any:
        for layer in getattr(value, "layers", ()):
            layer.keys, layer.values = layer.keys.float(), layer.values.float()
        return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    return copy.deepcopy(model).float()(**{name: widen(value) for name, value in inputs.items()})[0]


def _peak_mib(run: timing.Path) -> float:
    """Beyond what is allocated before the call."""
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
    optimized = copy.deepcopy(model)
    fv.optimize(optimized)
    variants: dict[str, Callable[..., Any]] = {"eager": model, "optimize": optimized}
    compiles = on_gpu and case.graphed
    if compiles:
        variants["torch.compile"] = torch.compile(model, dynamic=False)
        variants["optimize + compile"] = torch.compile(optimized, dynamic=False)
    paths = {
        name: functools.partial(_call, each, inputs)
        for name, each in variants.items()
        if name == "eager" or settings.wants(name)  # eager's error sets the limit
    }

    yardstick = accuracy.Yardstick(_in_fp32(model, inputs()).double(), paths["eager"](), dtype)
    errors = {name: yardstick.errors(path()) for name, path in paths.items()}
    limit = max(ERROR_OVER_EAGER * yardstick.eager.norm, 1e-5)
    wrong = {
        name: f"its norm-wise error against fp32 is {each.norm:.3g}, and the limit is {limit:.3g}"
        for name, each in errors.items()
        if each.norm > limit
    }
    paths = {name: path for name, path in paths.items() if name not in wrong}
    peaks = {name: _peak_mib(path) for name, path in paths.items()} if on_gpu else {}
    schedule = timing.Schedule(
        round_ms=100 if on_gpu else 2, samples=settings.samples, warmup=settings.warmup
    )
    timings = timing.race(paths, 1, ONE_CALL_PER_GRAPH, device, schedule, graphed=case.graphed)
    baseline = "torch.compile" if "torch.compile" in paths else "eager"
    return {
        "name": case.name,
        "op": "model",
        "shape": case.shape,
        "detail": "in a CUDA graph" if compiles else "with no graph",
        "dtype": dtype_name(dtype),
        "flops": 0,
        "bytes": 0,
        "paths": [
            {
                "path": name,
                "kind": "yardstick" if name == baseline else "ours" if "optimize" in name else "peer",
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
