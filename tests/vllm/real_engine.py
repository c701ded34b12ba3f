"""Runs a real engine on the GPU. Each call needs a process of its own."""

from unittest import mock

from benchmarks import vllm_engine
from fused_vendor.build import builder
from fused_vendor.runtime import usage

NEW_TOKENS = 24
SMALL = {
    "max_model_len": 256,
    "max_num_seqs": 8,
    "max_logprobs": -1,
    "gpu_memory_utilization": 0.02,  # only a check of the free memory, since the cache's size is given
    "kv_cache_memory_bytes": 2**26,
    "compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, 8, 32]},
}


def generate(folder, side, prompts, options, reloaded=None):
    """Each prompt's tokens with the new ones, and the 50 best log-probabilities at each new one."""
    llm = vllm_engine.start_engine(folder, side, **SMALL | options)
    from vllm import SamplingParams

    if reloaded:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(reloaded)})
        llm.reset_prefix_cache()
    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, logprobs=50, ignore_eos=True, detokenize=False
    )
    requests, outputs = [{"prompt_token_ids": each} for each in prompts], []

    def run():
        for batch in (requests[:1], requests):  # the first prompt's pages are then in the prefix cache
            outputs.extend(llm.generate(batch, sampling, use_tqdm=False))

    with mock.patch.object(builder, "_build_all", wraps=builder._build_all) as build:
        kernels = {name for _, _, name in vllm_engine.kernels_of(run)}
    return {
        "tokens": [[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in outputs],
        "scores": [
            [{token: found.logprob for token, found in step.items()} for step in each.outputs[0].logprobs]
            for each in outputs
        ],
        "kernels": kernels,
        "ran": {(each["op"], each["backend"]) for each in usage.entries()},
        "built_late": build.call_count,
    }
