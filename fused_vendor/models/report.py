"""What `optimize` did."""

import re
from collections import Counter
from dataclasses import dataclass, field

_MOST_NAMES = 3


@dataclass(frozen=True)
class Weights:
    """Those of one linear layer, or of one layer's experts."""

    name: str
    count: int
    reason: str | None  # why they have no fused epilogue


@dataclass(repr=False)
class OptimizeReport:
    """By module name, what each fused module now runs, and why each skipped one was left alone."""

    fused: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    in_training_mode: bool = False
    _weights: tuple[Weights, ...] = ()
    _is_idle: bool = False  # whether the weights are on a device or in a dtype where the original code runs

    @property
    def share(self) -> float:
        """Of the model's linear weights, the part whose layer has a fused epilogue."""
        return self._share_of([each for each in self._weights if each.reason is None])

    def _share_of(self, weights: list[Weights]) -> float:
        return sum(each.count for each in weights) / max(1, sum(each.count for each in self._weights))

    def _rest(self) -> str:
        by_reason: dict[str, list[Weights]] = {}
        for each in self._weights:
            if each.reason:
                by_reason.setdefault(each.reason, []).append(each)
        groups = sorted(by_reason.items(), key=lambda group: -self._share_of(group[1]))
        return _table(
            [
                (_percent(self._share_of(group)), _names([each.name for each in group]), reason)
                for reason, group in groups
            ]
        )

    def __repr__(self) -> str:
        summary = f"{_percent(self.share)} of the linear weights have a fused epilogue."
        rest = self._rest()
        parts = [f"{summary} The rest:\n{rest}" if rest else summary] if self._weights else []
        parts += [_section("Fused", self.fused), _section("Skipped", self.skipped)]
        if self.in_training_mode:
            parts.append(
                "The model is in training mode. Fused modules run their own code until model.eval()."
            )
        if self._is_idle:
            parts.append(
                "The original code runs until the model is in 16 bits, or under autocast, on a Hopper GPU."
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
