"""Small instances of today's architectures. Each builder gives a model and the arguments of one call."""

import functools

import torch

WIDTH, INNER, HEADS, VOCABULARY = 32, 48, 4, 50
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_hidden_layers": 1,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
IMAGE = {"image_size": 16, "patch_size": 4}


def padded_tokens():
    mask = torch.ones(2, 9, dtype=torch.long)
    mask[1, :3] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, (2, 9)), "attention_mask": mask}


def transformer(family, auto="AutoModel", attention=None, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(family, **settings)
    return getattr(transformers, auto).from_config(config, attn_implementation=attention)


def text(family, **settings):
    return transformer(family, **SIZES | settings), padded_tokens() | {"use_cache": False}


def vision(family, **settings):
    return transformer(family, **SIZES | IMAGE | settings), {"pixel_values": torch.randn(2, 3, 16, 16)}


def t5():
    sizes = {"d_model": WIDTH, "d_ff": INNER, "d_kv": 8, "num_heads": HEADS, "num_layers": 1}
    model = transformer(
        "t5", "AutoModelForTextEncoding", feed_forward_proj="gated-gelu", vocab_size=VOCABULARY, **sizes
    )
    return model, padded_tokens()


def whisper():
    sizes = {"d_model": WIDTH, "encoder_layers": 1, "decoder_layers": 0, "encoder_ffn_dim": INNER}
    model = transformer(
        "whisper", encoder_attention_heads=HEADS, num_mel_bins=8, max_source_positions=10, **sizes
    )
    return model.encoder, {"input_features": torch.randn(2, 8, 20)}


def from_timm(name, **settings):
    import timm

    return timm.create_model(name, num_classes=8, **settings), {"x": torch.randn(2, 3, 32, 32)}


def flux():
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        in_channels=8, num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=HEADS,
        joint_attention_dim=16, pooled_projection_dim=16, axes_dims_rope=(2, 2, 4),
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(2, 12, 8),
        "encoder_hidden_states": torch.randn(2, 5, 16),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.rand(2),
        "img_ids": torch.randint(4, (12, 3)),
        "txt_ids": torch.zeros(5, 3, dtype=torch.long),
    }


def sd3():
    from diffusers import SD3Transformer2DModel

    model = SD3Transformer2DModel(
        sample_size=8, in_channels=4, out_channels=4, num_layers=2, attention_head_dim=8,
        num_attention_heads=HEADS, joint_attention_dim=16, caption_projection_dim=WIDTH,
        pooled_projection_dim=16, qk_norm="rms_norm",
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(2, 4, 8, 8),
        "encoder_hidden_states": torch.randn(2, 5, 16),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.rand(2),
    }


def _with(builder, *args, **settings):
    return functools.partial(builder, *args, **settings)


BUILDERS = {
    "llama": _with(text, "llama", **GROUPED),
    "llama-eager-attention": _with(text, "llama", attention="eager", **GROUPED),
    "mistral": _with(text, "mistral", sliding_window=4, **GROUPED),
    "qwen2": _with(text, "qwen2", **GROUPED),
    "qwen3": _with(text, "qwen3", **GROUPED),
    "gemma2": _with(text, "gemma2", attention="eager", **GROUPED),
    "gemma3": _with(text, "gemma3_text", **GROUPED),
    "phi3": _with(text, "phi3", **GROUPED),
    "olmo2": _with(text, "olmo2", **GROUPED),
    "granite": _with(text, "granite", residual_multiplier=0.22, **GROUPED),
    "cohere": _with(text, "cohere", **GROUPED),
    "gpt2": _with(text, "gpt2"),
    "gpt-neox": _with(text, "gpt_neox"),
    "bert": _with(text, "bert"),
    "modernbert": _with(text, "modernbert", cls_token_id=1, sep_token_id=2),
    "t5": t5,
    "whisper": whisper,
    "vit": _with(vision, "vit"),
    "dinov2": _with(vision, "dinov2"),
    "clip": _with(vision, "clip_vision_model"),
    "siglip": _with(vision, "siglip_vision_model"),
    "timm-vit": _with(
        from_timm, "vit_tiny_patch16_224", img_size=32, embed_dim=WIDTH, depth=1, num_heads=HEADS
    ),
    "timm-swin": _with(
        from_timm,
        "swin_tiny_patch4_window7_224",
        img_size=32,
        embed_dim=16,
        depths=(2,),
        num_heads=(2,),
        window_size=4,
    ),
    "timm-convnext": _with(from_timm, "convnext_tiny", depths=(1, 0, 0, 0), dims=(16, 16, 16, 16)),
    "flux": flux,
    "sd3": sd3,
}


def build(name):
    """Every parameter is random, since a norm's weight of ones or a zero bias would hide its loss."""
    torch.manual_seed(0)
    model, inputs = BUILDERS[name]()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.3 if parameter.dim() < 2 else 0.1))
    return model.eval(), inputs
