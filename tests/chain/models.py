"""Small decoders, and one decode step on a static cache."""

import torch
import transformers

from tests.compile import zoo

DENSE = ["_rms_qkv_linear_into_cache", "attention", "linear", "_rms_gated_linear", "linear"]
MIXTURE = [*DENSE[:3], "_rms_router", "moe"]
LAYERS = 2


def decoder(family, device="cpu", **sizes):
    """Every norm's weight is random, since ones would hide its loss."""
    settings = zoo.SIZES | zoo.GROUPED | {"num_hidden_layers": LAYERS} | sizes
    model = zoo.transformer(family, "AutoModelForCausalLM", **settings)
    with torch.no_grad():
        for each in model.parameters():
            each.add_(torch.randn_like(each) * (0.3 if each.dim() < 2 else each.shape[-1] ** -0.5))
    return model.to(device, torch.bfloat16).eval()


@torch.no_grad()
def decode_step(model, step=None, prefill=None):
    """A function that runs one more token through `step`, and gives its logits."""
    cache = transformers.StaticCache(model.config, max_cache_len=64)
    tokens = torch.tensor([[3, 4, 5], [9, 8, 7]], device=model.device)
    (model if prefill is None else prefill)(tokens, past_key_values=cache)
    token = tokens[:, :1].clone()
    return torch.no_grad()(lambda: (model if step is None else step)(token, past_key_values=cache).logits)
