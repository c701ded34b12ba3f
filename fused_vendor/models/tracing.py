"""Runs a module's `forward` with no data, along each of its branches, to get graphs that show what it does.

It runs on a view, as a fused block will, and that view keeps the module itself from being changed.
"""

import contextlib
import copy
import inspect
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fused_vendor.core.torch_private import FakeCopyMode, tree_leaves
from fused_vendor.models.blocks import CALL, Role, Script, View
from fused_vendor.models.symbols import Recorder, Symbol

# Keys of a node's `meta`: the path of the linear layer that it is, and whether an activation module made it.
LAYER, ACTIVATES = "layer", "activates"
ARGUMENT = "argument"  # the target of a placeholder that the caller gives
_MOST_RUNS = 64
_REGISTERS = ("_modules", "_parameters", "_buffers")


class Trace(Recorder):
    """The graph of one run, and what else the code did."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.result: Any = None
        self.keeps_state = False
        self.introspecting: set[str] = set()  # the paths of modules that ask for a class or a signature


class _Method:
    def __init__(self, bound: Any, trace: Trace) -> None:
        self._bound, self._trace = bound, trace

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._bound(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        self._trace.introspecting.add(self._trace.path)
        return inspect.signature(self._bound)


class _TracedView(View):
    def __init__(self, module: nn.Module, script: Script, trace: Trace, path: str) -> None:
        vars(self).update(_viewed=module, _script=script, _trace=trace, _path=path, _copies={})
        self._copies["training"] = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        self._trace.introspecting.add(self._trace.path)
        return type(self._viewed)

    def __setattr__(self, name: str, value: Any) -> None:
        self._copies[name], self._trace.keeps_state = value, True
        self._use(value)

    def __getattr__(self, name: str) -> Any:
        if name not in self._copies:
            self._copies[name] = self._copy_of(name, getattr(self._viewed, name))
        return self._copies[name]

    def _copy_of(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._trace.tensor(value.shape, value.dtype, name)
        if isinstance(value, nn.Module):
            path = f"{self._path}.{name}".lstrip(".")
            return _TracedView(value, self._script.children.get(name, CALL), self._trace, path)
        if name in _REGISTERS:
            return {key: each if each is None else getattr(self, key) for key, each in value.items()}
        if inspect.ismethod(value) and value.__self__ is self._viewed:
            return _Method(value.__func__.__get__(self), self._trace)
        with FakeCopyMode(self._trace.fake_mode):
            value = copy.deepcopy(value)
        if hasattr(value, "_attn_implementation"):  # the others need a GPU, and give the same result
            value._attn_implementation = "sdpa"
        return value

    def __bool__(self) -> bool:
        return bool(self._viewed)

    def _child(self, name: str) -> Any:
        return self.__getattr__(name)

    def _use(self, value: Any) -> None:
        if symbols := [each for each in tree_leaves(value) if type(each) is Symbol]:
            self._trace.create_proxy("call_function", torch.is_tensor, (symbols,), {})

    def finish(self) -> None:
        """Whatever the code put in the module's lists and dicts has been used."""
        for value in [each for name, each in self._copies.items() if name not in _REGISTERS]:
            if type(value) is _TracedView:
                value.finish()
            elif isinstance(value, (list, dict)) and any(type(each) is Symbol for each in tree_leaves(value)):
                self._trace.keeps_state = True
                self._use(value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._trace.create_proxy("call_module", self._path, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace, script, outer = self._trace, self._script, self._trace.path
        trace.path = self._path
        try:
            if script.action == "open":
                return script.forward(self, *args, **kwargs)
            if script.action == "call" or kwargs or len(args) != 1:
                return self.forward(*args, **kwargs)
            return self._call_layer(args[0])
        finally:
            trace.path = outer

    def _call_layer(self, x: Any) -> Any:
        script, trace = self._script, self._trace
        if script.action == "activate":
            before = len(trace.graph.nodes)
            result = script.forward(self, x)
            for node in [*trace.graph.nodes][before:]:
                node.meta[ACTIVATES] = True
            return result
        if script.action == "skip":
            return F.dropout(x, training=False)
        if script.action == "normalise":
            return torch.clone(x)  # all that matters here is that it reads x and makes a new tensor
        shape = self._viewed.weight.shape
        weight = trace.tensor(shape[::-1] if script.transposed else shape)
        product: Any = F.linear(
            x, weight, None if self._viewed.bias is None else trace.tensor(weight.shape[:1])
        )
        product.node.meta[LAYER] = self._path
        return product


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            warnings.simplefilter("ignore")
            with torch.enable_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
                yield
    finally:
        logging.disable(level)


def _run(module: nn.Module, role: Role, trace: Trace, args: Sequence[Any], names: Sequence[str]) -> bool:
    """Whether it reached the end."""
    view = _TracedView(module, Script(role), trace, "")
    try:
        with _unnoticed():
            trace.result = view(*args, **{name: trace.unknown(ARGUMENT) for name in names})
            view.finish()
            trace.graph.output([each.node for each in tree_leaves(trace.result) if type(each) is Symbol])
    except Exception:  # other people's code can object to a symbol in any way
        return False
    return True


def _parameters(module: nn.Module) -> list[inspect.Parameter]:
    return [*inspect.signature(type(module).forward).parameters.values()][1:]


def on_one_tensor(module: nn.Module, shape: Sequence[int]) -> tuple[fx.Node, fx.Node] | None:
    """The input and the result. None unless the module is a pure function, with no branch on its data."""
    trace = Trace()
    x = trace.tensor(shape, name="")
    if not _run(module, Role(type(module), "open"), trace, [x], []):
        return None
    is_pure = type(trace.result) is Symbol and not (trace.asked or trace.keeps_state)
    return (x.node, trace.result.node) if is_pure else None


@dataclass(frozen=True)
class _Route:
    optional: tuple[str, ...] = ()  # the optional arguments that are given
    turns: tuple[bool, ...] = ()
    rank: int = 3


def along_every_branch(module: nn.Module, role: Role) -> list[Trace]:
    """The runs that reach the end: with each optional argument, and with each question's other answer."""
    parameters = _parameters(module)
    required = [each for each in parameters if each.default is each.empty]
    count = sum(each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in required)
    keywords = [each.name for each in required if each.kind is each.KEYWORD_ONLY]
    optional = [each.name for each in parameters if each.default is None]
    choices = [(), *[(name,) for name in optional], (*optional,)]
    routes = [_Route(each) for each in dict.fromkeys(choices)]
    traces: list[Trace] = []
    for _ in range(_MOST_RUNS):
        if not routes:
            break
        route = routes.pop(0)
        trace = Trace(route.turns, route.rank)
        args, names = [trace.unknown(ARGUMENT) for _ in range(count)], [*keywords, *route.optional]
        has_ended = _run(module, role, trace, args, names)
        taken = (*route.turns, *[False] * trace.asked)
        turns = [replace(route, turns=(*taken[:at], True)) for at in range(len(route.turns), trace.asked)]
        if not has_ended:  # most likely, its last answer failed an assertion
            routes += turns[-1:] if traces else turns[::-1]
        elif trace.wanted_rank != route.rank:
            routes.insert(0, replace(route, rank=trace.wanted_rank))
        else:
            routes += [] if traces else turns
            traces.append(trace)
    return traces
