"""Runs transformers' expert layers on `moe`. It goes by the flags with which they describe their weights."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fused_vendor.core.checks import DTYPES
from fused_vendor.core.fp8_formats import is_fp8_experts, read_experts
from fused_vendor.models.guards import approximation_of, can_be_bypassed, can_multiply, is_plain
from fused_vendor.models.patching import Forward
from fused_vendor.ops.moe import moe

_DEFAULT_GATES = (
    ("transformers.integrations.moe", "_default_apply_gate"),
    ("transformers.integrations.finegrained_fp8", "_apply_gate"),
)
_OWN_GATE = "its experts' gate is a formula of its own"


def why_not(experts: Any) -> str | None:
    """Why `moe` would not compute the same. torch.compile can trace this."""
    if not hasattr(experts, "is_concatenated"):
        return "its experts are not laid out as transformers' are"
    if experts.has_bias:
        return "its experts have biases"
    if not (experts.has_gate and experts.is_concatenated):
        return "its experts have no gate, or interleave it"
    gate = type(experts)._apply_gate
    if (gate.__module__, gate.__name__) not in _DEFAULT_GATES or "_apply_gate" in experts.__dict__:
        return _OWN_GATE
    if is_fp8_experts(experts):
        if experts.swiglu_alpha is not None or experts.limit is not None:
            return _OWN_GATE
        if not (is_plain(experts.gate_up_proj) and is_plain(experts.down_proj)):
            return "its experts are sharded"
        return reading if isinstance(reading := read_experts(experts), str) else None
    if not all(
        [is_plain(each) and each.dtype in DTYPES for each in (experts.gate_up_proj, experts.down_proj)]
    ):
        return "its experts are quantised or sharded"
    return None


def run(experts: Any, activation: str, x: Any, ids: Any, weights: Any) -> Any:
    gate_up, down = experts.gate_up_proj, experts.down_proj
    if is_fp8_experts(experts):
        gate_up, down = read_experts(experts)  # type: ignore[str-unpack]
    elif experts.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    return moe(x, gate_up, down, ids, weights, activation=activation).to(x.dtype)


@dataclass(frozen=True)
class ExpertsFusion:
    activation: str
    activation_class: Any  # or the function itself, if the activation is no module
    approximation: str | None

    path = ()

    @property
    def description(self) -> str:
        return f"moe with {self.activation}"

    def _applies(self, experts: Any, x: Any) -> bool:
        takes_x = (
            is_plain(x) and x.dtype in DTYPES
            if is_fp8_experts(experts)
            else can_multiply(x, experts.gate_up_proj)
        )
        if not takes_x or why_not(experts):
            return False
        if not isinstance(function := experts.act_fn, nn.Module):
            return function is self.activation_class
        return (
            can_be_bypassed(function, self.activation_class)
            and approximation_of(function) == self.approximation
        )

    def replacement(self, original: Forward) -> Forward:
        def forward(experts: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 3 and not kwargs and self._applies(experts, args[0]):
                return run(experts, self.activation, *args)
            return original(experts, *args, **kwargs)

        return forward
