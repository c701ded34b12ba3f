"""An optimized model inside the libraries that people run it from."""

from types import SimpleNamespace

import pytest
import torch

import fused_vendor as fv
from tests.support import pretrained


@pytest.mark.download
def test_a_sentence_transformer_encodes_the_same_and_saves_a_plain_model(calls, tmp_path):
    from sentence_transformers import SentenceTransformer

    texts = ["Hello", "A kernel that reads its input once will be bound by memory"]
    loader = SimpleNamespace(from_pretrained=SentenceTransformer)
    model = pretrained(loader, "sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    expected = model.encode(texts, convert_to_tensor=True)
    assert not fv.optimize(model).skipped
    torch.testing.assert_close(model.encode(texts, convert_to_tensor=True), expected)
    assert [activation for _, activation, _ in calls if activation] == ["gelu"] * 6

    model.save(str(tmp_path))
    loaded = SentenceTransformer(str(tmp_path), device="cpu")
    assert torch.equal(loaded.encode(texts, convert_to_tensor=True), expected)


def flux_pipeline(layers=1):
    """It also gives a function that runs it."""
    from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

    transformer = FluxTransformer2DModel(
        in_channels=16,
        num_layers=layers,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    ).eval()
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipeline = FluxPipeline(FlowMatchEulerDiscreteScheduler(), transformer=transformer, **absent)
    prompt = {"prompt_embeds": torch.randn(1, 5, 32), "pooled_prompt_embeds": torch.randn(1, 32)}

    def latents():
        settings = {"height": 32, "width": 48, "num_inference_steps": 2, "output_type": "latent"}
        return pipeline(**prompt, **settings, generator=torch.Generator().manual_seed(0)).images

    return pipeline, latents


@pytest.mark.parametrize("offloads", [False, True])
def test_a_flux_pipeline_gives_the_same_latents(calls, offloads):
    pipeline, latents = flux_pipeline()
    expected = latents()
    assert not fv.optimize(pipeline.transformer).skipped
    if offloads:
        pipeline.enable_model_cpu_offload(device="cpu")
    torch.testing.assert_close(latents(), expected)
    assert "gelu_tanh" in {activation for _, activation, _ in calls}
