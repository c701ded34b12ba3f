"""Whole architectures through the back end, with every rewrite forced on."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fused_vendor import patterns
from fused_vendor.patterns.attention import AttentionMatch
from tests.compile import zoo
from tests.compile.support import FORCED, QUICK, compiled, only_rewritten, reported, rewritten

RESIDUAL, SCALED, PATCHES = "linear + residual", "linear + scale + residual", "patch embedding"
GELU, GELU_TANH, GROUPED = "linear + gelu", "linear + gelu_tanh", "attention + grouped heads"
LLAMA = {GROUPED: 1, "gated_linear + silu": 1, RESIDUAL: 2, "rms_norm": 3}
ENCODER = {"attention": 1, RESIDUAL: 2, "layer_norm": 3}
DIFFUSION = {"attention": 2, "linear + silu": 2, RESIDUAL: 1, GELU_TANH: 3}
# The norms and epilogues, which `optimize` fuses too. Bare linear layers are not counted.
EXPECTED = {
    "llama": LLAMA,
    "llama-eager-attention": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"rms_norm": 5},
    "gemma2": {"gated_linear + gelu_tanh": 1, "rms_norm": 5},  # it caps its logits
    "gemma3": {GROUPED: 1, "gated_linear + gelu_tanh": 1, "rms_norm": 7},
    "phi3": LLAMA,
    "olmo2": {GROUPED: 1, "gated_linear + silu": 1, "rms_norm": 5},
    "granite": {GROUPED: 1, "gated_linear + silu": 1, "rms_norm": 3},
    "cohere": {GROUPED: 1, "gated_linear + silu": 1, RESIDUAL: 2, "layer_norm": 2},
    "gpt2": ENCODER | {GELU_TANH: 1},
    "gpt-neox": ENCODER | {GELU: 1, RESIDUAL: 1},
    "bert": ENCODER | {GELU: 1},
    "modernbert": ENCODER | {"gated_linear + gelu": 1},
    "t5": {"attention": 1, "gated_linear + gelu_tanh": 1, RESIDUAL: 2, "rms_norm": 3},
    "whisper": ENCODER | {GELU: 1},
    "vit": ENCODER | {PATCHES: 1, GELU: 1},
    "dinov2": {PATCHES: 1, "attention": 1, GELU: 1, SCALED: 2, "layer_norm": 3},
    "clip": ENCODER | {PATCHES: 1, "linear + quick_gelu": 1, "layer_norm": 4},
    "siglip": {PATCHES: 1, "attention": 1, GELU_TANH: 2, RESIDUAL: 3, "layer_norm": 4},
    "timm-vit": ENCODER | {PATCHES: 1, GELU: 1},
    "timm-swin": ENCODER | {PATCHES: 1, GELU: 2, "layer_norm": 6},
    "timm-convnext": {PATCHES: 4, GELU: 1, SCALED: 1, "layer_norm": 6},
    "flux": DIFFUSION | {SCALED: 5, "layer_norm": 6, "rms_norm": 6},
    "sd3": DIFFUSION | {PATCHES: 1, SCALED: 6, "layer_norm": 8, "rms_norm": 8},
}
# What the back end makes of them, where it does more.
ROTARY, NORMED = {"qkv + rotary": 1}, {"qkv + rms_norm + rotary": 1}
FURTHER = {
    **dict.fromkeys(
        ("llama", "llama-eager-attention", "mistral", "qwen2", "gemma2", "phi3", "granite", "cohere"), ROTARY
    ),
    **{name: {"rotary": 2} for name in ("olmo2", "gpt-neox")},
    "modernbert": ROTARY,
    "whisper": {"conv1d + gelu": 2, "copy before attention": 3},
    **{name: {"qkv": 1} for name in ("bert", "t5", "vit", "dinov2", "clip", "siglip")},
    "qwen3": NORMED | {"rms_norm": 3},
    "gemma3": NORMED | {"rms_norm": 5},
    "flux": {
        SCALED: 4,
        "linear of a concatenation + scale + residual": 1,
        "qkv + rms_norm": 2,
        **NORMED,
        "rotary": 2,
        "rms_norm": 0,
    },
    "sd3": {"qkv + rms_norm": 4, "rms_norm": 0},
}
# The norms that then join a linear layer. In most models only the last has a sum that nothing else reads.
END_IN_RMS_NORM = ("llama", "llama-eager-attention", "mistral", "qwen2", "qwen3", "phi3", "t5")
END_IN_LAYER_NORM = (
    "cohere",
    "gpt2",
    "modernbert",
    "whisper",
    "vit",
    "dinov2",
    "siglip",
    "timm-vit",
    "timm-swin",
)
FOLDED = {
    **{name: {"linear + rms_norm": 1} for name in END_IN_RMS_NORM},
    **{name: {"linear + layer_norm": 1} for name in END_IN_LAYER_NORM},
    "bert": {"linear + layer_norm": 2},
}
# What then becomes one of Triton's steps between products.
BETWEEN = {
    "olmo2": {"rms_norm across heads + rotary": 2, "rotary": 0, "rms_norm": 3},
    "gpt-neox": {"partial rotary": 2, "rotary": 0},
    "flux": {"layer_norm + scale and shift": 6, "layer_norm": 0},
    "sd3": {"layer_norm + scale and shift": 8, "layer_norm": 0},
}
# Between them, these have every pattern. The rest spare CI the C++ compiler.
WITH_GENERATED_CODE = ("qwen3", "dinov2")


def fused(outcomes):
    return {what: count for what, count in rewritten(outcomes).items() if what != "linear"}


def expected_of(name):
    counts = EXPECTED[name] | FURTHER.get(name, {}) | FOLDED.get(name, {}) | BETWEEN.get(name, {})
    return {what: count for what, count in counts.items() if count}


def output_of(model, inputs):
    return tree_leaves(model(**inputs))[0]


@torch.no_grad()
@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_an_architecture_is_rewritten_and_gives_the_same_output(name):
    model, inputs = zoo.build(name)
    with reported() as outcomes:
        result = output_of(compiled(model, FORCED if name in WITH_GENERATED_CODE else QUICK), inputs)
    assert fused(outcomes) == expected_of(name)
    torch.testing.assert_close(result, output_of(model, inputs), rtol=2e-5, atol=2e-5)


@torch.no_grad()
def test_sdpa_reads_rotated_heads_where_they_are():
    """Phi-3 joins each head again after its rotary embedding, which gives other strides than our op does."""
    (model, inputs), copies = zoo.build("phi3"), []

    def rewrite(module, _):
        copies.append(len(module.graph.find_nodes(op="call_method", target="contiguous")))
        list(
            patterns.rewrite(module.graph, lambda each: "left" if isinstance(each, AttentionMatch) else None)
        )
        copies.append(len(module.graph.find_nodes(op="call_method", target="contiguous")))
        module.recompile()
        return module

    ours = torch.compile(model, backend=rewrite, fullgraph=True)
    torch.testing.assert_close(output_of(ours, inputs), output_of(model, inputs), rtol=2e-5, atol=2e-5)
    assert copies[1] <= copies[0]


@torch.no_grad()
@pytest.mark.parametrize("name", ["gemma3", "gpt2"])
def test_in_16_bits_and_with_dynamic_sizes_the_error_is_near_eagers(name):
    model, inputs = zoo.build(name)
    inputs = tree_map_only(torch.Tensor, lambda each: each.repeat(40, 3), inputs)
    inputs["input_ids"].random_(3, zoo.VOCABULARY)
    exact = output_of(model.bfloat16().float(), inputs)
    ours, outcomes = only_rewritten(model.bfloat16(), dynamic=True)
    error, eagers = ((output_of(each, inputs) - exact).norm() for each in (ours, model))
    chained = {"rms_norm + qkv_linear": 1, "rms_norm + gated_linear": 1} if name == "gemma3" else {}
    assert fused(outcomes) == expected_of(name) | chained
    assert error <= 1.1 * eagers
