"""Whole models from random configurations, with their inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

# Makes the keyword arguments of one call.
Inputs = Callable[[], dict[str, Any]]
Built = tuple[nn.Module, Inputs]
# Arguments of torch.compile, or None for no compiling.
Compiling = dict[str, Any] | None
ATTENTION = "sdpa_without_mask"
# cuDNN would plan each new length for milliseconds.
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Runner:
    timed: Callable[[], Any]
    checked: Callable[[], Tensor]  # the same work, with a result that can be compared


@dataclass(frozen=True)
class ModelCase:
    name: str
    shape: str
    build: Callable[[torch.dtype], Built]  # on the default device
    graphed: bool = True
    autotuned: bool = False  # it runs only with --max-autotune, which takes minutes for each layer
    needs: tuple[str, ...] = ("transformers",)

    @property
    def compiles(self) -> bool:
        return self.graphed

    def runner(self, model: nn.Module, inputs: Inputs, compiling: Compiling) -> Runner:
        function = model if compiling is None else torch.compile(model, dynamic=False, **compiling)

        def call() -> Tensor:
            return function(**inputs())[0]

        return Runner(call, call)


@dataclass(frozen=True)
class CalledCase(ModelCase):
    """A model as its users call it: compiled, but with no CUDA graph to hide what the host does."""

    graphed: bool = False

    @property
    def compiles(self) -> bool:
        return True


class RaggedCase(CalledCase):
    """One call runs several padded batches, each of its own size."""

    def runner(self, model: nn.Module, inputs: Inputs, compiling: Compiling) -> Runner:
        function = model if compiling is None else torch.compile(model, dynamic=True, **compiling)
        batches = inputs()["batches"]

        def call() -> list[Tensor]:
            return [function(**batch)[0] for batch in batches]

        def real_tokens() -> Tensor:
            """What a padding token gets is up to each kernel."""
            pairs = zip(call(), batches, strict=True)
            return torch.cat([result[batch["attention_mask"].bool()] for result, batch in pairs])

        return Runner(call, real_tokens)


@dataclass(frozen=True)
class GenerationCase(CalledCase):
    """transformers' `generate`, which compiles only with a static cache, and the prefill only in chunks."""

    chunk: int | None = None

    def runner(self, model: Any, inputs: Inputs, compiling: Compiling) -> Runner:
        settings: dict[str, Any] = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        if compiling is not None:
            config = _transformers().CompileConfig(**compiling)
            settings |= {"cache_implementation": "static", "compile_config": config}
            settings |= {"prefill_chunk_size": self.chunk}

        def generate(*processors: Callable[[Tensor, Tensor], Tensor]) -> None:
            with sdpa_kernel(_NOT_CUDNN):
                model.generate(**inputs(), **settings, logits_processor=list(processors))

        def logits_of_one_text() -> Tensor:
            """With random weights, one rounding would send two paths on to different texts."""
            logits = []

            def dictate(tokens: Tensor, scores: Tensor) -> Tensor:
                logits.append(scores.clone())
                scores[:, tokens.shape[1]] = torch.inf
                return scores

            generate(dictate)
            return torch.stack(logits)

        return Runner(generate, logits_of_one_text)


def _transformers() -> Any:
    """Under graph capture transformers builds an all-true mask, which slows attention several times over.
    It builds none for an attention that it does not know.
    """
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    transformers.AttentionInterface.register(ATTENTION, sdpa_attention_forward)
    return transformers


def _model(
    family: str, dtype: torch.dtype, attention: str = ATTENTION, auto: str = "AutoModel", **settings: Any
) -> Any:
    transformers = _transformers()
    config = transformers.AutoConfig.for_model(family, **settings)
    return getattr(transformers, auto).from_config(config, attn_implementation=attention, dtype=dtype).eval()


def text_case(
    name: str,
    family: str,
    batch: int,
    length: int,
    *,
    graphed: bool = True,
    autotuned: bool = False,
    **settings: Any,
) -> ModelCase:
    def build(dtype: torch.dtype) -> Built:
        inputs = {"input_ids": torch.randint(1000, (batch, length)), "use_cache": False}
        return _model(family, dtype, **settings), lambda: inputs

    return ModelCase(name, f"{batch}×{length}", build, graphed, autotuned)


def vit_case(
    name: str, batch: int, *, family: str = "vit", graphed: bool = True, **settings: Any
) -> ModelCase:
    def build(dtype: torch.dtype) -> Built:
        model = _model(family, dtype, **settings)
        inputs = {"pixel_values": torch.randn(batch, 3, *[model.config.image_size] * 2, dtype=dtype)}
        return model, lambda: inputs

    return ModelCase(name, f"{batch} images", build, graphed)


def decode_case(
    name: str, family: str, batch: int, context: int = 256, *, autotuned: bool = False, **settings: Any
) -> ModelCase:
    """One step on a static cache that is a quarter full, under transformers' own mask."""

    def build(dtype: torch.dtype) -> Built:
        model = _model(family, dtype, "sdpa", **settings)
        cache = _transformers().StaticCache(model.config, max_cache_len=4 * context)
        model(torch.randint(1000, (batch, context)), past_key_values=cache)
        token = torch.randint(1000, (batch, 1))
        lengths = [layer.cumulative_length for layer in cache.layers]
        starts = [each.clone() for each in lengths]

        def inputs() -> dict[str, Any]:
            torch._foreach_copy_(lengths, starts)  # a step advances its cache, and this is one launch
            return {"input_ids": token, "past_key_values": cache}

        def narrowest_choice(candidate: int) -> float:
            token.fill_(candidate)
            logits = torch.stack(model(**inputs(), output_router_logits=True).router_logits)
            return float(-logits.topk(model.config.num_experts_per_tok + 1).values.diff()[..., -1].max())

        # With a near tie in a router, one rounding would send two paths to different experts.
        if hasattr(model.config, "num_experts_per_tok"):
            token.fill_(max(range(200), key=narrowest_choice))
        return model, inputs

    return ModelCase(name, f"{batch}×1 after {context}", build, autotuned=autotuned)


def generation_case(name: str, prompt: int, new: int, chunk: int | None = None, **settings: Any) -> ModelCase:
    def build(dtype: torch.dtype) -> Built:
        inputs = {"input_ids": torch.randint(1, 1000, (1, prompt)), "max_new_tokens": new}
        return _model("llama", dtype, "sdpa", "AutoModelForCausalLM", **settings), lambda: inputs

    return GenerationCase(name, f"{new} tokens after {prompt}", build, chunk=chunk)


def flux_case(name: str, side: int, text: int, **settings: Any) -> ModelCase:
    """One denoising step on an image of `side` × `side` tokens."""

    def build(dtype: torch.dtype) -> Built:
        from diffusers import FluxTransformer2DModel

        model: Any = FluxTransformer2DModel(**settings)
        nn.Module.to(model, dtype).eval()  # its own `to` warns
        config, random, places = model.config, functools.partial(torch.randn, dtype=dtype), torch.arange(side)
        inputs = {
            "hidden_states": random(1, side * side, config.in_channels),
            "encoder_hidden_states": random(1, text, config.joint_attention_dim),
            "pooled_projections": random(1, config.pooled_projection_dim),
            "timestep": torch.full((1,), 0.5, dtype=dtype),
            "img_ids": torch.cartesian_prod(places[:1], places, places),
            "txt_ids": torch.zeros(text, 3, dtype=torch.long),
        }
        return model, lambda: inputs

    return ModelCase(name, f"{side * side} + {text} tokens", build, needs=("diffusers",))


def ragged_case(
    name: str, family: str, sizes: Sequence[tuple[int, int]], *, pads_left: bool = False, **settings: Any
) -> ModelCase:
    """The rows of each batch are from a third full to full, under transformers' own mask."""

    def padded(batch: int, length: int) -> dict[str, Tensor]:
        lengths = torch.linspace(length, length / 3, batch).ceil()[torch.randperm(batch)]
        mask = (torch.arange(length) < lengths[:, None]).long()
        mask = mask.flip(1) if pads_left else mask
        return {"input_ids": torch.randint(1, 1000, (batch, length)) * mask, "attention_mask": mask}

    def build(dtype: torch.dtype) -> Built:
        inputs = {"batches": [padded(*size) for size in sizes]}
        return _model(family, dtype, "sdpa", use_cache=False, **settings), lambda: inputs

    return RaggedCase(name, f"{len(sizes)} padded batches", build)


def whisper_case(name: str, batch: int, tokens: int, **settings: Any) -> ModelCase:
    def build(dtype: torch.dtype) -> Built:
        model = _model("whisper", dtype, "sdpa", use_cache=False, **settings)
        frames = 2 * model.config.max_source_positions
        inputs = {
            "input_features": torch.randn(batch, model.config.num_mel_bins, frames, dtype=dtype),
            "decoder_input_ids": torch.randint(1000, (batch, tokens)),
        }
        return model, lambda: inputs

    return CalledCase(name, f"{batch} clips, {tokens} tokens", build)


def qwen_image_case(name: str, batch: int, side: int, text: int, rank: int, **settings: Any) -> ModelCase:
    """One denoising step on padded prompts, with an unmerged LoRA on attention and the MLPs."""
    attention = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]

    def build(dtype: torch.dtype) -> Built:
        from diffusers import QwenImageTransformer2DModel
        from peft import LoraConfig

        model: Any = QwenImageTransformer2DModel(**settings)
        layers = [*attention, "net.0.proj", "net.2"]
        model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=layers, init_lora_weights=False))
        nn.Module.to(model, dtype).eval()
        inputs = {
            "hidden_states": torch.randn(batch, side * side, model.config.in_channels, dtype=dtype),
            "encoder_hidden_states": torch.randn(batch, text, model.config.joint_attention_dim, dtype=dtype),
            "encoder_hidden_states_mask": torch.arange(text) < torch.linspace(text, text / 3, batch)[:, None],
            "timestep": torch.full((batch,), 0.5, dtype=dtype),
            "img_shapes": [[(1, side, side)]] * batch,
        }
        return model, lambda: inputs

    return CalledCase(name, f"{batch}×({side * side} + {text}) tokens", build, needs=("diffusers", "peft"))


def wan_case(name: str, frames: int, high: int, wide: int, text: int, **settings: Any) -> ModelCase:
    """One denoising step on a video of `frames` × `high` × `wide` tokens."""

    def build(dtype: torch.dtype) -> Built:
        from diffusers import WanTransformer3DModel

        model: Any = WanTransformer3DModel(**settings)
        for path, parameter in model.named_parameters():  # as `from_pretrained` leaves them
            if not {*path.split(".")} & {*model._keep_in_fp32_modules}:
                parameter.data = parameter.data.to(dtype)
        config, random = model.config, functools.partial(torch.randn, dtype=dtype)
        inputs = {
            "hidden_states": random(1, config.in_channels, frames, 2 * high, 2 * wide),
            "encoder_hidden_states": random(1, text, config.text_dim),
            "timestep": torch.full((1,), 500),
        }
        return model.eval(), lambda: inputs

    return CalledCase(name, f"{frames * high * wide} + {text} tokens", build, needs=("diffusers",))


def in_fp8(case: ModelCase) -> ModelCase:
    """With torchao's per-row weights and dynamic activations."""

    def build(dtype: torch.dtype) -> Built:
        from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

        model, inputs = case.build(dtype)
        quantize_(
            model, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
        )
        return model, inputs

    return replace(case, name=f"{case.name}-fp8", build=build, needs=(*case.needs, "torchao"))


def _decoder(width: int, hidden: int, layers: int) -> dict[str, Any]:
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": max(1, width // 512)}
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "vocab_size": 1000,
        **heads,
    }


def _whisper(width: int, encoder_layers: int, decoder_layers: int) -> dict[str, Any]:
    settings = {"d_model": width, "encoder_layers": encoder_layers, "decoder_layers": decoder_layers}
    for side in ("encoder", "decoder"):
        settings |= {f"{side}_attention_heads": width // 64, f"{side}_ffn_dim": 4 * width}
    return settings


# The layers of the 8B models, by their number.
_llama, _qwen3 = functools.partial(_decoder, 4096, 14336), functools.partial(_decoder, 4096, 12288)
# Those of Qwen3-30B-A3B.
_QWEN3_MOE: dict[str, Any] = _decoder(2048, 6144, 4) | {"num_attention_heads": 32, "head_dim": 128}
_ALSO_IN_FP8 = [
    text_case("llama-4-layers-prefill", "llama", 2, 2048, **_llama(4)),
    decode_case("llama-4-layers-decode", "llama", 1, **_llama(4)),
    flux_case("flux-4-blocks", 64, 512, num_layers=2, num_single_layers=2),
]
_RAGGED = ((64, 93), (32, 211), (24, 347), (12, 702), (7, 1530), (3, 41))
_QWEN3_EMBEDDING: dict[str, Any] = _decoder(1024, 3072, 2) | {
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}
_WHISPER_LARGE = _whisper(1280, 4, 2) | {"num_mel_bins": 128}
MODEL_CASES = [
    text_case("bert-base", "bert", 32, 512),
    vit_case("vit-base", 64),
    text_case("gpt2", "gpt2", 8, 1024),
    *_ALSO_IN_FP8,
    text_case("qwen3-4-layers-prefill", "qwen3", 2, 2048, **_qwen3(4)),
    decode_case("qwen3-4-layers-decode", "qwen3", 16, **_qwen3(4)),
    text_case("qwen3-moe-4-layers-prefill", "qwen3_moe", 2, 2048, **_QWEN3_MOE),
    decode_case("qwen3-moe-4-layers-decode", "qwen3_moe", 1, **_QWEN3_MOE),
    *map(in_fp8, _ALSO_IN_FP8),
    text_case("llama-1-layer-prefill", "llama", 2, 2048, autotuned=True, **_llama(1)),
    decode_case("llama-1-layer-decode", "llama", 1, autotuned=True, **_llama(1)),
    text_case("bert-base-no-graph", "bert", 1, 128, graphed=False),
    vit_case("vit-base-no-graph", 1, graphed=False),
    text_case("gpt2-no-graph", "gpt2", 1, 128, graphed=False),
    generation_case("llama-8b-generate", 256, 128, **_llama(32) | {"vocab_size": 128256}),
    generation_case(
        "llama-4-layers-generate-long",
        4096,
        4,
        2048,
        **_llama(4) | {"vocab_size": 8192, "max_position_embeddings": 8192},
    ),
    ragged_case("qwen3-embedding-2-layers-ragged", "qwen3", _RAGGED, pads_left=True, **_QWEN3_EMBEDDING),
    ragged_case("modernbert-3-layers-ragged", "modernbert", _RAGGED, num_hidden_layers=3),
    qwen_image_case("qwen-image-2-blocks-lora", 2, 64, 128, 32, num_layers=2),
    wan_case("wan-2-blocks", 9, 22, 40, 512, num_attention_heads=24, ffn_dim=14336, num_layers=2),
    whisper_case("whisper-large-6-layers", 16, 64, **_WHISPER_LARGE),
]
_SMALL_RAGGED = ((3, 21), (2, 37))
_SMALL_BERT: dict[str, Any] = {"num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 128}
_SMALL_DIFFUSION = {"num_layers": 1, "num_attention_heads": 2}
SMALL_MODEL_CASES = [
    text_case("small-bert", "bert", 2, 16, num_hidden_layers=1, hidden_size=96, intermediate_size=128),
    vit_case("small-vit", 2, num_hidden_layers=1, hidden_size=96, intermediate_size=128, image_size=32),
    text_case("small-gpt2", "gpt2", 2, 16, n_layer=1, n_embd=96),
    decode_case("small-llama-decode", "llama", 32, 8, **_decoder(128, 256, 1)),
    flux_case("small-flux", 2, 3, num_layers=1, num_single_layers=1, num_attention_heads=1),
    generation_case("small-llama-generate", 4, 3, **_decoder(128, 256, 1)),
    ragged_case("small-qwen3-ragged", "qwen3", _SMALL_RAGGED, pads_left=True, **_decoder(256, 256, 1)),
    ragged_case("small-modernbert-ragged", "modernbert", _SMALL_RAGGED, local_attention=8, **_SMALL_BERT),
    qwen_image_case("small-qwen-image-lora", 2, 3, 5, 8, joint_attention_dim=32, **_SMALL_DIFFUSION),
    wan_case("small-wan", 2, 2, 3, 5, ffn_dim=128, text_dim=32, **_SMALL_DIFFUSION),
    whisper_case("small-whisper", 2, 5, max_source_positions=20, **_whisper(128, 1, 1)),
]
