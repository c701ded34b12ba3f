"""A bar chart of each path's time over its case's yardstick."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fused_vendor.core.files import write_atomically

from .result_file import fastest, over_yardstick

FORMATS = (".png", ".svg", ".pdf")
COLOURS = {
    "auto": "#0072b2",
    "optimize": "#0072b2",
    "optimize + compile": "#56b4e9",
    "native": "#56b4e9",
    "cutlass": "#009e73",
    "cublaslt": "#8fd3bd",
    "triton": "#cc79a7",
    "opencl": "#a6761d",
    "CLBlast": "#1b4f3a",
    "eager": "#999999",
    "torch.compile": "#e69f00",
    "max-autotune": "#d55e00",
    "torch._addmm_activation": "#555555",
    "QuACK": "#f0e442",
    "Liger": "#7b3294",
    "SDPA flash": "#b8860b",
    "SDPA cuDNN": "#76b900",
    "SDPA efficient": "#8c564b",
    "three steps": "#333399",
}
LONGEST_BAR = 2.5


def save_chart(
    path: Path, cases: Sequence[dict[str, Any]], title: str, names: Sequence[str] = (*COLOURS,)
) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    groups = [[row for name in names for row in case["paths"] if row["path"] == name] for case in cases]
    figure = Figure(figsize=(9, 1.6 + 0.15 * sum(len(group) + 1 for group in groups)), layout="constrained")
    axes = figure.subplots()
    ticks, position = [], 0
    for case, group in zip(cases, groups, strict=True):
        ratios = [over_yardstick(case, row) for row in group]
        places = range(position, position + len(group))
        colours = [COLOURS[row["path"]] for row in group]
        bars = axes.barh(places, [min(ratio, LONGEST_BAR) for ratio in ratios], 0.9, color=colours)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=7)
        ticks.append(position + (len(group) - 1) / 2)
        position += len(group) + 1
    several_dtypes = len({case["dtype"] for case in cases}) > 1
    axes.set_yticks(ticks, [case["name"] + f" ({case['dtype']})" * several_dtypes for case in cases])
    axes.set(xlim=(0, LONGEST_BAR * 1.06), ylim=(position - 1, -1), title=title)
    yardsticks = " or ".join(dict.fromkeys(fastest(case, "yardstick")["path"] for case in cases))
    axes.set_xlabel(f"time over the {yardsticks} (lower is better; bars stop at {LONGEST_BAR})")
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.spines[["top", "right"]].set_visible(False)
    shown = [name for name in names if any(row["path"] == name for group in groups for row in group)]
    legend = [Patch(color=COLOURS[name], label=name) for name in shown]
    figure.legend(handles=legend, loc="outside lower center", ncols=5, frameon=False)
    image, kind = io.BytesIO(), path.suffix[1:].lower()
    # The same results give the same file.
    with rc_context({"svg.hashsalt": "fused-vendor", "svg.fonttype": "none"}):
        figure.savefig(image, format=kind, dpi=120, metadata={"Date": None} if kind == "svg" else None)
    write_atomically(path, image.getvalue())
