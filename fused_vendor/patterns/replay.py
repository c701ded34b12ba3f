"""Learns from torch what one call does, by running it on fresh fake tensors and watching ATen's calls.

Their schemas say what is written, and the results' storages what is aliased. A call that cannot be run in
this way is opaque: it may do anything.
"""

import contextlib
import functools
import logging
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fused_vendor.core import torch_private
from fused_vendor.core.quantized import Quantized
from fused_vendor.core.torch_private import TorchDispatchMode, schema_of, tree_leaves
from fused_vendor.integrations import read_weight
from fused_vendor.patterns.spellings import name_of, spelling_of
from fused_vendor.patterns.values import VALUE, hint_of, is_reshape, is_tensor, tensors_of
from fused_vendor.runtime.torch_ops import NAMESPACE

_KEY = "fused_vendor_effect"
_PYTHON = ("operator", "_operator", "builtins", "math")
_TRUSTED = ("aten", "prim", "prims", NAMESPACE)
_BOOKKEEPING = ("_log_api_usage_once", "_check", "_assert", "_assert_scalar", "_assert_async")
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Effect:
    """The numbers are positions in the node's `all_input_nodes`."""

    writes: tuple[int, ...] = ()
    aliases: tuple[int, ...] = ()  # the result may share their memory
    is_in_place: bool = False  # it writes its first argument and returns it
    is_needed: bool = False  # even if its result is not: it draws random numbers, or checks something
    changes_layout: bool = False  # of a tensor that it is given
    is_barrier: bool = False  # no call may move across it
    is_opaque: bool = False
    is_random: bool = False


def call(node: Node, values: Callable[[Node], Any]) -> Any:
    """Runs the node on the values that its inputs are given."""
    args, kwargs = map_arg((node.args, node.kwargs), values)
    target: Any = node.target
    if isinstance(target, str):
        target, args = getattr(args[0], target), args[1:]
    return target(*args, **kwargs)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Fake tensors log each error that they raise."""
    logger = logging.getLogger(torch_private.FAKE_TENSOR_LOGGER)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _written(overload: Any, args: Any, kwargs: Any) -> list[Any]:
    parameters = schema_of(overload).arguments
    given = dict(zip([each.name for each in parameters], args, strict=False)) | kwargs
    names = [each.name for each in parameters if each.alias_info and each.alias_info.is_write]
    if given.get("training", True):  # the schemas of the batch norms keep quiet about these
        names += ["running_mean", "running_var"]
    return [each for each in tree_leaves([given.get(name) for name in names]) if each is not None]


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.written: list[torch.Tensor] = []
        self.laid_out_anew: list[torch.Tensor] = []
        self.is_random = False
        self.namespaces: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.written += _written(func, args, kwargs or {})
        self.laid_out_anew += args[:1] if torch.Tag.inplace_view in func.tags else ()
        self.is_random |= torch.Tag.nondeterministic_seeded in func.tags
        self.namespaces.add(func.namespace)
        return func(*args, **kwargs or {})


def _opaque(node: Node, changes_layout: bool = False) -> Effect:
    given = tuple(at for at, each in enumerate(node.all_input_nodes) if tensors_of(each))
    return Effect(given, given, False, True, changes_layout, is_barrier=True, is_opaque=True)


@dataclass(frozen=True)
class _Form:
    """All of a tensor that a call's effect can depend on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def stand_in(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def _example(number: Any) -> Any:
    """Where it depends on data it must not be 0, since an empty tensor is spared many writes."""
    if isinstance(number, torch.SymInt) and not number.node.has_hint():
        return int(number.node.expr.subs(dict.fromkeys(number.node.expr.free_symbols, 2)))
    return number if isinstance(number, float) else hint_of(number)


def _form_of(node: Node) -> Any:
    """With the sizes of the traced call. Symbols would be slow, and could gain guards."""
    value = node.meta[VALUE]
    if is_tensor(node) or isinstance(read_weight(value), Quantized):
        shape, strides = [tuple(map(_example, each)) for each in (value.shape, value.stride())]
        return _Form(shape, strides, value.dtype, value.device)
    if isinstance(value, (tuple, list)) and all(isinstance(each, _NUMBERS) for each in value):
        return tuple(map(_example, value))
    if isinstance(value, _NUMBERS):
        return _example(value)
    raise TypeError("a subclass, or any other object, has its own idea of each call")


@functools.cache
def _fake_mode() -> Any:
    return torch_private.FakeTensorMode(
        shape_env=ShapeEnv(), allow_fallback_kernels=False, allow_non_fake_inputs=True
    )


def _autocast_for(node: Node) -> Any:
    """Operands of several dtypes may be there because the call ran under autocast."""
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]
    narrow = [each for each in tensors if each.dtype in (torch.float16, torch.bfloat16)]
    if narrow and len({each.dtype for each in tensors if each.is_floating_point()}) > 1:
        return torch.autocast(narrow[0].device.type, narrow[0].dtype)
    return torch_private.disable_autocast()


def _replayed(node: Node, forms: dict[Node, Any]) -> Effect:
    """Outside inference mode, composite calls fall apart into those whose schemas are exact."""
    watcher, given, result, has_run = _Watcher(), {}, None, False
    with (
        contextlib.suppress(Exception),
        quietly(),
        torch.inference_mode(False),
        torch.no_grad(),
        _autocast_for(node),
        _fake_mode(),
    ):
        given = {each: form.stand_in() if type(form) is _Form else form for each, form in forms.items()}
        with watcher:
            result, has_run = call(node, given.__getitem__), True
    tensors = {at: each for at, each in enumerate(given.values()) if isinstance(each, torch.Tensor)}
    changed = {*map(id, watcher.laid_out_anew)}
    changes_layout = any(id(each) in changed or each.requires_grad for each in tensors.values())
    if changes_layout or not has_run or not (name_of(node) or watcher.namespaces <= {*_TRUSTED}):
        return _opaque(node, changes_layout)

    def sharing(others: list[Any]) -> tuple[int, ...]:
        storages = {each.untyped_storage() for each in others if isinstance(each, torch.Tensor)}
        return tuple(at for at, each in tensors.items() if each.untyped_storage() in storages)

    writes = sharing(watcher.written)
    # Whether a reshape copies depends on strides, which a rewrite may change.
    aliases = sharing([*tree_leaves(result), tensors.get(0) if is_reshape(node) else None])
    is_in_place = 0 in writes and result is tensors[0] and node.args[:1] == (node.all_input_nodes[0],)
    return Effect(writes, aliases, is_in_place, is_needed=watcher.is_random, is_random=watcher.is_random)


_REPLAYED: dict[tuple[Any, str], Effect] = {}  # a model's layers repeat their calls
_MOST_REMEMBERED = 4096


def _learned(node: Node) -> Effect:
    target: Any = node.target
    inputs, value = node.all_input_nodes, node.meta.get(VALUE)
    home = "torch" if node.op == "call_method" else str(getattr(target, "__module__", "")).split(".")[0]
    if (overload := getattr(target, "default", target)) and getattr(overload, "namespace", "") == NAMESPACE:
        written = _written(overload, node.args, node.kwargs)
        return Effect(tuple(at for at, each in enumerate(inputs) if each in written))
    is_foreign = home not in ("torch", *_PYTHON) and not spelling_of(node)
    if is_foreign or node.op == "call_module" or getattr(target, "namespace", "") == "higher_order":
        return _opaque(node)
    if getattr(target, "__name__", "") in _BOOKKEEPING:
        return Effect(is_needed=True)
    if target is getattr or (target is operator.getitem and not is_tensor(node.args[0])):
        is_part = target is getattr or not isinstance(inputs[0].meta.get(VALUE), torch.Tensor)
        return Effect(aliases=(0,) if tensors_of(node) else ()) if is_part else _opaque(node)
    if not tensors_of(node) and spelling_of(node) != "setitem":
        is_given_tensors = any(map(tensors_of, inputs))
        # Several numbers are an answer too, such as a shape or a GPU's capability.
        answers = value if isinstance(value, tuple) and value else (value,)
        is_answer = isinstance(value, torch.Size) or all(isinstance(each, _NUMBERS) for each in answers)
        if is_answer or (home in _PYTHON and not is_given_tensors):
            return Effect() if spelling_of(node) or not is_given_tensors else _opaque(node)
        if not (spelling_of(node) and isinstance(value, (tuple, list))):
            # Entering autocast, no_grad or another stream gives no value. Running it would do so here.
            return _opaque(node) if is_given_tensors else Effect(is_needed=True, is_barrier=True)
    forms = {each: _form_of(each) for each in inputs}
    key = target, repr(map_arg((node.args, node.kwargs), lambda each: (inputs.index(each), forms[each])))
    if key not in _REPLAYED:
        if len(_REPLAYED) >= _MOST_REMEMBERED:
            _REPLAYED.clear()
        _REPLAYED[key] = _replayed(node, forms)
    return _REPLAYED[key]


def effect_of(node: Node) -> Effect:
    if not node.op.startswith("call_"):
        return Effect(is_needed=True)
    count = len(node.all_input_nodes)  # a rewrite may have given it other inputs
    if node.meta.get(_KEY, (None,))[0] != count:
        try:
            node.meta[_KEY] = count, _learned(node)
        except (KeyError, TypeError):  # an input has no value, or one that nothing can stand in for
            node.meta[_KEY] = count, _opaque(node)
    return node.meta[_KEY][1]
