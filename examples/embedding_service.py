"""An embedding service's batch loop, in which every batch has another size and length."""

import argparse
import random
import time

import torch
from transformers import AutoModel, AutoTokenizer

import fused_vendor as fv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--batches", type=int, default=50)
arguments = parser.parse_args()

device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = AutoModel.from_pretrained(arguments.model, dtype=dtype).to(device)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
torch.backends.cuda.enable_cudnn_sdp(False)  # it plans each new length for milliseconds


@torch.inference_mode()
def embed(texts: list[str]) -> torch.Tensor:
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(device)
    mask = batch.attention_mask.unsqueeze(-1)
    return ((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)).cpu()


def serve(label: str) -> None:
    chance = random.Random(0)
    embed(["The first call sets the libraries up."])
    start = time.perf_counter()
    for _ in range(arguments.batches):
        embed(["a fused kernel " * chance.randint(1, 40) for _ in range(chance.randint(1, 16))])
    print(f"{label}: {1000 * (time.perf_counter() - start) / arguments.batches:.1f} ms for each batch")


serve("before")
print(fv.optimize(model))
for texts in (["One text"], ["Two texts", "Two texts"], ["Texts", "of which one is padded"]):
    fv.warm_up(embed, texts)  # each of these takes another way through the model
serve("after")
