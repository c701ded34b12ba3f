"""vLLM's worker for GPUs, with our kernels put in once the model is loaded."""

import importlib
from typing import Any

import torch
from vllm import envs
from vllm.v1.worker import gpu_worker

from fused_vendor import build
from fused_vendor.backends import KERNEL_BACKENDS
from fused_vendor.core.device import facts_of
from fused_vendor.integrations.vllm import FLAG, stand_aside
from fused_vendor.models.warming import building_ahead
from fused_vendor.runtime.torch_ops import source_version

BUILD_KEY = f"{FLAG}_build"
# A kernel's first call loads it, which takes milliseconds. A longer step than these hardly shows that.
_WARM_UP_TOKENS = (*range(64, 1024, 64), *range(1024, 2049, 128))


def why_not_device(device: torch.device) -> str | None:
    if not (facts := facts_of(device)).is_hopper:
        return f"our kernels are known to be faster only on Hopper GPUs, but this is {facts.name}"
    if missing := KERNEL_BACKENDS["native"].missing_tool():
        return f"our kernels cannot be built: {missing.message.rstrip('.')}"
    try:
        build.ensure(
            [build.BINDING]
        )  # every kernel needs it, so it tries the compiler while we can still leave
    except build.BuildError as error:
        return f"our kernels cannot be built: {error}"
    return None


def why_not_settings(config: Any) -> str | None:
    if (dtype := config.model_config.dtype) not in (torch.bfloat16, torch.float16):
        return f"our kernels are faster only in 16 bits, but the model runs in {dtype}"
    if config.lora_config:
        return "LoRA adds its own products to each layer"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and our kernels' rounding changes with the batch's size"
    if config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size:
        return "some weights are offloaded to the CPU"
    return None


def sizes_to_warm_up(config: Any) -> list[int]:
    """The steps that are too long for vLLM's CUDA graphs, and that it therefore never tries."""
    if config.parallel_config.world_size_across_dp > 1:  # a rank that stands aside would hang the others
        return []
    captured = config.compilation_config.max_cudagraph_capture_size or 0
    most = min(config.scheduler_config.max_num_batched_tokens, config.model_config.max_model_len)
    return [tokens for tokens in reversed(_WARM_UP_TOKENS) if captured < tokens <= most]


class Worker(gpu_worker.Worker):
    _takeover: Any = None  # the module that does the work, if this engine can be served

    def _start(self) -> None:
        try:
            reason = why_not_settings(self.vllm_config) or why_not_device(self.device)
            self._takeover = None if reason else importlib.import_module(f"{__package__}.takeover")
        except (AttributeError, ImportError) as error:
            reason = f"this vLLM lacks a part that it builds on ({error})"
        if reason:
            stand_aside(reason)
        self._built: set[Any] = set()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        self._start()
        if not self._takeover:
            return super().load_model(*args, **kwargs)
        config = self.vllm_config
        # vLLM keys its compiled graphs on this. The old dict may be the caller's, so it is not changed.
        config.additional_config = config.additional_config | {BUILD_KEY: (key := [source_version()])}
        with self._takeover.loading(config) as settled:
            super().load_model(*args, **kwargs)
        key.append(self._takeover.take(self.get_model(), config, settled))  # copies of the config share it

    def determine_available_memory(self, *args: Any, **kwargs: Any) -> Any:
        if not self._takeover:
            return super().determine_available_memory(*args, **kwargs)
        with building_ahead(self._built):
            return super().determine_available_memory(*args, **kwargs)

    def compile_or_warm_up_model(self, *args: Any, **kwargs: Any) -> Any:
        if not self._takeover:
            return super().compile_or_warm_up_model(*args, **kwargs)
        with building_ahead(self._built):
            for tokens in sizes_to_warm_up(self.vllm_config):
                self.model_runner._dummy_run(tokens, skip_eplb=True, remove_lora=False)
            result = super().compile_or_warm_up_model(*args, **kwargs)
            self._takeover.finish(self.get_model(), self.vllm_config)
        return result
