"""Runs transformers' expert layers on `moe`."""

import functools
import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from fused_vendor.core.checks import DTYPES
from fused_vendor.core.quantized import unchecked
from fused_vendor.core.schemes import SPAN
from fused_vendor.integrations.calls import can_multiply, without_autocast
from fused_vendor.integrations.packed import PackedExperts
from fused_vendor.integrations.stand_ins import (
    EXPONENTS,
    StandIn,
    exact_products,
    is_same,
    made_up,
    made_up_stack,
)
from fused_vendor.integrations.transformers import gates, quantized, stray_ids
from fused_vendor.integrations.verdicts import Facts, Left, is_plain, verdict
from fused_vendor.ops.moe import ID_DTYPES, moe

NAME = "fused_vendor"  # as an `experts_implementation`
WEIGHTS = ("gate_up_proj", "down_proj")
_IMPLEMENTATION = ".config._experts_implementation"


def holds_experts(module: nn.Module) -> bool:
    """Whether it keeps a stack of matrices, one for each expert of a mixture."""
    is_named = any("expert" in name.lower() for name in (type(module).__name__, *vars(module)))
    return is_named and (
        any(each.dim() >= 3 for each in module.parameters(recurse=False)) or bool(packed_stacks(module))
    )


def packed_stacks(module: nn.Module) -> list[Any]:
    """The shapes of those that are no tensors, but objects of the library whose kernels read them."""
    shapes = [getattr(each, "shape", None) for each in vars(module).values() if not isinstance(each, Tensor)]
    return [each for each in shapes if isinstance(each, (tuple, list)) and len(each) >= 3]


def _weights(values: dict[str, Any]) -> list[Any]:
    """`gate_up` and `down`, as `moe` takes them."""
    if ".down_proj_scale_inv" in values:
        return [unchecked(values[f".{n}"], values[f".{n}_scale_inv"], torch.bfloat16) for n in WEIGHTS]
    return [values[f".{name}"].mT if values[".is_transposed"] else values[f".{name}"] for name in WEIGHTS]


def _biases(values: dict[str, Any]) -> list[Any]:
    return [values[f".{name}_bias"] for name in WEIGHTS] if values.get(".has_bias") else []


def _made_up_weights(real: Any, is_scaled: bool) -> tuple[dict[str, Any], dict[int, int]]:
    """For as many experts as it has, and the sizes that they have in place of its own."""
    given: dict[str, Any] = {}
    size = SPAN if is_scaled else 32
    for name, rows in zip(WEIGHTS, (2 * size, size), strict=True):
        if is_scaled:
            given |= quantized.made_up_experts(real, name, rows)
        elif type(weight := getattr(real, name)) is Tensor and weight.dtype in DTYPES:
            data = made_up_stack(len(weight), rows, size, torch.float64) / 64
            given[f".{name}"] = data.mT if real.is_transposed else data
        else:
            raise Left("its experts are quantised or sharded")
    given[".is_transposed"] = real.is_transposed
    gate_up, down = [
        getattr(real, name).mT if real.is_transposed else getattr(real, name) for name in WEIGHTS
    ]
    count, width, inner = down.shape
    if gate_up.shape != (count, 2 * inner, width) or gate_up.dtype != down.dtype:
        raise Left("its experts' two weights do not match")
    if not is_scaled and getattr(real, "has_bias", False):
        given[".has_bias"] = True
        for name, weight, rows in zip(WEIGHTS, (gate_up, down), (2 * size, size), strict=True):
            if type(bias := getattr(real, f"{name}_bias")) is not Tensor or bias.shape != weight.shape[:2]:
                raise Left("its experts' biases do not match their weights")
            given[f".{name}_bias"] = made_up(count, rows, seed=rows + 1) / 8
    return given, {2 * inner: 2 * size, inner: size, width: size}


def _implementation(real: Any, is_scaled: bool) -> str:
    """The library's own that the layer runs on, or that our name falls back to."""
    name = real.config._experts_implementation or "eager"
    if name == NAME:  # only the loop takes a stored scale for x
        return "eager" if is_scaled and real.activation_scheme == "static" else "grouped_mm"
    if name not in ("eager", "grouped_mm", "batched_mm", "auto"):
        raise Left(f"its experts are set to run on {name}")
    return name


def _check(facts: Facts) -> str:
    """It finds the gate, and after a comma how stray ids are read."""
    real = StandIn(facts)
    if not (hasattr(real, "is_concatenated") and all(hasattr(real, name) for name in WEIGHTS)):
        raise Left("its experts have no gate, or are packed or laid out in a way of their own")
    is_scaled = real.__class__.__name__ == quantized.EXPERTS
    given, sizes = _made_up_weights(real, is_scaled)
    given[_IMPLEMENTATION] = _implementation(real, is_scaled)
    gate_up, down = _weights(given)
    count, size = down.shape[:2]

    # Every expert gets a token, and the first gets all of them, which would show a limit on its load.
    tokens = torch.arange(max(count, 8 * len(EXPONENTS)))
    x = (
        made_up(len(tokens), size, seed=2)
        * 2.0 ** torch.tensor(EXPONENTS).double()[tokens % len(EXPONENTS), None]
    )
    ids = torch.stack([1 + tokens % max(count - 1, 1), tokens * 0], -1)[:, -count:]
    weights = (made_up(len(tokens), 3, seed=3)[:, -ids.shape[1] :] + 2.5) / 4

    def run(*arguments: Tensor) -> Any:
        copies = [each.clone() for each in arguments]
        with quantized.in_plain_torch() if is_scaled else nullcontext(), exact_products():
            result = StandIn(facts, given, sizes).forward(*copies)
        if not all(map(torch.equal, copies, arguments)):
            raise Left("it changes its arguments")
        return result

    def run_one(choice: Tensor) -> Any:
        return run(x[6:7], choice, weights[:1, :1])

    result = run(x, ids, weights)
    if not is_same(run(x[6:7], ids[6:7], weights[6:7]), result[6:7]):
        raise Left("its own code computes something else for a single token")
    if given[_IMPLEMENTATION] == "eager":  # an id past the last adds nothing in `moe`, or is an error there
        with suppress(IndexError, RuntimeError):
            if run(x[:1], ids[:1] * 0 + count, weights[:1]).any():
                raise Left("it has experts with no weights")
    # Grouped products, and quantised layers' own kernels, promise nothing for stray ids.
    is_defined = given[_IMPLEMENTATION] == "eager" or (
        given[_IMPLEMENTATION] == "batched_mm" and not is_scaled
    )
    among = [gates.USUAL] if is_scaled else gates.forms(facts)
    gate = gates.gate_that_gives(result, among, x, (gate_up, down), _biases(given), ids, weights)
    return f"{gate},{stray_ids.reading_of(run_one, count) if is_defined else 'ignored'}"


def why_not_experts(module: nn.Module) -> str | None:
    return None if isinstance(module, PackedExperts) else verdict(_check, module)[0] or None


def options_of_experts(module: nn.Module) -> dict[str, Any]:
    """`moe`'s, for a layer that it can stand in for."""
    if isinstance(module, PackedExperts):
        return module.options
    return gates.options_of(verdict(_check, module)[1].partition(",")[0])


def run_experts(module: nn.Module, x: Any, ids: Any, weights: Any) -> Tensor | None:
    """Like `grouped_mm`, it multiplies in the dtype of 16-bit weights, and answers in that of x."""
    if isinstance(module, PackedExperts):  # its own code is a call of `moe`
        return None
    reason, finding, values = verdict(_check, module)
    if reason:
        return None
    gate_up, down = _weights(values)
    data = values[".down_proj"]
    if not (can_multiply(x, data, down.shape[1]) and is_plain(ids) and is_plain(weights)):
        return None
    if not (x.dim() == ids.dim() == 2 and ids.shape == weights.shape and ids.shape[0] == x.shape[0]):
        return None
    if ids.dtype not in ID_DTYPES or weights.dtype not in DTYPES:
        return None
    gate, reading = finding.split(",")
    ids = stray_ids.read(ids, down.shape[0], reading)
    rows = x if data.dtype not in DTYPES or data.dtype == x.dtype else x.to(data.dtype)
    options = gates.options_of(gate)
    if biases := _biases(values):
        options["gate_up_bias"], options["down_bias"] = [each.to(rows.dtype) for each in biases]
    result = without_autocast(moe, rows, gate_up, down, ids, weights, **options)
    return result if result.dtype == x.dtype else result.to(x.dtype)


def _forward(
    registry: Mapping[str, Any],
    module: nn.Module,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    if (result := run_experts(module, hidden_states, top_k_index, top_k_weights)) is not None:
        return result
    if not torch.compiler.is_compiling():
        reason = why_not_experts(module) or "`moe` does not take these arguments"
        warnings.warn(f"fused_vendor leaves {type(module).__name__} to transformers: {reason}", stacklevel=2)
    return registry["grouped_mm"](module, hidden_states, top_k_index, top_k_weights)


def register() -> None:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    for registry in (ALL_EXPERTS_FUNCTIONS, quantized.registry_of_experts()):
        registry.register(NAME, functools.partial(_forward, registry))
