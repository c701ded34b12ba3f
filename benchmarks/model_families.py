"""More families of models, called as their users call them: compiled, padded, and with no CUDA graph."""

from __future__ import annotations

from typing import Any

from .models import CalledCase, ModelCase, ragged_case, vit_case

_BATCHES = ((48, 120), (16, 400), (6, 1100))
_WORDS = 2048


def _sizes(width: int, inner: int, layers: int, heads: int) -> dict[str, Any]:
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return dict(zip(names, (width, inner, layers, heads), strict=True))


def _decoder(name: str, family: str, sizes: dict[str, Any], key_heads: int, **settings: Any) -> ModelCase:
    tokens: dict[str, Any] = {"vocab_size": _WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return ragged_case(name, family, _BATCHES, num_key_value_heads=key_heads, **sizes | tokens | settings)


def _vision(name: str, family: str, batch: int, sizes: dict[str, Any], **settings: Any) -> ModelCase:
    case = vit_case(name, batch, family=family, attention="sdpa", **sizes | settings)
    return CalledCase(name, case.shape, case.build)


_GEMMA3: dict[str, Any] = {
    "head_dim": 256,
    "sliding_window": 512,
    "layer_types": ["sliding_attention", "full_attention"],
}
_BGE_M3: dict[str, Any] = _sizes(1024, 4096, 3, 16) | {"vocab_size": _WORDS, "max_position_embeddings": 8194}
FAMILY_CASES = [
    _decoder("gemma3-ragged", "gemma3_text", _sizes(2560, 10240, 2, 8), 4, pads_left=True, **_GEMMA3),
    _decoder(
        "phi4-mini-ragged", "phi3", _sizes(3072, 8192, 2, 24), 8, pads_left=True, partial_rotary_factor=0.75
    ),
    _decoder("olmo2-ragged", "olmo2", _sizes(2048, 8192, 2, 16), 16),
    _decoder("qwen2-small-ragged", "qwen2", _sizes(896, 4864, 2, 14), 2, pads_left=True),
    ragged_case("bge-m3-ragged", "xlm-roberta", _BATCHES, **_BGE_M3),
    ragged_case("minilm-ragged", "bert", _BATCHES, max_position_embeddings=2048, **_sizes(384, 1536, 3, 12)),
    _vision(
        "siglip-so400m", "siglip_vision_model", 16, _sizes(1152, 4304, 3, 16), image_size=384, patch_size=14
    ),
    _vision(
        "dinov3-large", "dinov3_vit", 32, _sizes(1024, 4096, 3, 16), image_size=256, num_register_tokens=4
    ),
]
