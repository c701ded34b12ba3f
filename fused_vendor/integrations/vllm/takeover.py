"""What the worker does at each stage of its start-up, and what the log says about it."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import nn
from vllm.config import CompilationMode
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.parameter import BasevLLMParameter

from fused_vendor import __version__
from fused_vendor.integrations.verdicts import Left
from fused_vendor.integrations.vllm import attention, experts, four_bit, graph, linears, logger
from fused_vendor.runtime import observers, usage

# A compiled graph hands our ops the weights themselves, whose classes only say how to load them.
observers.inert_subclasses.append(BasevLLMParameter)

# Each has `kind_of(layer)`, None for another's layer, and `take(layer, config)`, which may raise Left.
_TAKERS = (linears, experts, attention)
# These also have `take_packed`, for 4-bit weights that vLLM has loaded but not yet repacked.
_PACKED_TAKERS = (linears, experts)


@contextlib.contextmanager
def loading(config: Any) -> Iterator[dict[nn.Module, str]]:
    """Around the making of the model. It gives the layers that are settled early, and why any was left."""
    graph.install()
    settled, process = dict[nn.Module, str](), base_loader.process_weights_after_loading

    def take_and_process(model: nn.Module, model_config: Any, *args: Any, **kwargs: Any) -> Any:
        layers = model.modules() if model_config is config.model_config else ()  # or it is a draft model
        for layer, taker in itertools.product(filter(four_bit.is_packed, layers), _PACKED_TAKERS):
            if taker.kind_of(layer):
                settled[layer] = _why_left(taker.take_packed, layer, config)
        return process(model, model_config, *args, **kwargs)

    with (
        experts.keeping_weights_plain(),
        # vLLM has no hook before it repacks.
        mock.patch.object(base_loader, "process_weights_after_loading", take_and_process),
    ):
        yield settled


def take(model: nn.Module, config: Any, settled: dict[nn.Module, str]) -> str:
    """After the weights are loaded, and before the model's first call. It says what was taken."""
    outcomes: graph.Outcomes = collections.defaultdict(collections.Counter)
    for layer in attention.with_attention(model):
        for taker in _TAKERS:
            if kind := taker.kind_of(layer):
                reason = settled[layer] if layer in settled else _why_left(taker.take, layer, config)
                outcomes[reason][f"packed {kind}" if layer in settled else kind] += 1
    taken = graph.listed(outcomes.pop("", {})) or "no layer"
    logger.info("fused_vendor %s takes: %s.", __version__, taken)
    for reason, kinds in outcomes.items():
        logger.info("fused_vendor leaves to vLLM: %s, because %s.", graph.listed(kinds), reason)
    if config.compilation_config.mode != CompilationMode.VLLM_COMPILE:
        logger.info(
            "fused_vendor leaves to vLLM: activations, norms and rotary embeddings, "
            "because they are joined to the products only in a graph that vLLM compiles."
        )
    return taken


def _why_left(take_layer: Callable[[Any, Any], None], layer: nn.Module, config: Any) -> str:
    try:
        take_layer(layer, config)
    except Left as left:
        return str(left)
    except AttributeError as error:  # a taker reads all that it needs before it changes anything
        return graph.why_unknown(error)
    return ""


def finish(model: nn.Module, config: Any) -> None:
    """After vLLM's own warm-up. What ran is known even if the compiled graph came from a cache."""
    attention.warm_up(model, config)
    backends = collections.defaultdict(set)
    for entry in usage.entries():
        backends[entry["op"].lstrip("_")].add(entry["backend"])
    ran = [f"{op} on {' and '.join(sorted(names))}" for op, names in sorted(backends.items())]
    logger.info("fused_vendor is warmed up: %s.", ", ".join(ran) or "none of its ops ran")
