"""Runs transformers' expert layers on `moe`."""

from typing import Any

import torch
from torch import nn

from fused_vendor.integrations import run_experts, run_llama4, weighs_inputs
from fused_vendor.models import graphs
from fused_vendor.models.blocks import wants_plain_calls
from fused_vendor.models.patching import Forward, Fusion
from fused_vendor.policy.rewrites import is_in_place_to_gain, needs_races


def must_win_a_race(weight: Any) -> bool:
    """Their own code is then traced with their block, where the patterns find it."""
    return weight is not None and weight.dtype.itemsize > 1 and needs_races(weight.device)


class ExpertsFusion(Fusion):
    def _applies(self, experts: nn.Module) -> bool:
        """Inside a block's trace, the block has decided. Quantised experts run on the op anywhere."""
        if experts.training or not hasattr(type(experts), "_fusion") or wants_plain_calls():
            return False
        if self.forced:
            return True
        holder: Any = experts._modules.get("experts", experts)  # Llama 4's layer lies around its experts
        weight = holder._parameters.get("down_proj")
        if must_win_a_race(weight):
            return False
        if torch.compiler.is_dynamo_compiling() and graphs.calls_so_far() < 0:
            return True
        return weight is not None and (weight.dtype.itemsize == 1 or is_in_place_to_gain(weight))

    def replacement(self, cls: Any) -> Forward:
        count = 1 if weighs_inputs(cls) else 3

        def forward(experts: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            result: Any = None
            if len(args) == count and not kwargs and self._applies(experts):
                result = (
                    run_llama4(experts, *args)
                    if count == 1
                    else run_experts(experts, args[0], args[1], args[2])
                )
            return cls.forward(experts, *args, **kwargs) if result is None else result

        return forward
