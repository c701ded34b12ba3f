"""A state-space scan along a sequence of tiles or tokens."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.backends.triton.ssm_scan import COEFFICIENTS, SHARES, TritonScan
from fused_vendor.core import checks
from fused_vendor.core.layouts import Output
from fused_vendor.core.op import MakeTensor, Sample
from fused_vendor.extras import coefficients
from fused_vendor.extras.base import Coefficient
from fused_vendor.ops.common import widened
from fused_vendor.ops.tensor_op import TensorOp
from fused_vendor.runtime import dispatch

REVERSED = {"forward": (False,), "backward": (True,), "both": (False, True)}


def _states(inputs: Tensor, decay: Tensor, initial: Tensor) -> Tensor:
    """The initial state and the one after each step. Each round doubles the steps that an entry includes."""
    states, reach = torch.cat([initial[:, None], inputs], 1), 1
    while reach < states.shape[1]:
        states = states + F.pad(decay * states[:, :-reach], (0, 0, reach, 0))
        decay, reach = decay * decay, 2 * reach
    return states


def _state_shape(x: Tensor, direction: str) -> tuple[int, ...]:
    return (*[2] * (direction == "both"), x.shape[0], x.shape[2])


class Scan(TensorOp):
    name, outputs = "ssm_scan", 2
    tensor_names = ("input", *COEFFICIENTS, "initial_state")
    option_schema = ("float[] numbers", "str direction", "str merge")
    implementations = (TritonScan(),)

    def check(self, x: Tensor, *arguments: Any) -> None:
        gate, initial, _, direction, _ = arguments[4:]
        checks.check_tensor("input", x, checks.DTYPES)
        checks.check_dims("input", x, "B, K, C")
        coefficients.check(COEFFICIENTS[:4], arguments[:4], x, x.shape[2])
        checks.check_broadcast("gate", gate, x, x.shape, torch.float32)
        if initial is not None:
            checks.check_operand("initial_state", initial, x, torch.float32)
            checks.check_shape("initial_state", initial, _state_shape(x, direction))

    def reference(self, x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        (initial, numbers, direction, merge), wide = arguments[5:], widened(x)
        decay, input_gain, state_bias, output_gain, gate = coefficients.joined(arguments[:5], numbers, wide)
        inputs = (1 - decay) * (input_gain * wide + state_bias)
        initial = wide.new_zeros(_state_shape(x, direction)) if initial is None else widened(initial)
        runs, finals = [], []
        for side, is_reversed in enumerate(REVERSED[direction]):
            start = initial[side] if direction == "both" else initial
            states = _states(inputs.flip(1) if is_reversed else inputs, decay, start)
            runs.append(states[:, 1:].flip(1) if is_reversed else states[:, 1:])
            finals.append(states[:, -1])
        merged, final = runs[0], torch.stack(finals)
        if direction == "both":
            share = SHARES[merge]
            merged = gate * runs[0] + (1 - gate) * runs[1] if share is None else share * (runs[0] + runs[1])
        return (output_gain * merged).to(x.dtype).contiguous(), final.reshape(initial.shape).contiguous()

    def results(self, x: Tensor, *arguments: Any) -> list[Output]:
        return [Output(x.shape, x.dtype), Output(_state_shape(x, arguments[-2]), torch.float32)]

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        def terms(channels: int) -> tuple[Tensor, ...]:
            return (make(channels) + 2).sigmoid(), make(channels), make(channels), make(channels)

        both = {"direction": "both"}
        yield Sample("forward", (make(2, 150, 24), *terms(24)))
        options: dict[str, Any] = {"direction": "both", "gate": make(1, 20, 24).sigmoid()}
        yield Sample("gated", (make(1, 20, 24), *terms(24)), options | {"initial_state": make(2, 1, 24)})
        options = {"direction": "backward", "initial_state": make(1, 70).float()}
        yield Sample("backward", (make(1, 70, 131).mT, 0.9, 2.0, -0.5, 1.5), options)
        yield Sample("sum", (make(1, 131, 16), *terms(16)[:2]), both)
        yield Sample("average", (make(1, 140, 5), *terms(5)), both | {"merge": "average"})


SCAN = Scan()


@dispatch.register(SCAN)
def ssm_scan(
    input: Tensor,
    decay: Coefficient,
    input_gain: Coefficient = 1.0,
    state_bias: Coefficient = 0.0,
    output_gain: Coefficient = 1.0,
    *,
    direction: str = "forward",
    merge: str | None = None,
    gate: Coefficient | None = None,
    initial_state: Tensor | None = None,
    backend: str = "auto",
    config: str | None = None,
) -> tuple[Tensor, Tensor]:
    """(output_gain * state at each step of [B, K, C], the final state in fp32), where

        state = decay * state + (1 - decay) * (input_gain * x + state_bias)

    `direction` is "forward", "backward" or "both". Both are merged by "sum", by "average", or, given a
    `gate`, as gate * forward + (1 - gate) * backward. A state is [B, C], or [2, B, C] for both.
    """
    checks.check_choice("direction", direction, tuple(REVERSED))
    checks.check_choice("merge", merge, (None, *SHARES))
    if direction != "both" and not (merge is None and gate is None):
        raise ValueError(f"direction must be 'both' for merge or gate to apply, got {direction!r}")
    merge = merge or ("sum" if gate is None else "gate")
    if (merge == "gate") != (gate is not None):
        raise ValueError(f"gate must be given if and only if merge is 'gate', got merge={merge!r}")
    terms = decay, input_gain, state_bias, output_gain, 0.0 if gate is None else gate
    tensors, numbers = coefficients.split(COEFFICIENTS, terms)
    return dispatch.call(SCAN, (input, *tensors, initial_state), (numbers, direction, merge), backend, config)
