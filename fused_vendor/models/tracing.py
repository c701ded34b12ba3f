"""Runs a module's `forward` with no data, along each of its branches, to get graphs that show what it does.

It runs on a view, as a fused block will, and that view keeps the module itself from being changed.
"""

import copy
import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fused_vendor.core.torch_private import FakeCopyMode, tree_leaves
from fused_vendor.models import bytecode
from fused_vendor.models.blocks import CALL, Impostor, Role, Script
from fused_vendor.models.isolation import Snapshot, leaving_no_garbage, unnoticed
from fused_vendor.models.symbols import DTYPE, Recorder, Symbol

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
        self.keeps_state = self.sees_through = False
        self.introspecting: set[str] = (
            set()
        )  # the paths of modules that ask for a class or a signature, or use ==


class _Method:
    def __init__(self, bound: Any, trace: Trace) -> None:
        self._bound, self._trace = bound, trace

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._bound(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        self._trace.introspecting.add(self._trace.path)
        return inspect.signature(self._bound)


class _TracedView(Impostor):
    def __init__(self, module: nn.Module, script: Script, trace: Trace, path: str) -> None:
        vars(self).update(_viewed=module, _script=script, _trace=trace, _path=path, _copies={})
        self._copies["training"] = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if not bytecode.is_reading_a_class_name(sys._getframe(1)):
            self._trace.introspecting.add(self._trace.path)
        return type(self._viewed)

    def __eq__(self, other: Any) -> bool:
        self._trace.introspecting.add(self._trace.path)
        return Impostor.__eq__(self, other)

    def __hash__(self) -> int:
        self._trace.introspecting.add(self._trace.path)
        return Impostor.__hash__(self)

    def __setattr__(self, name: str, value: Any) -> None:
        self._copies[name], self._trace.keeps_state = value, True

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
            self._read_code(name)
            return _Method(value.__func__.__get__(self), self._trace)
        with FakeCopyMode(self._trace.fake_mode):
            value = copy.deepcopy(value)
        if hasattr(value, "_attn_implementation"):  # the others need a GPU, and give the same result
            value._attn_implementation = "sdpa"
        return value

    def _read_code(self, method: str) -> None:
        self._trace.sees_through |= bytecode.sees_through_stand_ins(type(self._viewed), method)

    def __bool__(self) -> bool:
        return bool(self._viewed)

    def _child(self, name: str) -> Any:
        return self.__getattr__(name)

    def _part(self, index: slice) -> Any:
        return _TracedView(self._viewed[index], CALL, self._trace, self._path)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._trace.create_proxy("call_module", self._path, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace, script, outer = self._trace, self._script, self._trace.path
        trace.path = self._path
        try:
            if script.action == "open":
                self._read_code("forward")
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


def _run(view: _TracedView, snapshot: Snapshot, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it reached the end."""
    trace = view._trace
    try:
        with unnoticed(snapshot):
            with leaving_no_garbage():
                trace.result = view(*args, **kwargs)
            returned = [each.node for each in tree_leaves(trace.result) if type(each) is Symbol]
            # A value that outlives the run was stored somewhere, or is in a result that pytree cannot open.
            survivors = [each.node for each in trace.survivors() if each.node.op != "placeholder"]
            if kept := [each for each in survivors if each not in returned]:
                trace.keeps_state = True
                trace.create_node("call_function", torch.is_tensor, (kept,), {})
            trace.graph.output(returned)
    except Exception:  # other people's code can object to a symbol in any way
        return False
    return True


def _parameters(module: nn.Module) -> list[inspect.Parameter]:
    return [*inspect.signature(type(module).forward).parameters.values()][1:]


def on_one_tensor(
    module: nn.Module, shape: Sequence[int], dtype: torch.dtype = DTYPE
) -> tuple[fx.Node, fx.Node] | None:
    """The input and the result. None unless the module is a pure function, with no branch on its data."""
    trace = Trace((), len(shape), dtype)
    x = trace.tensor(shape, name="")
    if not _run(
        _TracedView(module, Script(Role(type(module), "open")), trace, ""), Snapshot(module), [x], {}
    ):
        return None
    is_pure = type(trace.result) is Symbol and not (trace.asked or trace.keeps_state)
    return (x.node, trace.result.node) if is_pure else None


@dataclass(frozen=True)
class _Route:
    optional: tuple[str, ...] = ()  # the optional arguments that are given, or turned over if they are flags
    turns: tuple[bool, ...] = ()
    rank: int = 3


def along_every_branch(module: nn.Module, role: Role) -> list[Trace]:
    """The runs that reach the end: with each optional argument, and with each question's other answer."""
    parameters = _parameters(module)
    required = [each for each in parameters if each.default is each.empty]
    count = sum(each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in required)
    keywords = [each.name for each in required if each.kind is each.KEYWORD_ONLY]
    optional = [each.name for each in parameters if each.default is None]
    flags = {each.name: not each.default for each in parameters if isinstance(each.default, bool)}
    is_open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters)
    extras = bytecode.possible_keywords(type(module)) if is_open_ended else []
    choices = [(), *[(name,) for name in (*optional, *flags, *extras)], (*optional,), (*optional, *flags)]
    script, snapshot = Script(role), Snapshot(module)
    routes = [_Route(each) for each in dict.fromkeys(choices)]
    traces: list[Trace] = []
    for _ in range(_MOST_RUNS):
        if not routes:
            break
        route = routes.pop(0)
        trace = Trace(route.turns, route.rank)
        args = [trace.unknown(ARGUMENT) for _ in range(count)]
        kwargs = {name: flags.get(name, trace.unknown(ARGUMENT)) for name in (*keywords, *route.optional)}
        has_ended = _run(_TracedView(module, script, trace, ""), snapshot, args, kwargs)
        if trace.is_too_long():  # the other routes would be as slow
            break
        taken = (*route.turns, *[False] * trace.asked)
        turns = [replace(route, turns=(*taken[:at], True)) for at in range(len(route.turns), trace.asked)]
        if not has_ended:  # most likely, its last answer failed an assertion
            routes += turns[-1:] if traces else turns[::-1]
        elif trace.wanted_rank != route.rank:
            routes.insert(0, replace(route, rank=trace.wanted_rank))
        else:
            # An optional argument may bring questions of its own.
            routes += turns if not traces or (not route.turns and trace.asked > traces[0].asked) else []
            traces.append(trace)
    return traces
