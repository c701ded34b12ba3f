"""What suite `vllm` races: its models, its cases, the sides, and the memory that each needs."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

GIB = 2**30
OVERHEAD = 4 * GIB  # an engine's context, activations and graphs
BATCHED_TOKENS = 8192  # the default of `vllm serve` on an H100
ROUNDS, STEPS = 5, 8  # in which each engine takes its turn, and the steps that are timed in one
SETTLING = 2  # steps before those. vLLM runs one ahead, so the first after a pause has its result waiting.
PROMPT_TOKENS, OUTPUT_TOKENS, SPREAD = 512, 128, 0.75  # a server's requests lie that far around these means


@dataclass(frozen=True)
class Side:
    path: str
    kind: str = "yardstick"
    options: dict[str, Any] = field(default_factory=dict)


OURS = "plugin"
SIDES = {
    "stock": Side("stock vLLM"),
    "marlin": Side("stock vLLM, Marlin", options={"linear_backend": "marlin"}),
    OURS: Side("fused_vendor", "ours"),
}


@dataclass(frozen=True)
class Model:
    described: dict[str, Any]  # its config.json
    gibibytes: float  # of its weights
    options: dict[str, Any] = field(default_factory=dict)
    stock_sides: tuple[str, ...] = ("stock",)

    @property
    def token_bytes(self) -> int:
        """In the KV cache."""
        described = self.described
        return 4 * described["num_hidden_layers"] * described["num_key_value_heads"] * described["head_dim"]

    def save(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.described))
        return folder


def _described(family: str, kind: str, *sizes: int, **others: Any) -> dict[str, Any]:
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    )
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": kind,
        **dict(zip(names.split(), sizes, strict=True)),
        **{"head_dim": 128, "max_position_embeddings": 40960, "dtype": "bfloat16"} | others,
    }


_LLAMA = _described("Llama", "llama", 4096, 14336, 32, 32, 8, 128256)
# With no files of weights to look at, vLLM quantises only the layers that the last setting names.
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True} | {
    "modules_in_block_to_quantize": ["_proj"]
}
_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_GPT_OSS = {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4} | {
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "mxfp4"},
}
MODELS = {
    "llama-8b": Model(_LLAMA, 15.1),
    "llama-fp8": Model(_LLAMA, 8.6, {"quantization": "fp8_per_tensor"}),
    "llama-int4": Model(_LLAMA | {"quantization_config": _GPTQ}, 5.5, stock_sides=("stock", "marlin")),
    "qwen3-0.6b": Model(
        _described("Qwen3", "qwen3", 1024, 3072, 28, 16, 8, 151936, tie_word_embeddings=True), 1.2
    ),
    "qwen3-30b-a3b-12-layers": Model(
        _described("Qwen3Moe", "qwen3_moe", 2048, 6144, 12, 32, 4, 151936, norm_topk_prob=True)
        | _QWEN3_EXPERTS,
        15.2,
    ),
    "gpt-oss-20b": Model(_described("GptOss", "gpt_oss", 2880, 2880, 24, 64, 8, 201088, **_GPT_OSS), 14.0),
    # One of four ranks' products, with no all-reduce. So here the residuals join them, as there they cannot.
    "llama-70b-quarter-20-layers": Model(_described("Llama", "llama", 8192, 7168, 20, 16, 2, 32064), 9.0),
}


@dataclass(frozen=True)
class VllmCase:
    name: str
    model: str
    measure: str  # "decode" or "prefill" in an engine; "cold", "warm" or "serve" in a server
    batch: int = 1  # for a server, the concurrent requests
    length: int = 0  # of each prompt
    is_profiled: bool = False

    @property
    def needs_server(self) -> bool:
        return self.measure not in ("decode", "prefill")

    @property
    def lead(self) -> int:
        """The steps after which every prompt is read. Those that are read decode beside the others."""
        return self.batch * self.length // (BATCHED_TOKENS - self.batch) + 4

    @property
    def new_tokens(self) -> int:
        return self.lead + ROUNDS * (SETTLING + STEPS) + 4 if self.measure == "decode" else 1

    @property
    def cache_tokens(self) -> int:
        """Enough that no request is preempted."""
        if self.needs_server:
            return self.batch * (PROMPT_TOKENS + 2 * OUTPUT_TOKENS)
        return self.batch * (self.length + self.new_tokens + 16)  # its last page is partly empty


def context_limit(cases: Sequence[VllmCase]) -> int:
    return max(4096, *[each.length + 256 for each in cases])


def cache_bytes(cases: Sequence[VllmCase]) -> int:
    """For one engine that serves all of these, which are of one model."""
    tokens = max(context_limit(cases), *[each.cache_tokens for each in cases]) + 256
    return tokens * MODELS[cases[0].model].token_bytes


def sides_of(model: str) -> list[str]:
    return [*MODELS[model].stock_sides, OURS]


def bytes_needed(cases: Sequence[VllmCase]) -> int:
    one = int(MODELS[name := cases[0].model].gibibytes * GIB) + OVERHEAD + cache_bytes(cases)
    return one * len(sides_of(name))


def _cases() -> Iterator[VllmCase]:
    def case(model: str, name: str, *fields: Any) -> VllmCase:
        return VllmCase(f"vllm-{model}-{name}", model, *fields)

    for model in MODELS:
        yield from (case(model, f"decode-{batch}", "decode", batch, 256, True) for batch in (1, 16, 128))
        yield case(model, "prefill", "prefill", 2, 2048, True)
    for model in ("llama-8b", "llama-fp8", "llama-int4"):
        for batch in (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512):
            yield case(model, f"batch-{batch}", "decode", batch, 128)
        for batch, length in ((1, 2048), (1, 8192), (1, 32768), (16, 4096)):
            yield case(model, f"context-{batch}x{length}", "decode", batch, length)
        yield from (case(model, f"prompt-{length}", "prefill", 1, length) for length in (1024, 8192, 32768))
    yield from (case("llama-8b", f"start-{cache}", cache) for cache in ("cold", "warm"))
    yield from (case("llama-8b", f"serve-{clients}", "serve", clients) for clients in (1, 16, 128))


CASES = [*_cases()]
