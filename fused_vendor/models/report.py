"""What `optimize` did. The report follows the traces that the model's calls make."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import nn

from fused_vendor.models import forecast, survey
from fused_vendor.models.blocks import BlockFusion
from fused_vendor.models.findings import Findings

NOTHING_FOLLOWS = "nothing that could join its launch follows it"
NOT_YET_CALLED = "its block's arguments could not be guessed: print this again after the model's first call"
_MOST_NAMES = 3


def _gather(findings: Findings, name: str, into: Findings, otherwise: str = NOTHING_FOLLOWS) -> None:
    """Its parts count only where the block does not run whole, or is not known to."""
    for path, steps in findings.fused.items():
        into.fused[survey.joined(name, path)] = steps
    into.with_epilogue |= {survey.joined(name, path) for path in findings.with_epilogue}
    into.skipped |= {survey.joined(name, path): why for path, why in findings.skipped.items()}
    into.unfamiliar |= {survey.joined(name, path): why for path, why in findings.unfamiliar.items()}
    into.not_won |= {survey.joined(name, path): why for path, why in findings.not_won.items()}
    if findings.failure and not findings.is_forecast:
        into.skipped[name] = findings.failure
    into.without_epilogue[name] = otherwise if findings.is_traced else findings.failure or NOT_YET_CALLED
    into.without_epilogue |= {
        survey.joined(name, path): why for path, why in findings.without_epilogue.items()
    }
    for path, inner in [*findings.inner.items()]:
        if inner.is_traced or inner.failure or inner.is_forecast:
            _gather(inner, survey.joined(name, path), into, findings.failure or NOTHING_FOLLOWS)


class OptimizeReport:
    def __init__(
        self,
        findings: Findings,
        samples: dict[BlockFusion, nn.Module],
        weights: dict[str, int],
        in_training_mode: bool,
        is_idle: bool,
        is_raced: bool,
    ) -> None:
        self._findings, self._weights = findings, weights
        self._samples = samples  # a forecast takes seconds, so it waits until the report is read
        self.in_training_mode = in_training_mode
        self._is_idle = is_idle  # whether the weights are where the original code runs
        self._is_raced = is_raced

    def __getstate__(self) -> dict[str, Any]:
        self._so_far()
        return vars(self)

    def _so_far(self) -> Findings:
        while self._samples:
            forecast.fill(*self._samples.popitem())
        _gather(self._findings, "", gathered := Findings())
        gathered.skipped |= self._findings.skipped
        return gathered

    @property
    def fused(self) -> dict[str, str]:
        """By module name, the launches that start with its code."""
        return {name: "; ".join(steps) for name, steps in self._so_far().fused.items()}

    @property
    def skipped(self) -> dict[str, str]:
        """By module name, why it is left alone."""
        return self._so_far().skipped

    @property
    def share(self) -> float:
        """Of the model's linear weights, the part whose layer has a fused epilogue."""
        return self._share_of(self._so_far().with_epilogue)

    def _share_of(self, names: Iterable[str]) -> float:
        return sum(self._weights.get(name, 0) for name in names) / max(1, sum(self._weights.values()))

    def _rest(self) -> str:
        found, by_reason = self._so_far(), dict[str, list[str]]()
        for name in self._weights:
            if name not in found.with_epilogue:
                holders = [name.rsplit(".", up)[0] for up in range(name.count(".") + 1)] + [""]
                reasons = [
                    *map(self._findings.skipped.get, holders),
                    *map(found.without_epilogue.get, holders),
                ]
                by_reason.setdefault(next(filter(None, reasons), NOTHING_FOLLOWS), []).append(name)
        groups = sorted(by_reason.items(), key=lambda group: -self._share_of(group[1]))
        return _table([(_percent(self._share_of(names)), _names(names), reason) for reason, names in groups])

    def __repr__(self) -> str:
        summary = f"{_percent(self.share)} of the linear weights have a fused epilogue."
        rest = self._rest()
        parts = [f"{summary} The rest:\n{rest}" if rest else summary] if self._weights else []
        parts += [_section("Fused", self.fused), _section("Skipped", self.skipped)]
        found = self._so_far()
        if unfamiliar := {name: why for name, why in found.unfamiliar.items() if name not in found.skipped}:
            parts.append(_section("Attention or experts that no op computes", unfamiliar))
        if found.not_won:
            parts.append(_section("Rewrites that have not won a race", found.not_won))
        if self._is_raced and any(each.is_forecast for each in self._findings.inner.values()):
            parts.append(
                "On this GPU, the first call races each of these rewrites, and keeps only the winners."
            )
        if self.in_training_mode:
            parts.append(
                "The model is in training mode. Fused modules run their own code until model.eval()."
            )
        if self._is_idle:
            parts.append(
                "The original code runs until the model is in 16 bits, or under autocast, "
                "on an NVIDIA GPU from Ampere on."
            )
        return "\n\n".join(parts)


def _percent(share: float) -> str:
    """It rounds neither up to everything nor down to nothing."""
    return f"{min(max(share, 0.001), 0.999):.1%}" if 0 < share < 1 else f"{share:.0%}"


def _names(names: list[str]) -> str:
    """Layers that differ only in their number share a name."""
    patterns = Counter(re.sub(r"\b\d+\b", "*", name) for name in names)
    shown = (
        [name or "(the model)" for name, _ in patterns.most_common(_MOST_NAMES)]
        if len(names) > 1
        else [names[0] or "(the model)"]
    )
    return ", ".join(shown) + f" and {len(patterns) - _MOST_NAMES} more" * (len(patterns) > _MOST_NAMES)


def _table(rows: list[tuple[str, str, str]]) -> str:
    return "\n".join(f"{amount:>7} {names}: {text}" for amount, names, text in rows)


def _section(title: str, entries: dict[str, str]) -> str:
    groups: dict[str, list[str]] = {}
    for name, text in entries.items():
        groups.setdefault(text, []).append(name)
    rows = [(f"{len(names)} ×", _names(names), text) for text, names in groups.items()]
    return f"{title}: {len(entries)} modules\n{_table(rows)}".rstrip()
