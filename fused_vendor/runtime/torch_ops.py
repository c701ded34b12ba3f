"""Registers each op with torch, for the calls that autograd, autocast or a tracer must see."""

import functools
import hashlib
import sys
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from fused_vendor.build import loader
from fused_vendor.core import aliasing
from fused_vendor.core.checks import DTYPES, redefines_functions
from fused_vendor.core.op import Op, Options, Tensors
from fused_vendor.core.reasons import BackendError
from fused_vendor.core.torch_private import (
    disable_autocast,
    disable_view_tracking,
    function_mode_count,
    is_forward_ad,
    is_profiling,
    is_transforming,
    keep_inductor_from_printing_inputs,
    key_compile_caches_on,
    put_before_dispatcher,
    schema_of,
    share_storage,
)
from fused_vendor.core.traits import Backward, ChecksValues, DeclaresResults, OpWithBackwardKernel, in_torch
from fused_vendor.runtime import observers, plan_cache

NAMESPACE = "fused_vendor"
_PACKAGE = Path(__file__).parents[1]
_is_dynamo = torch.compiler.is_dynamo_compiling
DEFINED: dict[str, Op[Any]] = {}  # by name, the private ops too


def operator_arguments(op: Op[Any], tensors: Tensors, options: Options, *choice: Any) -> tuple[Any, ...]:
    """In the order of the registered operator. `choice` is the back end and the configuration."""
    first, second = len(tensors) - op.trailing[0], len(options) - op.trailing[1]
    return (*tensors[:first], *options[:second], *choice, *tensors[first:], *options[second:])


def own_arguments(op: Op[Any], arguments: tuple[Any, ...]) -> tuple[Tensors, Options, Any, Any]:
    """Undoes `operator_arguments`. torch leaves out the last arguments if they are their defaults."""
    (tensors, options), count = op.trailing, len(op.tensor_names)
    if not (tensors or options):
        return arguments[:count], _options(arguments[count:-2]), arguments[-2], arguments[-1]
    end = count - tensors + len(op.option_schema) - options
    rest = arguments[end + 2 :] + (None,) * (tensors + options)
    own = _options(arguments[count - tensors : end] + rest[tensors : tensors + options])
    return arguments[: count - tensors] + rest[:tensors], own, arguments[end], arguments[end + 1]


def define(op: Op[Any]) -> None:
    DEFINED[op.name] = op
    name = f"{NAMESPACE}::{op.name}"
    marks = {tensor: f"(a{i}!)" for i, tensor in enumerate(op.overwrites)}
    declared = tuple(f"Tensor{marks.get(tensor, '?')} {tensor}" for tensor in op.tensor_names)
    parameters = [*operator_arguments(op, declared, op.option_schema, "str backend", "str? config")]
    required = len(parameters) - sum(op.trailing)
    parameters[required:] = [f"{each}=None" for each in parameters[required:]]
    results = "Tensor" if op.outputs == 1 else f"({', '.join(['Tensor'] * op.outputs)})"
    kept_output = op.kept_output if isinstance(op, OpWithBackwardKernel) else None
    constant_outputs = op.constant_outputs if isinstance(op, DeclaresResults) else ()
    written = [op.tensor_names.index(name) for name in op.overwrites]

    def real(*arguments: Any) -> Any:
        tensors, options, backend, config = own_arguments(op, arguments)
        # A result that autograd took for a view could not be changed in place.
        with disable_autocast(), disable_view_tracking():
            if written and _overlap(tensors, written):
                return _in_order(op, tensors, options, backend)
            return plan_cache.run(op, tensors, options, backend, config)

    def fake(*arguments: Any) -> Any:
        keep_inductor_from_printing_inputs(NAMESPACE)  # every way into Inductor comes by here
        _key_compile_caches(op)
        tensors, options, _, _ = own_arguments(op, arguments)
        arguments = (*tensors, *options)
        op.check(*arguments)
        with _without_autocast(arguments[0]):
            results = fake_results(op, *arguments)
        return torch.empty_like(results) if op.outputs == 1 else tuple(map(torch.empty_like, results))

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        outputs = (output,) if op.outputs == 1 else output
        tensors, ctx.options, ctx.backend, _ = own_arguments(op, inputs)
        ctx.save_for_backward(*tensors, None if kept_output is None else outputs[kept_output])
        ctx.mark_non_differentiable(*[outputs[i] for i in constant_outputs])

    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *tensors, kept = ctx.saved_tensors
        needed = tuple(map(bool, own_arguments(op, ctx.needs_input_grad)[0]))
        found = None
        # Grad mode here means a second derivative, which a backward kernel cannot give.
        if isinstance(op, OpWithBackwardKernel) and not torch.is_grad_enabled():
            found = op.gradients(Backward(tuple(tensors), ctx.options, ctx.backend, kept, grads, needed))
        if found is None:
            found = _gradients(op, tuple(tensors), ctx.options, needed, grads)
        found = [each if need else None for each, need in zip(found, needed, strict=True)]
        ordered = operator_arguments(op, tuple(found), (None,) * len(ctx.options), None, None)
        return ordered[: len(ctx.needs_input_grad)]

    torch.library.define(name, f"({', '.join(parameters)}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
    overload = getattr(getattr(torch.ops, NAMESPACE), op.name).default
    put_before_dispatcher(overload, functools.partial(_with_shortcut, op, overload))
    torch.library.impl(name, "default", real)
    torch.library.register_fake(name, fake)
    if not op.overwrites:
        torch.library.register_autograd(name, backward, setup_context=remember)


def _with_shortcut(op: Op[Any], overload: Any, dispatched: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled graphs call an operator by its overload. torch's dispatcher would take that call into C++ and
    back into Python twice, which costs several launches. So it gets only the calls that it has work to do on.
    """
    if any("[]" in each for each in op.option_schema):  # `own_arguments` must make those hashable
        return dispatched
    count, names = len(op.tensor_names), [each.name for each in schema_of(overload).arguments]
    least, most = len(names) - sum(op.trailing), len(names)
    places = operator_arguments(op, (*range(count),), (*range(count, most - 2),), most - 2, most - 1)
    in_own_order = itemgetter(*map(places.index, range(most)))
    written = [op.tensor_names.index(name) for name in op.overwrites]

    def call(*arguments: Any, **named: Any) -> Any:
        if _is_dynamo():
            return overload(*arguments, **named)
        # Inductor names the arguments that have defaults.
        if named and [*named] == names[len(arguments) :]:
            arguments, named = (*arguments, *named.values()), {}
        if named or not least <= len(arguments) <= most or function_mode_count() or is_profiling():
            return dispatched(*arguments, **named)
        own = in_own_order(arguments + (None,) * (most - len(arguments))) if least < most else arguments
        tensors, binding = own[:count], loader.loaded_binding
        packed = binding.pack(tensors) if binding else None
        if packed is None and observers.inert_subclasses:
            tensors = observers.without_inert_classes(tensors)
            packed = binding.pack(tensors) if binding else None
        if (packed is None and observers.observer_of(tensors)) or (written and _overlap(tensors, written)):
            return dispatched(*arguments)
        with disable_view_tracking():  # as in `real`
            return plan_cache.run(op, tensors, own[count:-2], own[-2], own[-1], None, packed)

    return call


def _overlap(tensors: Tensors, written: list[int]) -> bool:
    """A compiled graph is not traced again when its inputs come to share memory."""
    for at in written:
        for position, other in enumerate(tensors):
            is_shared = other is not None and position != at and share_storage(tensors[at], other)
            if is_shared and aliasing.may_overlap(tensors[at], other):
                return True
    return False


def _in_order(op: Op[Any], tensors: Tensors, options: Options, backend: str) -> Any:
    """The reference reads all before it writes. A kernel does both at once."""
    if backend not in ("auto", "torch"):
        raise ValueError(f"{' and '.join(op.overwrites)} must not overlap another argument on {backend!r}")
    op.check(*tensors, *options)
    return op.reference(*tensors, *options)


@functools.cache
def _digest(source: Path) -> str:
    files = sorted(source.rglob("*.py")) if source.is_dir() else [source] * source.is_file()
    return hashlib.sha256(b"".join(each.read_bytes() for each in files)).hexdigest()


def source_version() -> str:
    """It changes with any of the package's Python, so it can key a cache of compiled graphs."""
    return f"{sys.modules[NAMESPACE].__version__} {_digest(_PACKAGE)}"


def _key_compile_caches(op: Op[Any]) -> None:
    """torch's caches know an op by its name, but hold its backward pass and its results' layouts."""
    key_compile_caches_on(NAMESPACE, source_version())
    if not (module := type(op).__module__).startswith(f"{NAMESPACE}."):  # an op of the user's own
        key_compile_caches_on(
            f"{NAMESPACE}:{module}", _digest(Path(getattr(sys.modules.get(module), "__file__", None) or "-"))
        )


def fake_results(op: Op[Any], *arguments: Any) -> Any:
    """Tensors with the results' shapes, strides and dtypes, for tracers."""
    if not isinstance(op, DeclaresResults):
        return op.reference(*arguments)
    results = [
        torch.empty_permuted(
            [*each.shape],
            [*(each.order or range(len(each.shape)))],
            dtype=each.dtype,
            device=arguments[0].device,
        )
        for each in op.results(*arguments)
    ]
    return results[0] if op.outputs == 1 else results


def _options(values: tuple[Any, ...]) -> Options:
    """torch hands over lists, but options must be hashable."""
    return tuple(tuple(value) if isinstance(value, list) else value for value in values)


def _without_autocast(x: torch.Tensor) -> torch.autocast:
    kind = x.device.type
    return torch.autocast(kind if torch.amp.is_autocast_available(kind) else "cpu", enabled=False)


def _gradients(
    op: Op[Any], tensors: Tensors, options: Options, needed: tuple[bool, ...], grads: tuple[torch.Tensor, ...]
) -> list[torch.Tensor | None]:
    """Differentiates the op in torch, recomputed from the inputs."""
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad(), _without_autocast(tensors[0]):
        # A view each, so that a tensor that was passed twice gets each argument's gradient once.
        inputs = [
            (t.view_as(t) if t.requires_grad else t.detach().requires_grad_()) if need else t
            for t, need in zip(tensors, needed, strict=True)
        ]
        results = (op.reference if higher_order else in_torch(op))(*inputs, *options)
        pairs = zip([results] if op.outputs == 1 else results, grads, strict=True)
        if not (live_pairs := [pair for pair in pairs if pair[0].requires_grad]):
            return [None] * len(tensors)
        live, live_grads = zip(*live_pairs, strict=True)
        wanted = [t for t, need in zip(inputs, needed, strict=True) if need]
        found = iter(
            torch.autograd.grad(live, wanted, live_grads, create_graph=higher_order, allow_unused=True)
        )
    return [next(found) if need else None for need in needed]


def autocast(op: Op[Any], tensors: Tensors) -> Tensors:
    x = tensors[0]
    if not isinstance(x, torch.Tensor) or x.device.type not in ("cuda", "cpu"):
        return tensors
    if not torch.is_autocast_enabled(x.device.type):
        return tensors
    dtype = torch.get_autocast_dtype(x.device.type)

    def cast(name: str, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor) or tensor.dtype not in DTYPES or tensor.dtype == dtype:
            return tensor
        if name in op.autocast_names:
            return tensor.to(dtype)
        return tensor.float() if name in op.autocast_widened else tensor

    return tuple(cast(name, tensor) for name, tensor in zip(op.tensor_names, tensors, strict=True))


def call(op: Op[Any], tensors: Tensors, options: Options, backend: str, config: str | None) -> Any:
    """Runs the registered operator on checked arguments, or plain torch where that operator will not do."""
    may_take_torch = backend in ("auto", "torch")
    # Forward-mode AD and torch.func transforms cannot see through a registered op.
    if not torch.compiler.is_compiling() and (is_forward_ad() or is_transforming()):
        if not may_take_torch:
            raise BackendError(
                "transformed", f"backend {backend!r} cannot run under torch.func or forward-mode AD"
            )
        function = op.reference
    elif may_take_torch and any([redefines_functions(tensor) for tensor in tensors]):
        function = in_torch(op)
    else:
        arguments = operator_arguments(op, tensors, options, backend, config)
        return getattr(getattr(torch.ops, NAMESPACE), op.name)(*arguments)
    if isinstance(op, ChecksValues) and (check_values := op.value_check(options)):
        check_values(*tensors)
    with _without_autocast(tensors[0]):
        return function(*tensors, *options)
