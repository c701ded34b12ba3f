"""Denoising steps of a Flux transformer with random weights. With no GPU it is a tiny one."""

import time
from typing import Any

import torch
from diffusers import FluxTransformer2DModel

import fused_vendor as fv

STEPS = 4
device, heads, side, words = ("cuda", 24, 64, 512) if torch.cuda.is_available() else ("cpu", 1, 4, 8)
torch.set_default_dtype(torch.bfloat16)
with torch.device(device):
    model: Any = FluxTransformer2DModel(num_layers=2, num_single_layers=4, num_attention_heads=heads)
    noise, places = torch.randn(1, side * side, 64), torch.arange(side)
    prompt = {
        "encoder_hidden_states": torch.randn(1, words, 4096),
        "pooled_projections": torch.randn(1, 768),
        "img_ids": torch.cartesian_prod(places[:1], places, places),
        "txt_ids": torch.zeros(words, 3, dtype=torch.long),
    }


@torch.inference_mode()
def denoise() -> torch.Tensor:
    latents = noise
    for timestep in torch.linspace(1, 1 / STEPS, STEPS, device=device):
        latents = latents - model(latents, timestep=timestep[None], **prompt).sample / STEPS
    return latents.cpu()


def run(label: str) -> None:
    denoise()  # the first call sets the libraries up
    start = time.perf_counter()
    denoise()
    print(f"{label}: {1000 * (time.perf_counter() - start) / STEPS:.1f} ms for each step")


model.eval()
run("before")
print(fv.optimize(model))
fv.warm_up(denoise)
run("after")
