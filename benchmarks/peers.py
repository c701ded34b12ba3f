"""Other people's ways to run an op. Each function takes the op's tensors, then its options.

A finder gets one call's arguments. It returns such a function, or raises Unavailable.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from fused_vendor import extras
from fused_vendor.core.op import Op
from fused_vendor.core.traits import in_torch

Function = Callable[..., Any]
MAX_COMPILED_SCAN = 4096


class Unavailable(Exception):
    """Says why a path cannot run a case."""


def _usual_masked_softmax(x: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    # The reference also widens, and guards fully masked rows. Users seldom do, and it would flatter us.
    return (x if scale == 1 else x * scale).masked_fill(~mask, -torch.inf).softmax(-1)


def eager(op: Op[Any], *arguments: Any) -> Function:
    return _usual_masked_softmax if op.name == "masked_softmax" else in_torch(op)


def compiled(op: Op[Any], *arguments: Any, mode: str | None = None) -> Function:
    if op.name == "ssm_scan" and arguments[0].shape[1] > MAX_COMPILED_SCAN:
        raise Unavailable("it takes more than a minute to compile a scan this long")
    return torch.compile(eager(op), dynamic=False, fullgraph=True, mode=mode)


def _plus(result: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    return result if residual is None else result + residual


def addmm_activation(op: Op[Any], *arguments: Any) -> Function:
    x, _, bias, _, _, activation = arguments
    gelu = "gelu_tanh" if x.is_cuda else "gelu"
    if bias is None or activation not in (gelu, "relu"):
        raise Unavailable(f"it computes only bias with {gelu} or relu")

    def run(x: Any, weight: Any, bias: Any, scale: None, residual: Any, activation: str) -> torch.Tensor:
        return _plus(torch._addmm_activation(bias, x, weight.T, use_gelu=activation == gelu), residual)

    return run


def three_steps(op: Op[Any], *arguments: Any) -> Function:
    """Our own tile_pack and tile_unpack, around one compiled kernel."""
    a, b, c, d = arguments[-2]
    transform = torch.compile(lambda tiles: (a * tiles + b) * (c * tiles + d).relu(), dynamic=False)

    def run(x: Any, ids: Any, *others: Any) -> torch.Tensor:
        tiles = transform(extras.tile_pack(x, ids, others[-3], validate=False))
        return extras.tile_unpack(x, tiles, ids, validate=False)[0]

    return run


def installed_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unavailable(f"it is not installed ({error})") from error


def quack(op: Op[Any], *arguments: Any) -> Function:
    gemms = installed_module("quack.gemm_interface")
    if op.name == "rms_norm":
        return lambda x, weight, eps: installed_module("quack.rmsnorm").rmsnorm(x, weight, eps=eps)
    activations = {None: None, "gelu_tanh": "gelu_tanh_approx", "silu": "silu", "relu": "relu"}
    if op.name != "linear" or arguments[-1] not in activations:
        raise Unavailable("this benchmark has no QuACK call for this function")

    def run(x: Any, weight: Any, bias: Any, scale: None, residual: Any, activation: Any) -> torch.Tensor:
        if activation is None and residual is not None:
            return gemms.gemm_add(x, weight.T, residual, bias=bias)
        options = {"bias": bias, "activation": activations[activation], "store_preact": False}
        return _plus(gemms.gemm_act(x, weight.T, **options)[1], residual)

    return run


def liger(op: Op[Any], *arguments: Any) -> Function:
    kernels = installed_module("liger_kernel.transformers.functional")
    functions: dict[str, Function] = {
        "layer_norm": lambda x, weight, bias, eps, _: kernels.liger_layer_norm(x, weight, bias, eps),
        "rms_norm": kernels.liger_rms_norm,
        "add_rms_norm": kernels.liger_fused_add_rms_norm,
    }
    return functions[op.name]


def finders_for(op: Op[Any], *, autotune: bool) -> dict[str, Callable[..., Function]]:
    """The peers that have something like this op, by the name that reports give them."""
    finders: dict[str, tuple[Callable[..., Function], bool]] = {
        "eager": (eager, True),
        "torch.compile": (compiled, True),
        "max-autotune": (functools.partial(compiled, mode="max-autotune-no-cudagraphs"), autotune),
        "torch._addmm_activation": (addmm_activation, op.name == "linear"),
        "three steps": (three_steps, op.name == "pack_op_unpack"),
        "QuACK": (quack, op.name in ("linear", "rms_norm")),
        "Liger": (liger, op.name in ("layer_norm", "rms_norm", "add_rms_norm")),
    }
    return {name: finder for name, (finder, applies) in finders.items() if applies}
