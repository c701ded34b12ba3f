"""Keeps the traces that blocks of one kind share, and decides when another is worth making.

A trace runs only if its guards hold, and they cover all that the block's code has read: attributes, children,
hooks, arguments and modes. So no branch is guessed. Where there is no trace, the block's own code runs.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from fused_vendor import integrations, patterns
from fused_vendor.core.torch_private import is_stream_capturing
from fused_vendor.integrations.transformers import TOLD_OF_TRACING, TRUSTED_IN_TRACES, caches
from fused_vendor.models import graphs, survey
from fused_vendor.models.findings import Findings
from fused_vendor.patterns import effects
from fused_vendor.patterns.values import is_tensor, same_size, tensors_of

# Sizes of 1, masks, caches and modes each double the traces of a block. Far more means a changing setting.
MOST_TRACES_OF_A_BLOCK = 24
# If more blocks than this need traces of their own, all will, and a model's first call would take minutes.
MOST_BLOCKS_TRACED = 6
MOST_FAILURES = 6

_numbers, _making = itertools.count(), threading.RLock()

Arguments = dict[str, Any]  # `function`, `module`, `args` and `kwargs`


@dataclass
class Trace:
    holds: Callable[[Arguments], bool]
    run: Callable[..., Any] | None  # None if nothing was fused
    can_start_again: bool = True  # whether a run that fails has changed nothing
    assumes_the_cpu: bool = False  # whether it makes a tensor on the default device


def _outline(value: Any) -> object:
    if isinstance(value, Tensor):
        return type(value), value.dtype, value.is_nested or (*[same_size(size, 1) for size in value.shape],)
    return value if isinstance(value, bool) else type(value)


def _first_tensor(arguments: Arguments) -> Tensor | None:
    values = [*arguments["args"], *arguments["kwargs"].values()]
    return next((each for each in values if isinstance(each, Tensor) and not each.is_nested), None)


def new_series() -> str:
    return f"block_{next(_numbers)}"


def _outline_of_call(arguments: Arguments) -> Hashable:
    """A trace that fails leaves no guards, so this stands for the calls that would fail too."""
    first, values = _first_tensor(arguments), [*arguments["args"], *arguments["kwargs"].values()]
    return first is not None and str(first.shape[-1:]), torch.is_grad_enabled(), *map(_outline, values)


def _takes_the_default_device(node: Node) -> bool:
    is_made = (
        node.op == "call_function" and is_tensor(node) and not any(map(tensors_of, node.all_input_nodes))
    )
    return is_made and node.kwargs.get("device") is None


def make(
    arguments: Arguments, excluded: tuple[str, ...], rule: graphs.Rule, findings: Findings, series: str | None
) -> Trace:
    """Raises if the block cannot be followed whole."""
    from fused_vendor.core.dynamo_private import capture, guarding

    left = [
        *excluded,
        *[
            path
            for path, each in arguments["module"].named_modules()
            if path and integrations.why_opaque(each)
        ],
    ]
    outcomes: list[patterns.Outcome] = []
    trace = Trace(bool, None)

    def convert(module: GraphModule) -> Callable[..., Any] | None:
        if any(map(effects.switches_a_mode, module.graph.nodes)):  # an error would leave it switched
            raise guarding.Untraceable("it switches autocast, grad mode or the stream")
        trace.can_start_again = not (effects.writes_to_inputs(module.graph) or effects.draws(module.graph))
        trace.assumes_the_cpu = any(map(_takes_the_default_device, module.graph.nodes))
        outcomes.extend(graphs.rewrite(module, graphs.within(module, left), rule))
        return graphs.as_function(module) if any(each.rewritten for each in outcomes) else None

    trace.holds, trace.run = capture.trace(
        arguments,
        convert,
        changing_ints=rf".*\.{caches.INDEX}$",
        aware=TOLD_OF_TRACING,
        trusted=TRUSTED_IN_TRACES,
        series=series,
    )
    findings.note(outcomes, arguments["module"])
    return trace


def why_it_failed(error: Exception) -> str:
    return f"its forward cannot be traced whole: {str(error).strip().partition(chr(10))[0]}"


class Traces:
    def __init__(self, forced: bool, excluded: tuple[str, ...], findings: Findings) -> None:
        self._rule, self._excluded, self._findings = graphs.rule_for(forced), excluded, findings
        self._traces: list[Trace] = []
        self._latest: dict[int, Trace] = {}  # by the id of a block. It is only where the search starts.
        self._in_the_way: dict[int, list[str]] = {}  # likewise: the path of a module that had hooks
        self._made_for: Counter[int] = Counter()
        self._failed: set[Hashable] = set()
        self._series = new_series()

    def find(self, arguments: Arguments) -> Trace | None:
        block = id(arguments["module"])
        latest = self._latest.get(block)
        if latest and latest.holds(arguments):
            return latest
        known = self._traces[::-1]
        found = next((each for each in known if each is not latest and each.holds(arguments)), None)
        if found is None and self._may_trace(arguments):
            with _making:  # another thread may just have made it
                found = next((each for each in self._traces[len(known) :] if each.holds(arguments)), None)
                found = found or self._new(arguments)
        if found:
            self._latest[block] = found
        return found

    def _why_no_more(self, block: nn.Module) -> str | None:
        if self._made_for[id(block)] >= MOST_TRACES_OF_A_BLOCK:
            return "its code reads something that keeps changing"
        if len({*self._made_for, id(block)}) > MOST_BLOCKS_TRACED:
            return "each of these blocks would need traces of its own"
        return None

    def _is_intercepted(self, block: nn.Module) -> bool:
        path = self._in_the_way.get(id(block))
        if path and (last := survey.member(block, path)) is not None and survey.why_intercepted(last):
            return True
        if found := survey.first_intercepted(block):
            self._in_the_way[id(block)] = found[0].split(".")
        return bool(found)

    def _may_trace(self, arguments: Arguments) -> bool:
        block = arguments["module"]
        if len(self._failed) >= MOST_FAILURES or _outline_of_call(arguments) in self._failed:
            return False
        if reason := self._why_no_more(block):
            self._findings.failure = reason
            return False
        if self._is_intercepted(block):  # a hook is the caller's code, and may do anything
            return False
        return not (torch.cuda.is_initialized() and is_stream_capturing())  # Dynamo reads the random state

    def _new(self, arguments: Arguments) -> Trace | None:
        # An image's size seldom changes, and code that cuts one into windows is very slow to trace for all.
        is_image = (first := _first_tensor(arguments)) is not None and first.dim() > 3
        series = self._series if is_image else None
        try:
            trace = make(arguments, self._excluded, self._rule, self._findings, series)
        except Exception as error:
            self._failed.add(_outline_of_call(arguments))
            self._findings.note_failure(why_it_failed(error))
            return None
        self._made_for[id(arguments["module"])] += 1
        self._traces.append(trace)
        return trace if trace.holds(arguments) else None
