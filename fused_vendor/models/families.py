"""The transformer blocks whose residual adds lie outside the modules that hold their projections.

A family only names its projections. deferred.py holds the patterns that they then take part in:

    up         activation(up(x))                 one launch
    gated      activation(gate(x)) * up(x)       one launch, also from the halves of a packed weight
    pre-norm   x + down(...)                     one launch
    post-norm  norm(x + down(...))               one launch, and the norm
    LayerScale x + scale * down(...)             one launch

BERT and RoBERTa keep each of these inside one small module, where discovery.py finds it.
"""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Family:
    """Paths from the block. Those that one version or configuration lacks are ignored."""

    pattern: str
    up: tuple[str, ...]
    down: tuple[str, ...]
    layer_scales: tuple[str, ...] = ()


_GATED = ("mlp.gate_proj", "mlp.up_proj")
_LLAMA = Family("pre-norm", _GATED, ("self_attn.o_proj", "mlp.down_proj"))
_WHISPER = Family("pre-norm", ("fc1",), ("self_attn.out_proj", "encoder_attn.out_proj", "fc2"))

_TRANSFORMERS = {
    "distilbert.TransformerBlock": Family("post-norm", ("ffn.lin1",), ("attention.out_lin", "ffn.lin2")),
    "vit.ViTLayer": Family("pre-norm", ("mlp.fc1",), ("attention.o_proj", "mlp.fc2")),
    "dinov2.Dinov2Layer": Family(
        "pre-norm",
        ("mlp.fc1", "mlp.weights_in", *_GATED),
        ("attention.o_proj", "attention.output.dense", "mlp.fc2", "mlp.weights_out", "mlp.down_proj"),
        ("layer_scale1", "layer_scale2"),
    ),
    "clip.CLIPEncoderLayer": Family("pre-norm", ("mlp.fc1",), ("self_attn.out_proj", "mlp.fc2")),
    "whisper.WhisperEncoderLayer": _WHISPER,
    "whisper.WhisperDecoderLayer": _WHISPER,
    "gpt2.GPT2Block": Family(
        "pre-norm", ("mlp.c_fc",), ("attn.c_proj", "crossattention.c_proj", "mlp.c_proj")
    ),
    "llama.LlamaDecoderLayer": _LLAMA,
    "qwen2.Qwen2DecoderLayer": _LLAMA,
}
_PATCH_EMBEDDINGS = ("vit.ViTPatchEmbeddings", "dinov2.Dinov2PatchEmbeddings", "clip.CLIPVisionEmbeddings")
_TIMM_BLOCK = Family(
    "pre-norm", ("mlp.fc1", "mlp.fc1_g", "mlp.fc1_x"), ("attn.proj", "mlp.fc2"), ("ls1", "ls2")
)


def _transformers_name(cls: type) -> str | None:
    package = cls.__module__.split(".")
    return f"{package[2]}.{cls.__name__}" if package[:2] == ["transformers", "models"] else None


def family_of(module: nn.Module) -> Family | None:
    cls = type(module)
    if (cls.__module__, cls.__name__) == ("timm.models.vision_transformer", "Block"):
        return _TIMM_BLOCK
    return _TRANSFORMERS.get(_transformers_name(cls) or "")


def embeds_patches(module: nn.Module) -> bool:
    """Whether it only flattens its convolution's result into tokens, for which any layout will do."""
    cls = type(module)
    if (cls.__module__, cls.__name__) == ("timm.layers.patch_embed", "PatchEmbed"):
        return bool(module.flatten)
    return _transformers_name(cls) in _PATCH_EMBEDDINGS


def entry_of(module: nn.Module) -> str:
    """The method that calls the module's projections. DistilBERT's forward only cuts up the input."""
    is_chunked = _transformers_name(type(module)) == "distilbert.FFN" and hasattr(module, "ff_chunk")
    return "ff_chunk" if is_chunked else "forward"
