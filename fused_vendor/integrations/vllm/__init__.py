"""The plugin for vLLM. See docs/vllm.md.

vLLM calls `register` in each of its processes, whether or not the flag is given. So this file imports only
what vLLM has loaded by then, and the rest waits for a worker that was asked for.
"""

import functools
import logging
import re
from typing import Any

FLAG = "fused_vendor"
VLLMS_WORKER = "vllm.v1.worker.gpu_worker.Worker"
OUR_WORKER = f"{__name__}.worker.Worker"

logger = logging.getLogger("vllm.fused_vendor")  # under vLLM's own, for its handlers and its level


def is_asked_for(config: Any) -> bool:
    extra = getattr(config, "additional_config", None)
    # The package's own name has a hyphen, and vLLM's dotted flags can give the value as text.
    entries = extra.items() if isinstance(extra, dict) else ()
    given = [value for name, value in entries if str(name).replace("-", "_") == FLAG]
    if (words := {str(each).lower() for each in given}) not in (set(), {"true"}, {"false"}):
        got = " and ".join(map(repr, given))
        raise ValueError(f'"{FLAG}" in additional_config must be true or false, got {got}')
    return words == {"true"}


def why_not_version(version: str) -> str | None:
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release == (0, 26) or release >= (0, 36):
        return None
    return f"it serves vLLM 0.26, and 0.36 or later, but this is {version}"


def stand_aside(reason: str) -> None:
    logger.warning("fused_vendor is off, and vLLM runs as it would without it: %s.", reason)


def _choose_worker(config: Any) -> None:
    import vllm

    parallel = config.parallel_config
    if reason := why_not_version(vllm.__version__):
        stand_aside(reason)
    elif "CUDACheckpointExecutor" in str(parallel.distributed_executor_backend):
        stand_aside("CUDA checkpoints take no worker but vLLM's own")
    elif parallel.worker_cls in (VLLMS_WORKER, OUR_WORKER):
        parallel.worker_cls = OUR_WORKER
    else:
        stand_aside(f"it builds on vLLM's worker for GPUs, but this engine has {parallel.worker_cls}")


def register() -> None:
    """vLLM shows a plugin no configuration, so this looks at each one as it is completed."""
    from vllm.config import VllmConfig

    complete = VllmConfig.__post_init__
    if getattr(complete, "reads_our_flag", False):
        return

    @functools.wraps(complete)
    def complete_and_read_flag(config: Any, *args: Any, **kwargs: Any) -> None:
        complete(config, *args, **kwargs)
        if is_asked_for(config):
            _choose_worker(config)

    complete_and_read_flag.reads_our_flag = True  # type: ignore[attr-defined]
    VllmConfig.__post_init__ = complete_and_read_flag
