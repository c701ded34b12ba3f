"""Whole models from random configurations, with their inputs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

# A model, and what makes the keyword arguments of one call.
Built = tuple[nn.Module, Callable[[], dict[str, Any]]]
ATTENTION = "sdpa_without_mask"


@dataclass(frozen=True)
class ModelCase:
    name: str
    shape: str
    build: Callable[[torch.dtype], Built]  # on the default device
    graphed: bool = True


def _transformers() -> Any:
    """Under graph capture transformers builds an all-true mask, which slows attention several times over.
    It builds none for an attention that it does not know.
    """
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    transformers.AttentionInterface.register(ATTENTION, sdpa_attention_forward)
    return transformers


def _model(family: str, dtype: torch.dtype, **settings: Any) -> Any:
    transformers = _transformers()
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModel.from_config(config, attn_implementation=ATTENTION, dtype=dtype).eval()


def text_case(
    name: str, family: str, batch: int, length: int, *, graphed: bool = True, **settings: Any
) -> ModelCase:
    def build(dtype: torch.dtype) -> Built:
        inputs = {"input_ids": torch.randint(1000, (batch, length)), "use_cache": False}
        return _model(family, dtype, **settings), lambda: inputs

    return ModelCase(name, f"{batch}×{length}", build, graphed)


def vit_case(name: str, batch: int, *, graphed: bool = True, **settings: Any) -> ModelCase:
    def build(dtype: torch.dtype) -> Built:
        model = _model("vit", dtype, **settings)
        inputs = {"pixel_values": torch.randn(batch, 3, *[model.config.image_size] * 2, dtype=dtype)}
        return model, lambda: inputs

    return ModelCase(name, f"{batch} images", build, graphed)


def decode_case(name: str, batch: int, context: int, **settings: Any) -> ModelCase:
    def build(dtype: torch.dtype) -> Built:
        model = _model("llama", dtype, **settings)
        cache = model(torch.randint(1000, (batch, context)), use_cache=True).past_key_values
        token = torch.randint(1000, (batch, 1))

        def inputs() -> dict[str, Any]:
            fresh = copy.copy(
                cache
            )  # a step appends to its cache, and every call must start from the same one
            fresh.layers = [copy.copy(layer) for layer in cache.layers]
            return {"input_ids": token, "past_key_values": fresh}

        return model, inputs

    return ModelCase(name, f"{batch}×1 after {context}", build)


def _llama(width: int, hidden: int, layers: int) -> dict[str, Any]:
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": max(1, width // 512)}
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "vocab_size": 1000,
        **heads,
    }


_LLAMA = _llama(4096, 14336, 4)  # four layers of the 8B model
MODEL_CASES = [
    text_case("bert-base", "bert", 32, 512),
    vit_case("vit-base", 64),
    text_case("gpt2", "gpt2", 8, 1024),
    text_case("llama-4-layers-prefill", "llama", 2, 2048, **_LLAMA),
    decode_case("llama-4-layers-decode", 16, 256, **_LLAMA),
    text_case("bert-base-no-graph", "bert", 1, 128, graphed=False),
    vit_case("vit-base-no-graph", 1, graphed=False),
    text_case("gpt2-no-graph", "gpt2", 1, 128, graphed=False),
]
SMALL_MODEL_CASES = [
    text_case("small-bert", "bert", 2, 16, num_hidden_layers=1, hidden_size=96, intermediate_size=128),
    vit_case("small-vit", 2, num_hidden_layers=1, hidden_size=96, intermediate_size=128, image_size=32),
    text_case("small-gpt2", "gpt2", 2, 16, n_layer=1, n_embd=96),
    decode_case("small-llama-decode", 2, 8, **_llama(128, 256, 1)),
]
