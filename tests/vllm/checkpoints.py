"""Tiny checkpoints with random, distinct weights, and what transformers makes of them in float32."""

import json

import torch
import transformers
from safetensors.torch import save_file

import fused_vendor as fv

VOCABULARY = 320
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True}
FAMILIES = {
    "llama": ("Llama", {}),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3", {}),
    # Each token takes every expert, or one rounding in the router would change the result by far more.
    "qwen3-moe": ("Qwen3Moe", EXPERTS),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "num_experts_per_tok": 4}),
    "mistral": ("Mistral", {"sliding_window": 8}),
    "gemma3": (
        "Gemma3",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 8,
            "query_pre_attn_scalar": 64,
            "tie_word_embeddings": True,
        },
    ),
    "gemma2": (
        "Gemma2",
        {"attn_logit_softcapping": 1.0, "sliding_window": 8, "tie_word_embeddings": True},
    ),
    "phi3": ("Phi3", {}),
    "ernie": ("Ernie4_5", {}),
    "smollm3": ("SmolLM3", {"no_rope_layers": [1, 0]}),
    "gpt-oss": ("GptOss", {"num_local_experts": 4, "num_experts_per_tok": 4, "sliding_window": 8}),
    # Latent attention, with the head sizes of the real model.
    "deepseek": (
        "DeepseekV2",
        {"num_key_value_heads": 4, "kv_lora_rank": 512, "q_lora_rank": 256, "first_k_dense_replace": 1}
        | {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
        | {"n_shared_experts": 1, "n_group": 1, "topk_group": 1},
    ),
    "qwen3-next": (
        "Qwen3Next",
        EXPERTS
        | {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 256}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    ),
    # One layer has chunks, a rotary embedding and norms of q and k. The other has a temperature instead.
    "llama4": (
        "Llama4",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 1,
            "intermediate_size": 256,
            "intermediate_size_mlp": 512,
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 16,
            "floor_scale": 4,
        },
    ),
}
PROJECTIONS = ("_proj.weight", "_proj_with_mqa.weight")  # what a quantised checkpoint rounds
DYNAMIC = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
FP8_CONFIGS = {
    "tensor": DYNAMIC,
    "block": DYNAMIC | {"weight_block_size": [128, 128]},
    "row": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ["lm_head", "re:.*mlp.gate$"],
        "config_groups": {
            "all": {
                "targets": ["Linear"],
                "weights": FLOAT8 | {"strategy": "channel", "dynamic": False},
                "input_activations": FLOAT8 | {"strategy": "token", "dynamic": True},
            }
        },
    },
}


def stored(model):
    """Views of the weights, under their names in a checkpoint, which holds each expert by itself."""
    for name, weight in model.named_parameters():
        stem = name.rpartition(".")[0]
        if model.config.model_type in ("gpt_oss", "llama4_text"):  # which keep them stacked
            yield name, weight
        elif name.endswith("experts.gate_up_proj"):
            for number, both in enumerate(weight):
                yield from zip(
                    [f"{stem}.{number}.{each}_proj.weight" for each in ("gate", "up")],
                    both.chunk(2),
                    strict=True,
                )
        elif name.endswith("experts.down_proj"):
            yield from ((f"{stem}.{number}.down_proj.weight", each) for number, each in enumerate(weight))
        else:
            yield name, weight


def _as_in_mixtral(name):
    for new, old in {
        "mlp": "block_sparse_moe",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
    }.items():
        name = name.replace(new, old)
    return name


def _draw(name, weight):
    # Linear attention that forgets at once gives the sign of one q·k, which a rounding can flip.
    if name.endswith("dt_bias"):
        return torch.randn_like(weight) / 4 - 6
    if weight.dim() == 1:  # a norm's weight starts as 1, or as 0 where 1 is added to it
        return weight + 0.3 * torch.randn_like(weight)
    if name.endswith("experts.gate_up_proj"):  # so large that gpt-oss's clamp matters
        return torch.randn_like(weight) / 4
    if name.endswith("experts.down_proj"):
        return torch.randn_like(weight) / 256
    if name.endswith("_proj_bias"):
        return torch.randn_like(weight) / 4
    return torch.randn_like(weight) * weight.shape[-1] ** -0.5


def _route_by_token(name, values):
    """Llama 4 takes one expert, so a near tie that a rounding tips would swamp every other error.

    Each token gets one large feature, and each expert's row of the router reads one of those.
    """
    if name.endswith("embed_tokens.weight"):
        tokens = torch.arange(len(values))
        values[tokens, tokens % FAMILIES["llama4"][1]["num_local_experts"]] = 12
    elif name.endswith("router.weight"):
        values.div_(16).fill_diagonal_(1 / 8)


@torch.no_grad()
def save(folder, family, fp8=None, seed=0, **settings):
    """Gives transformers' model, in float32, with exactly the values that were saved."""
    torch.manual_seed(seed)
    stem, own = FAMILIES[family]
    model_class = getattr(transformers, f"{stem}ForCausalLM")
    config = model_class.config_class(**COMMON | own | settings, architectures=[model_class.__name__])
    config._attn_implementation = "eager"  # SDPA ignores a soft cap
    model, tensors = model_class(config).float().eval(), {}
    for name, weight in stored(model):
        tensors[name] = values = _draw(name, weight).bfloat16()
        if family == "llama4":
            _route_by_token(name, values)
        if fp8 and name.endswith(PROJECTIONS):
            record = fv.quantize(values, fp8)
            if fp8 == "tensor":  # vLLM rounds q, k and v again unless they have one scale
                scale = torch.tensor(6 / 448 * weight.shape[-1] ** -0.5)
                record = fv.Quantized((values.float() / scale).to(torch.float8_e4m3fn), scale)
            tensors[name], values = record.data, record.dequantize(torch.float32)
            tensors[name + ("_scale_inv" if fp8 == "block" else "_scale")] = record.scale
        weight.copy_(values)
    if family == "mixtral":
        tensors = {_as_in_mixtral(name): values for name, values in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    described = json.loads(config.to_json_string()) | {"dtype": "bfloat16"}
    if fp8:
        routers = [name.removesuffix(".weight") for name in tensors if name.endswith("mlp.gate.weight")]
        described["quantization_config"] = FP8_CONFIGS[fp8] | (
            {} if fp8 == "row" else {"ignored_layers": routers}
        )
    (folder / "config.json").write_text(json.dumps(described))
    if family == "llama4":  # vLLM reads this from here alone, and otherwise turns it off in a short context
        (folder / "generation_config.json").write_text(json.dumps({"attn_temperature_tuning": True}))
    return model


def prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator) for length in lengths]


@torch.no_grad()
def log_probabilities(model, tokens):
    return model(tokens[None], use_cache=False).logits[0].log_softmax(-1)
