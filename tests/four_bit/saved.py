"""Writes small checkpoints from the samples that make_samples.py made."""

import json

import pytest
import torch

from fused_vendor.integrations import checkpoints
from tests.four_bit.make_samples import PATH, SHAPES

transformers = pytest.importorskip("transformers")
save_file = pytest.importorskip("safetensors.torch").save_file
SAMPLES = torch.load(PATH)
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"head_dim": 32, "num_hidden_layers": 1, "vocab_size": 40, "pad_token_id": 0}
LAYER = "model.layers.0."
TOKENS = torch.arange(3, 13).view(2, 5)
Auto = transformers.AutoModelForCausalLM


def plain_model(family, **settings):
    return Auto.from_config(transformers.AutoConfig.for_model(family, **SIZES | settings)).eval()


def save(folder, model, settings, packed, replaced):
    """The model's tensors, but for those whose names hold one of `replaced`, and the packed ones."""
    kept = {
        name: each for name, each in model.state_dict().items() if not any(part in name for part in replaced)
    }
    save_file(
        {name: each.contiguous().clone() for name, each in (kept | packed).items()},
        folder / "model.safetensors",
    )
    (folder / "config.json").write_text(
        json.dumps(model.config.to_dict() | {"quantization_config": settings})
    )
    return folder


def values_of(kind, layer):
    layout, tensors = checkpoints.layout_of(SAMPLES[kind]["settings"]), SAMPLES[kind]["tensors"]
    return layout.read(torch.float32, *[tensors.get(layer + each) for each in layout.suffixes]).dequantize()


@torch.no_grad()
def llama(folder, kind, change=lambda tensors: None, **settings):
    """The checkpoint's folder, and a plain model with its values."""
    model, packed = (
        plain_model("llama"),
        {LAYER + name: each for name, each in SAMPLES[kind]["tensors"].items()},
    )
    for layer in SHAPES:
        model.get_submodule(LAYER + layer).weight.copy_(values_of(kind, layer))
    change(packed)
    return save(folder, model, SAMPLES[kind]["settings"] | settings, packed, ["_proj"]), model


def generated(model, **options):
    return model.generate(
        TOKENS.to(model.device), max_new_tokens=3, min_new_tokens=3, do_sample=False, **options
    )


def tensors_of(kind, layer, path):
    tensors = SAMPLES[kind]["tensors"].items()
    return {path + name.removeprefix(layer): each for name, each in tensors if name.startswith(layer)}
