"""Tells the user, through `logging`, what became of each graph."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from tabulate import tabulate

from fused_vendor.patterns import Outcome

logger = logging.getLogger("fused_vendor.compile")


def _path(module: str) -> str:
    """All layers share a line, as `layers.*.mlp`."""
    return re.sub(r"\b\d+\b", "*", module) or "-"


def _section(title: str, outcomes: Sequence[Outcome]) -> str:
    counts = Counter((each.what, _path(each.module), each.reason or "") for each in outcomes)
    rows = [(f"{count} ×", *row) for row, count in counts.items()]
    return f"{title}: {len(outcomes)}\n{tabulate(rows, tablefmt='plain', disable_numparse=True)}".strip()


def log(outcomes: Sequence[Outcome]) -> None:
    if outcomes and logger.isEnabledFor(logging.INFO):
        rewritten = _section("Rewritten", [each for each in outcomes if each.rewritten])
        left = _section("Left to Inductor", [each for each in outcomes if not each.rewritten])
        logger.info("%s\n%s", rewritten, left, extra={"outcomes": outcomes})
