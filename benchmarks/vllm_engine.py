"""Races whole vLLM engines on one GPU, without the plugin and with it. The weights are random.

Each engine has a process of its own, and they run one after another.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import fused_vendor
from fused_vendor.cli import console
from fused_vendor.cli.console import CommandError, show
from fused_vendor.cli.parser import user_path
from fused_vendor.core import files
from fused_vendor.core.device import missing_gpu
from fused_vendor.integrations import vllm as plugin
from fused_vendor.policy import backends
from fused_vendor.runtime import usage

# The engine stays in this process, where it can be stepped and profiled, and opens no connection.
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_PLUGINS": "",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
SIDES = ("stock", "fused_vendor", "native-attention")
STEPS = 32


def _described(
    family: str, width: int, inner: int, layers: int, heads: int, key_heads: int
) -> dict[str, Any]:
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower().replace("moe", "_moe"),
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": 128,
        "vocab_size": 128256 if family == "Llama" else 151936,
        "max_position_embeddings": 40960,
        "dtype": "bfloat16",
    }


_LLAMA = _described("Llama", 4096, 14336, 32, 32, 8)
_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
# A model's configuration, and the engine's options.
MODELS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "llama-8b": (_LLAMA, {}),
    "llama-8b-fp8": (_LLAMA, {"quantization": "fp8_per_tensor"}),
    "qwen3-0.6b": (_described("Qwen3", 1024, 3072, 28, 16, 8) | {"tie_word_embeddings": True}, {}),
    "qwen3-30b-a3b-12-layers": (_described("Qwen3Moe", 2048, 6144, 12, 32, 4) | _EXPERTS, {}),
    # One of four ranks' products, with no all-reduce. So here the residuals join them, as there they cannot.
    "llama-70b-quarter": (_described("Llama", 8192, 7168, 80, 16, 2) | {"vocab_size": 32064}, {}),
}


def start_engine(folder: Path, side: str, **options: Any) -> Any:
    """On the checkpoint in `folder`. The package need not be installed."""
    os.environ.update(ENVIRONMENT)
    from vllm import LLM

    if side != "stock":
        plugin.register()
        options["additional_config"] = {plugin.FLAG: True}
    if side == "native-attention":
        backends.RULES["paged_attention"] = lambda op, problem: ("native", "triton")
    return LLM(model=str(folder), skip_tokenizer_init=True, **options)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def kernels_of(run: Callable[[], Any]) -> list[tuple[float, float, str]]:
    """Each one's start and end in microseconds, and its name."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    on_gpu = [each for each in profile.events() or () if each.device_type == torch.autograd.DeviceType.CUDA]
    return sorted((each.time_range.start, each.time_range.end, each.name) for each in on_gpu)


def busy_time(kernels: Sequence[tuple[float, float, str]]) -> float:
    """Chained kernels overlap, and such a time counts once."""
    total = reached = 0.0
    for start, end, _ in kernels:
        total, reached = total + max(0.0, end - max(start, reached)), max(reached, end)
    return total


def _requests(batch: int, length: int, new_tokens: int) -> tuple[Any, Any]:
    from vllm import SamplingParams

    draw = random.Random(0)
    prompts = [{"prompt_token_ids": draw.choices(range(100, 30000), k=length)} for _ in range(batch)]
    return prompts, SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)


def _milliseconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3


def _while_decoding(llm: Any, batch: int, length: int, measure: Callable[[Callable[[], Any]], Any]) -> Any:
    """Hands `measure` the engine's step, once every prompt is read and before any request ends."""
    lead = batch * length // 4096 + 8
    llm.enqueue(*_requests(batch, length, lead + STEPS + 8), use_tqdm=False)
    for _ in range(lead):
        llm.llm_engine.step()
    result = measure(llm.llm_engine.step)
    llm.wait_for_completion(use_tqdm=False)
    return result


def _measure(name: str, side: str, batches: Sequence[int], length: int) -> dict[str, Any]:
    described, options = MODELS[name]
    folder = Path(tempfile.gettempdir(), f"fused-vendor-{os.getuid()}-{name}")  # its path keys vLLM's cache
    folder.mkdir(exist_ok=True)
    files.write_atomically(folder / "config.json", json.dumps(described))
    start = time.perf_counter()
    limits = {"max_model_len": max(4096, length + 1024), "max_num_seqs": max(2, *batches)}
    sizes = sorted({1, 2, *batches})
    llm = start_engine(
        folder,
        side,
        load_format="dummy",
        enable_prefix_caching=False,
        max_num_batched_tokens=8192,
        compilation_config={"cudagraph_capture_sizes": sizes},
        **limits | options,
    )
    cache = llm.llm_engine.vllm_config.cache_config
    found = {
        "start-up s": time.perf_counter() - start,
        "cache tokens": cache.num_gpu_blocks * cache.block_size,
    }
    if max(batches) * (length + max(batches) * length // 4096 + 2 * STEPS) > found["cache tokens"]:
        raise CommandError(f"{max(batches)} prompts of {length} tokens do not fit in the cache of {name}")

    def prefill() -> None:
        llm.generate(*_requests(2, 2048, 1), use_tqdm=False)

    for batch in batches:
        rounds = [
            _while_decoding(
                llm, batch, length, lambda step: _milliseconds(lambda: [step() for _ in range(STEPS)])
            )
            for _ in range(4)
        ]
        found[f"decode {batch} ms"] = statistics.median(rounds[1:]) / STEPS
    found["prefill ms"] = statistics.median([_milliseconds(prefill) for _ in range(9)][2:])
    # The profiler comes last, since a process can stay slower after it.
    for batch in batches:
        kernels = _while_decoding(
            llm, batch, length, lambda step: kernels_of(lambda: [step() for _ in range(STEPS)])
        )
        found[f"decode {batch} GPU ms"] = busy_time(kernels) / STEPS / 1e3
    found["prefill GPU ms"] = busy_time(kernels_of(prefill)) / 1e3
    ran = sorted({f"{each['op']} on {each['backend']}" for each in usage.entries()})
    if side != "stock" and not ran:
        raise CommandError("the plugin did not run: its log says why")
    versions = {"vllm": sys.modules["vllm"].__version__, "fused_vendor": fused_vendor.__version__}
    return {"gpu": torch.cuda.get_device_name(), "versions": versions, "ran": ran, "figures": found}


def table(sides: dict[str, dict[str, Any]]) -> str:
    """After each side but the stock one comes the stock figure over its own, so above 1 is faster."""
    stock = sides.get("stock", {}).get("figures")
    columns = {"": [*next(iter(sides.values()))["figures"]]}
    for side, result in sides.items():
        columns[side] = [*result["figures"].values()]
        if stock and side != "stock":
            columns[f"stock / {side}"] = [stock[name] / value for name, value in result["figures"].items()]
    return tabulate(columns, "keys", "github", floatfmt=".3f")


@console.command()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm_engine", description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=[*MODELS][:4])
    parser.add_argument("--side", nargs="+", choices=SIDES, default=SIDES[:2])
    parser.add_argument(
        "--batch", nargs="+", type=int, default=[1, 16, 128], help="the sizes of decode steps"
    )
    parser.add_argument("--context", type=int, default=256, help="the tokens before a decode step")
    parser.add_argument("--json", type=user_path, metavar="FILE", help="save the figures after each engine")
    arguments = parser.parse_args(argv)
    if min(arguments.context, *arguments.batch) < 1:
        parser.error("--batch and --context must be at least 1")
    if missing_gpu() or not find_spec("vllm"):
        raise CommandError("this benchmark needs a GPU and vLLM")
    if arguments.json:
        files.check_writable(arguments.json)
    results: dict[str, dict[str, Any]] = {}
    for name in arguments.model:
        for side in arguments.side:
            result = in_new_process(_measure, name, side, arguments.batch, arguments.context)
            results.setdefault(name, {})[side] = result
            if arguments.json:
                saved = {"version": 1, "context": arguments.context, "models": results}
                files.write_atomically(arguments.json, json.dumps(saved, indent=1) + "\n")
        show(f"## {name}\n\n{table(results[name])}\n", sys.stdout)


if __name__ == "__main__":
    raise SystemExit(main())
