"""An LLM's `generate`, with no compiling."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fused_vendor as fv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--prompt", default="The fastest way to multiply two matrices is")
parser.add_argument("--tokens", type=int, default=64)
parser.add_argument("--fp8", action="store_true", help="quantise with torchao before optimizing")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if arguments.fp8 and device == "cpu":
    parser.error("--fp8 needs a GPU, since torchao quantises to FP8 only there")
model = AutoModelForCausalLM.from_pretrained(
    arguments.model, dtype=torch.bfloat16, device_map=device, use_kernels=False
)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
prompt = tokenizer(arguments.prompt, return_tensors="pt").to(device)
torch.backends.cuda.enable_cudnn_sdp(False)  # it plans each new length for milliseconds


def generate(count: int) -> str:
    tokens = model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)  # type: ignore[misc]
    return str(tokenizer.decode(tokens[0]))


def run(label: str) -> None:
    generate(2)  # the first call sets the libraries up
    start = time.perf_counter()
    text = generate(arguments.tokens)
    print(f"{label}: {1000 * (time.perf_counter() - start) / arguments.tokens:.1f} ms for each token\n{text}")


run("before")
if arguments.fp8:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    quantize_(model.base_model, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
print(fv.optimize(model))
fv.warm_up(generate, 2)
run("after")
