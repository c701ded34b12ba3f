"""Runs transformers' expert layers on `moe`."""

from dataclasses import dataclass
from typing import Any

from fused_vendor.integrations import run_experts
from fused_vendor.models.guards import gains_from_fusing
from fused_vendor.models.patching import Forward


@dataclass(frozen=True)
class ExpertsFusion:
    activation: str
    activation_class: Any
    approximation: str | None

    path = ()

    @property
    def description(self) -> str:
        return f"moe with {self.activation}"

    def replacement(self, original: Forward) -> Forward:
        def forward(experts: Any, *args: Any, **kwargs: Any) -> Any:
            is_usual = len(args) == 3 and not kwargs and gains_from_fusing(experts.down_proj)
            result = run_experts(experts, *args) if is_usual else None
            return original(experts, *args, **kwargs) if result is None else result

        return forward
