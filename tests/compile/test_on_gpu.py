"""The back end as a user calls it: with nothing forced, on our kernels."""

import pytest
import torch
import transformers as hf
from torch.utils._pytree import tree_leaves, tree_map_only

from fused_vendor.compile import backend
from fused_vendor.core.device import facts_of
from tests.compile import zoo
from tests.compile.support import only_rewritten, reported, rewritten
from tests.fp8.support import relative_error
from tests.models.test_experts import build as build_mixture
from tests.support import GPU

pytestmark = pytest.mark.gpu
WIDE = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 128}


@pytest.fixture(autouse=True)
def _inference_on_hopper():
    if not facts_of(torch.empty(0, device=GPU).device).is_hopper:
        pytest.skip("nothing is rewritten on other GPUs")
    with torch.no_grad():
        yield


def on_gpu(inputs, dtype):
    return tree_map_only(
        torch.Tensor, lambda each: each.to(GPU, dtype if each.is_floating_point() else None), inputs
    )


def kernels_of(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profile.events()]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[(name, {}) for name in ("qwen3", "gemma3", "gpt2", "bert", "dinov2", "flux")],
        ("llama", {"mode": "reduce-overhead"}),
        ("llama", {"dynamic": True}),
    ],
    ids=str,
)
def test_our_kernels_run_and_the_error_is_near_eagers(name, settings):
    model, inputs = zoo.build(name)
    inputs = {
        key: value.repeat_interleave(64, 0)
        if torch.is_tensor(value) and key not in ("img_ids", "txt_ids")
        else value
        for key, value in inputs.items()
    }
    if "input_ids" in inputs:
        inputs["input_ids"].random_(3, zoo.VOCABULARY)
    narrow = on_gpu(inputs, torch.bfloat16)
    exact = tree_leaves(model.to(GPU, torch.bfloat16).float()(**on_gpu(narrow, torch.float32)))[0]
    ours = torch.compile(model.bfloat16(), backend=backend, fullgraph=True, **settings)
    limit = 1.1 * (tree_leaves(model(**narrow))[0] - exact).norm()
    for _ in range(3):  # the third call replays a CUDA graph
        assert (tree_leaves(ours(**narrow))[0] - exact).norm() <= limit
    assert any(
        "tiled_gemm" in each or "streaming_gemm" in each for each in kernels_of(lambda: ours(**narrow))
    )


@pytest.mark.parametrize("chunk", [None, 16])
def test_generate_with_a_static_cache_gives_eagers_logits(chunk):
    model = zoo.transformer("qwen3", "AutoModelForCausalLM", **zoo.SIZES | WIDE | GROUPED).eval()
    inputs = on_gpu(zoo.padded_tokens(), None)

    def logits(dtype, **settings):
        """Of one dictated text, since a rounding could otherwise send two runs on to different ones."""
        output = model.to(GPU, dtype).generate(
            **inputs,
            **settings,
            max_new_tokens=12,
            prefix_allowed_tokens_fn=lambda _, tokens: [len(tokens)],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(output.logits)

    eager, exact = logits(torch.bfloat16), logits(torch.float32)
    with reported() as outcomes:
        ours = logits(
            torch.bfloat16,
            cache_implementation="static",
            compile_config=hf.CompileConfig(backend=backend),
            prefill_chunk_size=chunk,
        )
    assert {"attention + grouped heads", "gated_linear + silu", "linear + residual"} <= set(
        rewritten(outcomes)
    )
    assert (ours - exact).norm() <= 1.1 * (eager - exact).norm()


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("bert", {"hidden_size": 768, "max_position_embeddings": 512}, "linear + layer_norm"),
        ("llama", {"hidden_size": 768, "head_dim": 64}, "linear + rms_norm"),
        ("phi3", {"hidden_size": 512}, "qkv + rotary"),
        ("gemma3_text", {"hidden_size": 512, "head_dim": 256}, "rms_norm + rotary"),
    ],
)
def test_rewrites_that_need_a_large_batch(family, settings, expected):
    model = zoo.transformer(family, "AutoModel", **zoo.SIZES | settings).eval().to(GPU, torch.bfloat16)
    inputs = {"input_ids": torch.randint(3, zoo.VOCABULARY, (32, 512), device=GPU), "use_cache": False}
    exact, eager = model.float()(**inputs)[0], model.bfloat16()(**inputs)[0]
    with reported() as outcomes:
        ours = torch.compile(model, backend=backend, fullgraph=True)(**inputs)[0]
    assert expected in rewritten(outcomes)
    assert (ours - exact).norm() <= 1.1 * (eager - exact).norm()


@torch.no_grad()
def test_transformers_experts_are_found_on_a_gpu():
    """Their code takes other branches there."""
    block = build_mixture("qwen3_moe").to(GPU, torch.bfloat16).model.layers[0].mlp
    x = torch.randn(2, 5, zoo.WIDTH, device=GPU, dtype=torch.bfloat16)
    ours, outcomes = only_rewritten(block)
    assert relative_error(ours(x), block(x).double()) < 0.02
    assert rewritten(outcomes)["moe + silu"] == 1, outcomes
