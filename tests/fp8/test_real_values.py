"""The accuracy guarantee on weights and activations of a trained model, whose outliers random values lack.

smollm2.pt holds slices of HuggingFaceTB/SmolLM2-135M (Apache-2.0), so that a machine with no network can run
this. `python -m tests.fp8.test_real_values` makes it again.
"""

from pathlib import Path

import pytest
import torch

import fused_vendor as fv
from tests.fp8.support import check, every_scheme
from tests.support import on_our_kernels

FILE = Path(__file__).with_name("smollm2.pt")
LAYERS = ("layers.11.mlp.down_proj", "layers.20.mlp.gate_proj")
TOKENS, COLUMNS = 72, 64


@on_our_kernels()
@every_scheme
@pytest.mark.parametrize("layer", LAYERS)
def test_real_values(target, scheme, layer):
    x, weight = (each.to(target.device, target.dtype) for each in torch.load(FILE)[layer])
    if (target.backend, scheme) == ("native", "group"):
        target.check_or_decline({"native": "unsupported_operand"}, fv.linear, x, fv.quantize(weight, scheme))
        return
    for rows in (x[:16], x):  # few stay in 16 bits, and many are quantised
        check(target, fv.linear, rows, fv.quantize(weight, scheme))


@torch.no_grad()
def record():
    from transformers import AutoModel, AutoTokenizer

    name, slices = "HuggingFaceTB/SmolLM2-135M", {}
    model = AutoModel.from_pretrained(name, dtype=torch.bfloat16)
    names = {model.get_submodule(each): each for each in LAYERS}

    def keep(layer, inputs):
        slices[names[layer]] = inputs[0][0].clone(), layer.weight[:COLUMNS].clone()

    for layer in names:
        layer.register_forward_pre_hook(keep)
    text = (FILE.parents[2] / "README.md").read_text(encoding="utf-8")
    model(AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :TOKENS])
    torch.save(slices, FILE)


if __name__ == "__main__":
    record()
