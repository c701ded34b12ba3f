"""Runs transformers' expert layers on `moe`."""

import functools
import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from fused_vendor.core.activations import ACTIVATIONS, activate
from fused_vendor.core.checks import DTYPES
from fused_vendor.core.quantized import Quantized, unchecked
from fused_vendor.core.schemes import SPAN
from fused_vendor.integrations.calls import can_multiply, without_autocast
from fused_vendor.integrations.stand_ins import (
    EXPONENTS,
    StandIn,
    exact_products,
    is_same,
    made_up,
    made_up_stack,
)
from fused_vendor.integrations.transformers import quantized
from fused_vendor.integrations.verdicts import Facts, Left, is_plain, verdict
from fused_vendor.ops.moe import ID_DTYPES, moe

NAME = "fused_vendor"  # as an `experts_implementation`
_WEIGHTS = ("gate_up_proj", "down_proj")
_IMPLEMENTATION = ".config._experts_implementation"


def holds_experts(module: nn.Module) -> bool:
    """Whether it keeps a stack of matrices, one for each expert of a mixture."""
    is_named = any("expert" in name.lower() for name in (type(module).__name__, *vars(module)))
    return is_named and any(each.dim() >= 3 for each in module.parameters(recurse=False))


def _weights(values: dict[str, Any]) -> list[Any]:
    """`gate_up` and `down`, as `moe` takes them."""
    if ".down_proj_scale_inv" in values:
        return [unchecked(values[f".{n}"], values[f".{n}_scale_inv"], torch.bfloat16) for n in _WEIGHTS]
    return [values[f".{name}"].mT if values[".is_transposed"] else values[f".{name}"] for name in _WEIGHTS]


def _made_up_weights(real: Any, is_scaled: bool) -> tuple[dict[str, Any], dict[int, int]]:
    """For as many experts as it has, and the sizes that they have in place of its own."""
    given: dict[str, Any] = {}
    size = SPAN if is_scaled else 32
    for name, rows in zip(_WEIGHTS, (2 * size, size), strict=True):
        if is_scaled:
            given |= quantized.made_up_experts(real, name, rows)
        elif type(weight := getattr(real, name)) is Tensor and weight.dtype in DTYPES:
            data = made_up_stack(len(weight), rows, size, torch.float64) / 64
            given[f".{name}"] = data.mT if real.is_transposed else data
        else:
            raise Left("its experts are quantised or sharded")
    given[".is_transposed"] = real.is_transposed
    gate_up, down = [
        getattr(real, name).mT if real.is_transposed else getattr(real, name) for name in _WEIGHTS
    ]
    count, width, inner = down.shape
    if gate_up.shape != (count, 2 * inner, width) or gate_up.dtype != down.dtype:
        raise Left("its experts' two weights do not match")
    return given, {2 * inner: 2 * size, inner: size, width: size}


def _implementation(real: Any, is_scaled: bool) -> str:
    """The library's own that the layer runs on, or that our name falls back to."""
    name = real.config._experts_implementation or "eager"
    if name == NAME:  # only the loop takes a stored scale for x
        return "eager" if is_scaled and real.activation_scheme == "static" else "grouped_mm"
    if name not in ("eager", "grouped_mm", "batched_mm", "auto"):
        raise Left(f"its experts are set to run on {name}")
    return name


def _matrix(stack: Any, number: int) -> Tensor:
    if type(stack) is Quantized:
        return unchecked(stack.data[number], stack.scale[number], stack.dtype).dequantize(torch.float64)
    return stack[number]


def _results(x: Tensor, gate_up: Any, down: Any, ids: Tensor, weights: Tensor) -> Tensor:
    """What `moe` gives with each activation, in float64."""
    totals = x.new_zeros(len(ACTIVATIONS), *x.shape)
    for number in range(down.shape[0]):
        first, second = _matrix(gate_up, number), _matrix(down, number)
        tokens, choices = torch.where(ids == number)
        gate, up = (x[tokens] @ first.T).chunk(2, -1)
        hidden = torch.stack([activate(gate, each) * up for each in ACTIVATIONS])
        totals.index_add_(1, tokens, hidden @ second.T * weights[tokens, choices, None])
    return totals


def _check(facts: Facts) -> str:
    """It finds the activation."""
    real = StandIn(facts)
    if not (hasattr(real, "is_concatenated") and all(hasattr(real, name) for name in _WEIGHTS)):
        raise Left("its experts have no gate, or are not laid out as transformers' are")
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

    result = run(x, ids, weights)
    if not is_same(run(x[6:7], ids[6:7], weights[6:7]), result[6:7]):
        raise Left("its own code computes something else for a single token")
    if given[_IMPLEMENTATION] == "eager":  # an id past the last adds nothing in `moe`, or is an error there
        with suppress(IndexError, RuntimeError):
            if run(x[:1], ids[:1] * 0 + count, weights[:1]).any():
                raise Left("it has experts with no weights")
    for activation, expected in zip(ACTIVATIONS, _results(x, gate_up, down, ids, weights), strict=True):
        if is_same(result, expected):
            return activation or ""
    raise Left("its own code computes more than `moe`, such as a norm, a cap or another activation")


def why_not_experts(module: nn.Module) -> str | None:
    return verdict(_check, module)[0] or None


def activation_of_experts(module: nn.Module) -> str | None:
    return verdict(_check, module)[1] or None


def run_experts(module: nn.Module, x: Any, ids: Any, weights: Any) -> Tensor | None:
    """Like `grouped_mm`, it multiplies in the dtype of 16-bit weights, and answers in that of x."""
    reason, activation, values = verdict(_check, module)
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
    rows = x if data.dtype not in DTYPES or data.dtype == x.dtype else x.to(data.dtype)
    result = without_autocast(moe, rows, gate_up, down, ids, weights, activation=activation or None)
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
