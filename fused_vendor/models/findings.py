"""What the traces of one kind of block have shown, by the paths of its modules."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from fused_vendor import patterns
from fused_vendor.models import survey
from fused_vendor.policy.races import ON_THIS_GPU


@dataclass
class Findings:
    fused: dict[str, list[str]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    unfamiliar: dict[str, str] = field(default_factory=dict)  # attention and experts that no op computes
    not_won: dict[str, str] = field(default_factory=dict)  # rewrites that have won no race
    with_epilogue: set[str] = field(default_factory=set)
    without_epilogue: dict[str, str] = field(default_factory=dict)  # and why
    is_traced: bool = False
    is_forecast: bool = False  # whether that was on made-up arguments
    failure: str | None = None
    inner: dict[str, "Findings"] = field(default_factory=dict)  # of its parts, where they run on their own

    def _drop_forecast(self) -> None:
        if self.is_forecast:
            self.fused, self.skipped, self.with_epilogue, self.without_epilogue = {}, {}, set(), {}
            self.unfamiliar, self.is_traced, self.is_forecast = {}, False, False

    def note_failure(self, reason: str) -> None:
        self._drop_forecast()
        self.failure = reason

    def note(self, outcomes: Sequence[patterns.Outcome], block: nn.Module) -> None:
        self._drop_forecast()
        self.is_traced, modules = True, dict(block.named_modules(remove_duplicate=False))
        for each in outcomes:
            if each.rewritten:
                self.skipped.pop(each.module, None)  # a larger rewrite of it may have been refused first
                if each.what not in (steps := self.fused.setdefault(each.module, [])):
                    steps.append(each.what)
                self.with_epilogue |= {*map(patterns.module_of, each.fused_products)}
            if each.reason and each.module in modules:
                if survey.linear_weights_of(module := modules[each.module]):
                    self.without_epilogue[each.module] = each.reason
                elif survey.looks_like_norm(module) and each.module not in self.fused:
                    self.skipped[each.module] = each.reason
            if not each.rewritten and (each.reason or "").startswith(ON_THIS_GPU):
                self.not_won.setdefault(each.module, f"{each.what}: {each.reason}")
            if each.is_unfamiliar and each.what in ("attention", "moe"):
                self.unfamiliar[each.module] = f"{each.what}: {each.reason}"
