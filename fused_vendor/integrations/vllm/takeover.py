"""What the worker does at each stage of its start-up, and what the log says about it."""

import collections
from typing import Any

from torch import nn
from vllm.config import CompilationMode

from fused_vendor import __version__
from fused_vendor.integrations.verdicts import Left
from fused_vendor.integrations.vllm import attention, experts, graph, linears, logger
from fused_vendor.runtime import usage

# Each has `kind_of(layer)`, None for another's layer, and `take(layer, config)`, which may raise Left.
_TAKERS = (linears, experts, attention)


def prepare(config: Any) -> None:
    """Before the model is made."""
    experts.keep_weights_plain(config)
    graph.install()


def take(model: nn.Module, config: Any) -> None:
    """After the weights are loaded, and before the model's first call."""
    outcomes: graph.Outcomes = collections.defaultdict(collections.Counter)
    for layer in model.modules():
        for taker in _TAKERS:
            if kind := taker.kind_of(layer):
                outcomes[_why_left(taker, layer, config)][kind] += 1
    logger.info("fused_vendor %s takes: %s.", __version__, graph.listed(outcomes.pop("", {})) or "no layer")
    for reason, kinds in outcomes.items():
        logger.info("fused_vendor leaves to vLLM: %s, because %s.", graph.listed(kinds), reason)
    if config.compilation_config.mode != CompilationMode.VLLM_COMPILE:
        logger.info(
            "fused_vendor leaves to vLLM: activations, norms and rotary embeddings, "
            "because they are joined to the products only in a graph that vLLM compiles."
        )


def _why_left(taker: Any, layer: nn.Module, config: Any) -> str:
    try:
        taker.take(layer, config)
    except Left as left:
        return str(left)
    except AttributeError as error:  # a taker reads all that it needs before it changes anything
        return f"this vLLM's layer is not as we know it ({error})"
    return ""


def finish(model: nn.Module, config: Any) -> None:
    """After vLLM's own warm-up. What ran is known even if the compiled graph came from a cache."""
    attention.warm_up(model, config)
    backends = collections.defaultdict(set)
    for entry in usage.entries():
        backends[entry["op"].lstrip("_")].add(entry["backend"])
    ran = [f"{op} on {' and '.join(sorted(names))}" for op, names in sorted(backends.items())]
    logger.info("fused_vendor is warmed up: %s.", ", ".join(ran) or "none of its ops ran")
