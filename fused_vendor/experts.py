"""Importing this makes `experts_implementation="fused_vendor"` work in transformers. See docs/moe.md."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from fused_vendor.models import experts, kinds
from fused_vendor.models.deferred import activation_of_call
from fused_vendor.models.guards import approximation_of, is_intercepted

__all__: list[str] = []

# Worked out now, since torch.compile could not follow the tracing that tells what an activation computes.
_ACTIVATIONS = {
    (type(each), approximation_of(each)): kinds.activation_of(each)
    for each in [ACT2FN[name] for name in ACT2FN]
}


def _forward(
    registry: Mapping[str, Any],
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Any:
    reason, function = experts.why_not(module), getattr(module, "act_fn", None)
    if not isinstance(function, nn.Module):
        activation = activation_of_call(function, {})
    elif is_intercepted(function):
        activation, reason = None, "its activation has hooks, or another forward"
    else:
        activation = _ACTIVATIONS.get((type(function), approximation_of(function)))
    if reason is None and activation is not None:
        return experts.run(module, activation, hidden_states, top_k_index, top_k_weights)
    if not torch.compiler.is_compiling():
        reason = reason or "its activation has no fused form"
        warnings.warn(f"fused_vendor leaves {type(module).__name__} to transformers: {reason}", stacklevel=2)
    return registry["grouped_mm"](module, hidden_states, top_k_index, top_k_weights)


for _registry in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
    _registry.register("fused_vendor", functools.partial(_forward, _registry))
