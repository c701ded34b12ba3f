"""A language model's perplexity in 16 bits and in each FP8 scheme, on a fixed text.

It runs on the CPU, through the reference path, which quantises x as the kernels do.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fused_vendor as fv
from fused_vendor.cli import console
from fused_vendor.cli.parser import Parser
from fused_vendor.core.schemes import SCHEMES

from . import report

MODEL = "HuggingFaceTB/SmolLM2-135M"
# Written for this purpose, so no model has been trained on it. Any edit changes the published figures.
TEXT = Path(__file__).with_suffix(".txt")
WINDOWS, WINDOW = 4, 512


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor, scheme: str | None) -> float:
    """With the layers' projections in FP8. The embedding and the head stay as they are."""
    layers = [each for each in model.base_model.modules() if isinstance(each, nn.Linear)] if scheme else []
    for layer in layers:
        vars(layer)["forward"] = functools.partial(
            fv.linear, weight=fv.quantize(layer.weight, str(scheme)), bias=layer.bias
        )
    losses = [model(each[None], labels=each[None], use_cache=False).loss for each in windows]
    for layer in layers:
        del layer.forward
    return float(torch.stack(losses).mean().exp())


@console.command()
def main(argv: Sequence[str] | None = None) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    Parser(prog="python -m benchmarks.perplexity", description=__doc__).parse_args(argv)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    text = TEXT.read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    windows = tokens[0, : WINDOWS * WINDOW].view(WINDOWS, WINDOW)
    row = {scheme or "bfloat16": f"{perplexity(model, windows, scheme):.2f}" for scheme in (None, *SCHEMES)}
    console.show(report.table([row]), sys.stdout)


if __name__ == "__main__":
    raise SystemExit(main())
