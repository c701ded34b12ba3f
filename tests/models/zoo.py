"""A small random model of each family, with inputs and the calls that one of its layers should make."""

from dataclasses import dataclass

import timm
import torch
import transformers as hf
from torch import nn

SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
IMAGE = {"image_size": 32, "patch_size": 8}
VOCABULARY = 200
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def text():
    mask = torch.ones(3, 24, dtype=torch.long)
    mask[1, 15:] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, (3, 24)), "attention_mask": mask}


def images(name="pixel_values"):
    return {name: torch.randn(3, 3, 32, 32)}


def speech():
    return {
        "input_features": torch.randn(3, 16, 64),
        "decoder_input_ids": text()["input_ids"],
        "use_cache": False,
    }


def sequences():
    return {"src": torch.randn(3, 24, 128), "mask": torch.ones(24, 24).triu(1).bool(), "is_causal": True}


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 256}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    options = {"d_model": 128, "num_mel_bins": 16, "max_source_positions": 32, "decoder_start_token_id": 1}
    return hf.WhisperModel(hf.WhisperConfig(**both, **options, **TOKENS))


def encoder(**options):
    layer = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def timm_vit(**options):
    return timm.models.VisionTransformer(32, 8, embed_dim=128, depth=2, num_heads=2, **options)


@dataclass(frozen=True)
class Entry:
    build: object
    inputs: object
    activation: str
    gated: bool = False
    scaled: bool = False
    residuals: int = 4


ZOO = {
    "bert": Entry(lambda: hf.BertModel(hf.BertConfig(**SIZES, **TOKENS)), text, "gelu"),
    "roberta": Entry(lambda: hf.RobertaModel(hf.RobertaConfig(**SIZES, **TOKENS)), text, "gelu"),
    "distilbert": Entry(
        lambda: hf.DistilBertModel(
            hf.DistilBertConfig(dim=128, n_layers=2, n_heads=2, hidden_dim=256, **TOKENS)
        ),
        text,
        "gelu",
    ),
    "vit": Entry(lambda: hf.ViTModel(hf.ViTConfig(**SIZES, **IMAGE)), images, "gelu"),
    "dinov2": Entry(
        lambda: hf.Dinov2Model(hf.Dinov2Config(**SIZES, **IMAGE, drop_path_rate=0.1)),
        images,
        "gelu",
        scaled=True,
    ),
    "dinov2_swiglu": Entry(
        lambda: hf.Dinov2Model(hf.Dinov2Config(**SIZES, **IMAGE, use_swiglu_ffn=True)),
        images,
        "silu",
        gated=True,
        scaled=True,
    ),
    "clip_text": Entry(lambda: hf.CLIPTextModel(hf.CLIPTextConfig(**SIZES, **TOKENS)), text, "quick_gelu"),
    "clip_vision": Entry(
        lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**SIZES, **IMAGE)), images, "quick_gelu"
    ),
    "whisper": Entry(whisper, speech, "gelu", residuals=5),
    "gpt2": Entry(
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=128, n_layer=2, n_head=2, **TOKENS)),
        text,
        "gelu_tanh",
    ),
    "llama": Entry(
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **TOKENS, num_key_value_heads=1)),
        text,
        "silu",
        gated=True,
    ),
    "qwen2": Entry(
        lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**SIZES, **TOKENS, num_key_value_heads=1)),
        text,
        "silu",
        gated=True,
    ),
    "timm": Entry(timm_vit, lambda: images("x"), "gelu"),
    "timm_layer_scale": Entry(
        lambda: timm_vit(init_values=0.5, drop_path_rate=0.1), lambda: images("x"), "gelu", scaled=True
    ),
    "torch_post_norm": Entry(encoder, sequences, "relu"),
    "torch_pre_norm": Entry(lambda: encoder(norm_first=True, activation=nn.GELU()), sequences, "gelu"),
}


def build(name):
    """Initialisers leave biases at 0 and scales at 1, which would hide a dropped operand."""
    model = ZOO[name].build().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.2 if parameter.dim() == 1 else 0.05)
    return model, ZOO[name].inputs()


def moved(inputs, device, dtype=torch.float32):
    def move(tensor):
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    return {key: move(value) if isinstance(value, torch.Tensor) else value for key, value in inputs.items()}


def run(model, inputs):
    output = model(**inputs)
    return output if isinstance(output, torch.Tensor) else output[0]
