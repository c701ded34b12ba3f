"""Finds which of `moe`'s gates a layer of experts has, from what its own code gave."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.core.quantized import Quantized, unchecked
from fused_vendor.integrations.stand_ins import is_same
from fused_vendor.integrations.verdicts import Facts, Left
from fused_vendor.ops.moe import gated

USUAL = "False None 0.0"


def options_of(gate: str) -> dict[str, Any]:
    """A verdict is a string. This one has `moe`'s activation, interleaved, limit and up_offset."""
    activation, interleaved, limit, up_offset = gate.split()
    return {
        "activation": None if activation == "None" else activation,
        "interleaved": interleaved == "True",
        "limit": None if limit == "None" else float(limit),
        "up_offset": float(up_offset),
    }


def forms(facts: Facts) -> Iterator[str]:
    """What may follow the activation, with the usual first. A limit is a number that the code has read."""
    numbers = [
        each for path, each in facts.items() if type(each) is float or (type(each) is int and "limit" in path)
    ]
    limits = None, *[each for each in numbers if 0 <= each < torch.inf]
    return (" ".join(map(str, each)) for each in itertools.product((False, True), limits, (0.0, 1.0)))


def _matrix(stack: Any, number: int) -> Tensor:
    if type(stack) is Quantized:
        return unchecked(stack.data[number], stack.scale[number], stack.dtype).dequantize(torch.float64)
    return stack[number]


def gate_that_gives(
    result: Any,
    among: Any,
    x: Tensor,
    stacks: Any,
    biases: Any,
    ids: Tensor,
    weights: Tensor,
    on_input: bool = False,
) -> str:
    """`stacks` and `biases` are gate_up's and down's. All is computed in float64."""
    for form in among:
        gates = [f"{activation} {form}" for activation in ACTIVATIONS]
        totals = x.new_zeros(len(gates), *x.shape)
        for number in range(stacks[1].shape[0]):
            first, second = [_matrix(each, number) for each in stacks]
            first_bias, second_bias = [each[number] for each in biases] or (0, 0)
            tokens, choices = torch.where(ids == number)
            before, after = (weights[tokens, choices, None], 1)[:: 1 if on_input else -1]
            both = x[tokens] * before @ first.T + first_bias
            hidden = torch.stack([gated(both, **options_of(each)) for each in gates])
            totals.index_add_(1, tokens, (hidden @ second.T + second_bias) * after)
        for gate, expected in zip(gates, totals, strict=True):
            if is_same(result, expected):
                return gate
    raise Left("its own code computes more than `moe`, such as a norm, a cap or another activation")
