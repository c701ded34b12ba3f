"""A vLLM engine in this process, with random weights, which can be stepped and profiled."""

from __future__ import annotations

import collections
import itertools
import os
import random
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fused_vendor.integrations import vllm as plugin
from fused_vendor.runtime import usage

from .vllm_cases import BATCHED_TOKENS, MODELS, SETTLING, SIDES, STEPS, VllmCase, cache_bytes, context_limit

# With these, vLLM opens no connection but to itself.
ENVIRONMENT = {
    "VLLM_PLUGINS": "",
    "VLLM_LOGGING_LEVEL": "INFO",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # which only top-k and top-p would use
}
LOAD_FORMAT = "random"
LIKELIEST = 20  # the tokens by which two engines' results are compared
NAMED_KERNELS = 12

Kernel = tuple[float, float, str]  # its start and end in microseconds, and its name


def _draw(name: str, weight: Tensor, layer: Any) -> None:
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    kind = name.rpartition(".")[2]
    if kind == "qweight":
        weight.random_(-(2**31), 2**31, generator=generator)
    elif kind == "scales":
        weight.fill_(0.2 * layer.input_size**-0.5)
    elif weight.dtype == torch.uint8 and "scale" in kind:
        weight.fill_(120)  # 2^-7
    elif weight.dtype == torch.uint8:
        weight.random_(256, generator=generator)
    elif weight.itemsize == 2 and kind.endswith("weight") and weight.dim() == 1:
        weight.fill_(1)
    elif weight.itemsize == 2 and kind.endswith("weight"):
        weight.normal_(0, 1 if "embed_tokens" in name else weight.shape[-1] ** -0.5, generator=generator)


def register_loader() -> None:
    """vLLM's dummy weights leave 4-bit codes unset, and are so small that a bias picks the experts."""
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    @register_model_loader(LOAD_FORMAT)
    class RandomLoader(DummyModelLoader):
        def load_weights(self, model: Any, model_config: Any) -> None:
            super().load_weights(model, model_config)
            for name, weight in model.named_parameters():
                _draw(name, weight.data, model.get_submodule(name.rpartition(".")[0]))


def options_of(side: str) -> dict[str, Any]:
    flag = {"additional_config": {plugin.FLAG: True}}
    return SIDES[side].options | (flag if SIDES[side].kind == "ours" else {})


def start_engine(folder: Path, side: str, **options: Any) -> Any:
    """On the checkpoint in `folder`. The package need not be installed."""
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    register_loader()
    if SIDES[side].kind == "ours":
        plugin.register()
    return LLM(model=str(folder), skip_tokenizer_init=True, **options_of(side) | options)


def options_for(cases: Sequence[VllmCase], dtype: str) -> dict[str, Any]:
    """Of an engine that serves all of these, and shares the GPU."""
    batches = sorted({1, 2, *[each.batch for each in cases]})
    return MODELS[cases[0].model].options | {
        "dtype": dtype,
        "load_format": LOAD_FORMAT,
        "enable_prefix_caching": False,
        "max_model_len": context_limit(cases),
        "max_num_seqs": batches[-1],
        "max_num_batched_tokens": BATCHED_TOKENS,
        "kv_cache_memory_bytes": cache_bytes(cases),
        "gpu_memory_utilization": 0.02,  # only a check of the free memory, since the cache's size is given
        "compilation_config": {"cudagraph_capture_sizes": batches},
    }


def kernels_of(run: Callable[[], Any]) -> list[Kernel]:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    on_gpu = [each for each in profile.events() or () if each.device_type == torch.autograd.DeviceType.CUDA]
    return sorted((each.time_range.start, each.time_range.end, each.name) for each in on_gpu)


def busy_fields(kernels: Sequence[Kernel], runs: int) -> dict[str, Any]:
    """For one of the runs. Chained kernels overlap, and such a time counts for the first of them."""
    by_name: dict[str, float] = collections.defaultdict(float)
    reached = 0.0
    for start, end, name in kernels:
        by_name[name[:160]] += max(0.0, end - max(start, reached)) / runs
        reached = max(reached, end)
    if not by_name:  # where the profiler may not read the GPU
        return {}
    longest = sorted(by_name, key=by_name.__getitem__, reverse=True)[:NAMED_KERNELS]
    return {
        "gpu_us": round(sum(by_name.values()), 2),
        "launches": round(len(kernels) / runs),
        "kernels_us": {name: round(by_name[name], 2) for name in longest},
    }


def _requests(batch: int, length: int, new_tokens: int, **options: Any) -> tuple[Any, Any]:
    from vllm import SamplingParams

    draw = random.Random(0)
    prompts = [{"prompt_token_ids": draw.choices(range(100, 30000), k=length)} for _ in range(batch)]
    return prompts, SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **options
    )


class Engine:
    """A case is begun, timed in rounds or profiled, and ended."""

    def __init__(self, folder: Path, side: str, options: dict[str, Any]) -> None:
        self._llm = start_engine(folder, side, **options)

    def likeliest_tokens(self) -> list[list[int]]:
        """After prompts of a few lengths, which take different kernels."""
        requests = [_requests(2, length, 1, logprobs=LIKELIEST) for length in (2, 24, 300)]
        results = [each for given in requests for each in self._llm.generate(*given, use_tqdm=False)]
        return [[*each.outputs[0].logprobs[0]] for each in results]

    def ran(self) -> set[tuple[str, str]]:
        return {(each["op"], backend) for each in usage.entries() for backend in each["backend"].split("+")}

    def begin(self, case: VllmCase) -> None:
        self._case, self._requests = case, _requests(case.batch, case.length, case.new_tokens)
        if case.measure == "decode":
            self._llm.enqueue(*self._requests, use_tqdm=False)
        self._run(case.lead if case.measure == "decode" else 1)
        torch.cuda.synchronize()

    def _run(self, times: int = 1) -> None:
        for _ in range(times):
            if self._case.measure == "prefill":
                self._llm.generate(*self._requests, use_tqdm=False)
            elif self._llm.llm_engine.step():  # which gives only the requests that have ended
                raise RuntimeError("a request ended while its batch was timed")

    def _runs(self) -> int:
        return STEPS if self._case.measure == "decode" else 1

    def round(self) -> list[float]:
        """Each step's or prefill's microseconds."""
        self._run(SETTLING if self._case.measure == "decode" else 0)
        times = [time.perf_counter()]
        for _ in range(self._runs()):
            self._run()
            times.append(time.perf_counter())
        torch.cuda.synchronize()
        return [1e6 * (end - start) for start, end in itertools.pairwise(times)]

    def profile(self) -> dict[str, Any]:
        return busy_fields(kernels_of(lambda: self._run(self._runs())), self._runs())

    def end(self) -> None:
        self._llm.wait_for_completion(use_tqdm=False)
