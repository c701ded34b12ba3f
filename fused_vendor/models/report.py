"""What `optimize` did."""

import re
from dataclasses import dataclass, field

from tabulate import tabulate


@dataclass(frozen=True)
class Skip:
    reason: str


@dataclass(repr=False)
class OptimizeReport:
    """By module name, what each fused module now runs, and why each skipped one was left alone."""

    fused: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    in_training_mode: bool = False

    def __repr__(self) -> str:
        parts = [_section("Fused", self.fused), _section("Skipped", self.skipped)]
        if self.in_training_mode:
            parts.append(
                "The model is in training mode. Fused modules run their own code until model.eval()."
            )
        return "\n\n".join(parts)


def _section(title: str, entries: dict[str, str]) -> str:
    """Layers that differ only in their number share a line."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, text in entries.items():
        groups.setdefault((re.sub(r"\b\d+\b", "*", name), text), []).append(name)
    rows = [
        (f"{len(names)} ×", (pattern if len(names) > 1 else names[0]) or "(the model)", text)
        for (pattern, text), names in groups.items()
    ]
    table = tabulate(rows, tablefmt="plain", disable_numparse=True)
    return f"{title}: {len(entries)} modules\n{table}".strip()
