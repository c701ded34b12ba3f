"""Stand-ins for a module's arguments, which write what is done to them into a graph that `patterns` can read.

`optimize` is given no inputs, so most values have no known shape, and answer any question with another such
value. A linear layer's result gets a made-up shape, which is enough to see the steps that follow it.
"""

import functools
import operator
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from fused_vendor.core.torch_private import FakeTensorMode
from fused_vendor.patterns.editor import evaluate
from fused_vendor.patterns.spellings import argument, both_orders, name_of
from fused_vendor.patterns.values import VALUE, is_tensor, value_of

DTYPE = torch.bfloat16
# Keys of a node's `meta`.
EXACT, PATH, HAS_GRAD, INSPECTED = "has_its_real_shape", "path", "has_grad", "type_was_inspected"
_ROWS = (2, 3, 5, 7)
_MOST_NODES = 2000


class Recorder(fx.proxy.GraphAppendingTracer):
    """Records one run. A question about a value is answered so that a check of shapes would pass.

    `turns` says, for the first questions, whether to give the other answer.
    """

    def __init__(self, turns: Sequence[bool] = (), rank: int = 3, dtype: torch.dtype = DTYPE) -> None:
        super().__init__(fx.Graph())
        self.fake_mode = FakeTensorMode()
        self.turns, self.asked = turns, 0
        self.rank = self.wanted_rank = rank
        self.dtype = dtype  # of every floating-point tensor that the module is given or holds
        self.path = ""  # of the module that is running
        self._symbols: list[weakref.ref[Symbol]] = []

    def survivors(self) -> list["Symbol"]:
        """Those that something still refers to."""
        return [symbol for each in self._symbols if (symbol := each()) is not None]

    def is_too_long(self) -> bool:
        return len(self.graph.nodes) > _MOST_NODES

    def unknown(self, source: str = "unknown") -> "Symbol":
        return self.proxy(self.create_node("placeholder", source, (), {}))

    def tensor(self, shape: Sequence[int], dtype: torch.dtype = DTYPE, name: str = "constant") -> "Symbol":
        node = self.create_node("placeholder", "tensor", (), {})
        self._suppose(node, shape, None if dtype.is_floating_point else dtype)
        node.meta.update({EXACT: True, "name": name})
        return self.proxy(node)

    def proxy(self, node: fx.Node) -> "Symbol":
        self._symbols.append(weakref.ref(symbol := Symbol(node, self)))
        return symbol

    def create_arg(self, a: Any) -> Any:
        if type(a) is Symbol:
            return a.node
        if isinstance(a, Tensor):
            return self.tensor(a.shape, a.dtype).node
        try:
            return super().create_arg(a.item() if isinstance(a, np.generic) else a)
        except NotImplementedError:
            return self.unknown().node

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> fx.Node:
        if self.is_too_long():
            raise RuntimeError("it makes too many calls")
        node = self.graph.create_node(kind, target, args, kwargs, name="value")
        node.meta.update({PATH: self.path, HAS_GRAD: torch.is_grad_enabled()})
        if name := name_of(node):
            self._guess_operands(node, name)
            self._find_value(node, name)
        return node

    def _suppose(self, node: fx.Node, shape: Sequence[int], dtype: torch.dtype | None = None) -> None:
        with self.fake_mode:
            node.meta[VALUE] = torch.empty(shape, dtype=dtype or self.dtype, device="cpu")

    def _guess_operands(self, node: fx.Node, name: str) -> None:
        """The guesses only say what to try. A Deferred checks the real tensors on every call."""
        if name == "linear" and is_tensor(weight := argument(node, "weight")):
            x, width = argument(node), value_of(weight).shape[-1]
            if isinstance(x, fx.Node) and not (is_tensor(x) and value_of(x).shape[-1:] == (width,)):
                self._suppose(x, (*_ROWS[: self.rank - 1], width))
        for known, other in both_orders(node) if name in ("add", "mul") else ():
            is_open = isinstance(other, fx.Node) and VALUE not in other.meta
            if is_open and is_tensor(known) and not known.meta.get(EXACT):
                self._suppose(other, value_of(known).shape)

    def _find_value(self, node: fx.Node, name: str) -> None:
        if not all(VALUE in each.meta for each in node.all_input_nodes):
            return
        try:
            with self.fake_mode:
                node.meta[VALUE] = evaluate(node, value_of)
            node.meta[EXACT] = all(each.meta.get(EXACT) for each in node.all_input_nodes)
        except Exception:  # a made-up shape can be wrong in any way
            if name == "permute":
                self.wanted_rank = 4

    def to_bool(self, obj: fx.Proxy) -> bool:
        self.asked += 1
        self.create_node("call_function", operator.truth, (obj.node,), {})
        is_turned = self.asked <= len(self.turns) and self.turns[self.asked - 1]
        return (obj.node.target is operator.eq) != is_turned

    def iter(self, obj: Any) -> Iterator[Any]:
        """fx itself sees the length of `a, b, c = value`. This is for the rest, such as `*shape`."""
        return iter([obj[0], obj[1]])

    def keys(self, obj: fx.Proxy) -> Any:
        return []


class Symbol(fx.Proxy):
    tracer: Recorder

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        node, recorder = self.node, self.tracer
        if name in ("dtype", "device"):
            return getattr(value_of(node) if is_tensor(node) else torch.empty(0, dtype=recorder.dtype), name)
        if name in ("shape", "ndim", "size", "dim"):  # these read no element, so they are no use of the value
            if is_tensor(node) and node.meta.get(EXACT):
                return getattr(value_of(node), name)
            return recorder.unknown() if name in ("shape", "ndim") else lambda *_, **__: recorder.unknown()
        if callable(getattr(Tensor, name, None)) and name not in ("indices", "values"):  # as of `topk`
            return lambda *args, **kwargs: recorder.create_proxy("call_method", name, (self, *args), kwargs)
        return recorder.create_proxy("call_function", getattr, (self, name), {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A Deferred is no Tensor, so code that asks for a value's type must get a real one."""
        caller = sys._getframe(1)
        package = caller.f_globals.get("__name__", "")
        is_ours = package.startswith(("fused_vendor.", "torch.fx.", "torch.overrides"))
        if package == "torch.autograd.function" or ("isinstance" in caller.f_code.co_names and not is_ours):
            self.node.meta[INSPECTED] = True
        return Symbol

    def __len__(self) -> int:
        return self.tracer.rank

    def __index__(self) -> int:
        return 2

    def __float__(self) -> float:
        return 2.0

    def __contains__(self, item: Any) -> bool:
        return self.tracer.to_bool(self)

    def _record(self, name: str, *others: Any) -> Any:
        return self.tracer.create_proxy("call_function", getattr(operator, name), (self, *others), {})

    __iadd__, __isub__, __imul__, __itruediv__, __setitem__ = (
        functools.partialmethod(_record, "iadd"),
        functools.partialmethod(_record, "isub"),
        functools.partialmethod(_record, "imul"),
        functools.partialmethod(_record, "itruediv"),
        functools.partialmethod(_record, "setitem"),
    )
