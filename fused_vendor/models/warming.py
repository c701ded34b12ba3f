"""Builds, ahead of any request, the kernels that a model's calls can need at other sizes."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor import build
from fused_vendor.backends import KERNEL_BACKENDS
from fused_vendor.core.device import DeviceFacts, facts_of
from fused_vendor.core.families import BUCKETS, FamiliesByRows
from fused_vendor.core.op import Op, Options, Tensors, rewritten
from fused_vendor.core.reasons import BackendError
from fused_vendor.core.traits import ChainedOp, stages_of
from fused_vendor.ops.attention import ATTENTION
from fused_vendor.runtime import plan_cache
from fused_vendor.runtime.plan_cache import Call
from fused_vendor.runtime.planning import rewrites_of, stage_configs
from fused_vendor.runtime.selection import Choice, choose_auto, choose_named

# Beyond these, no back end's choice of kernel changes.
_LENGTHS = sorted({*range(1, 18), *[each + step for each in BUCKETS if each <= 2**16 for step in (0, 1)]})


def _on_meta(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """With another shape, but the same order of dimensions, gaps between them and alignment."""
    strides, old, new = [0] * tensor.dim(), 1, 1
    for dim in sorted(range(tensor.dim()), key=lambda dim: (tensor.stride(dim), -dim)):
        if stride := tensor.stride(dim):
            strides[dim] = new * stride // old if stride % old == 0 else max(1, new + stride - old)
            old, new = stride * max(1, tensor.shape[dim]), strides[dim] * max(1, shape[dim])
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    return torch.empty(new + offset, dtype=tensor.dtype, device="meta").as_strided(shape, strides, offset)


def _leading_sizes(leading: Sequence[int]) -> set[tuple[int, ...]]:
    """Any dimension may be the batch or the length, and one of size 1 gives a layout of its own."""
    found = {(*leading,)}
    for others in itertools.product(*[{1, max(2, size)} for size in leading]):
        lengths = _LENGTHS if others.count(1) == len(others) else (1, 2, 17)
        found |= {
            (*others[:dim], length, *others[dim + 1 :]) for dim in range(len(others)) for length in lengths
        }
    return found


def _on_every_cache(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Iterator[Tensors]:
    """A decode step's kernel depends on how many keys there are, and on what divides that number."""
    lengths = {*_LENGTHS[1:], *[2**power + 2**step for power in range(5, 16) for step in range(7)]}
    for batch, keys in itertools.product((1, 2, 8, 32, 128, 512), lengths):
        keyed = [_on_meta(each, (batch, each.shape[1], keys, each.shape[3])) for each in (k, v)]
        masks = [None] if mask is None else [_on_meta(mask, (batch, *mask.shape[1:3], keys))]
        yield _on_meta(q, (batch, *q.shape[1:])), *keyed, *masks


def _at_every_size(op: Op[Any], tensors: Tensors) -> Iterator[Tensors]:
    is_attention = op is ATTENTION and all(each is None or each.dim() == 4 for each in tensors[:4])
    if is_attention and tensors[0].shape[2] == 1:
        yield from ((*each, *tensors[4:]) for each in _on_every_cache(*tensors[:4]))
    leading, by_rows = tensors[0].shape[:-1], op.row_tensors if isinstance(op, FamiliesByRows) else ()

    def resized(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
        own = tensor.shape[:-1]
        triples = zip(own, leading[len(leading) - len(own) :], sizes[len(sizes) - len(own) :], strict=True)
        return _on_meta(
            tensor, [*[new if size == old else size for size, old, new in triples], *tensor.shape[-1:]]
        )

    for sizes in _leading_sizes(leading) if by_rows else [leading]:
        yield tuple(
            resized(each, sizes) if i in by_rows and each is not None else each
            for i, each in enumerate(tensors)
        )


def _problem_of(op: Op[Any], tensors: Tensors, options: Options, device: DeviceFacts) -> Any:
    return op.describe(device, rewritten(tensors, rewrites_of(op, tensors, options)), options)


def _choices(call: Call, device: DeviceFacts) -> Iterator[tuple[Any, Choice]]:
    """What each stage of the call would run on, and its problem, at every size."""
    op, tensors, options, backend, config = call
    for resized in _at_every_size(op, tensors) if backend != "torch" else ():
        if 0 in op.result_shape(*resized, *options):
            continue
        problem = _problem_of(op, resized, options, device)
        stages = stages_of(op, problem)
        for (stage_op, stage), pinned in zip(stages, stage_configs(config, len(stages)), strict=True):
            try:
                outcomes = (
                    choose_auto(stage_op, stage)
                    if backend == "auto"
                    else [("", choose_named(stage_op, stage, backend, pinned))]
                )
            except BackendError:
                continue
            yield from itertools.islice(
                ((stage, each) for _, each in outcomes if isinstance(each, Choice)), 1
            )


def rehearse(model: Callable[..., Any], *args: Any, **kwargs: Any) -> list[tuple[Call, torch.device]]:
    """Runs the model with our ops as plain torch, and gives each distinct call, with its tensors on meta."""
    calls: dict[Any, tuple[Call, torch.device]] = {}

    def note(call: Call) -> None:
        op, tensors, *rest = call
        copies = tuple(None if each is None else _on_meta(each, each.shape) for each in tensors)
        layouts = [
            each if each is None else (each.shape, each.stride(), each.dtype, each.storage_offset())
            for each in copies
        ]
        calls[(op, tensors[0].device, *rest, *layouts)] = (op, copies, *rest), tensors[0].device  # type: ignore[assignment]

    plan_cache.rehearsals[threading.get_ident()] = note
    try:
        with torch.no_grad():
            model(*args, **kwargs)
    finally:
        del plan_cache.rehearsals[threading.get_ident()]
    return [*calls.values()]


def needs(call: Call, device: DeviceFacts) -> tuple[set[build.BuildSpec], list[tuple[Any, Choice]]]:
    """The C++ libraries, and the choices whose kernels are compiled when they are prepared."""
    specs: set[build.BuildSpec] = set()
    others = []
    for problem, choice in _choices(call, device):
        implementation = choice.implementation
        if not (own := implementation.builds(problem, choice.config)):
            others.append((problem, choice))
        elif not specs.issuperset(own):
            # A cost model may take any tile between two of our sizes.
            is_free = call[4] is None and KERNEL_BACKENDS[implementation.backend].builds_every_config
            configs = implementation.configs(problem) if is_free else ()
            specs.update(own, *[implementation.builds(problem, each) for each in configs])
    op, tensors, options, _, _ = call
    if specs and isinstance(op, ChainedOp) and not build.missing_tool():  # a wheel does without these
        specs.update(op.builds_as_one(_problem_of(op, tensors, options, device)))
    return specs, others


def _build(calls: Sequence[tuple[Call, torch.device]]) -> None:
    from tqdm import tqdm

    needed = [needs(call, facts_of(device)) for call, device in calls]
    specs = sorted({spec for each, _ in needed for spec in each}, key=repr)
    others = [choice for _, each in needed for choice in each]
    try:
        build.ensure([build.BINDING, *specs] if specs else [])
        for problem, choice in tqdm(others, "fused_vendor: compiling Triton kernels", delay=1):
            choice.implementation.prepare(problem, choice.config)
    except build.BuildError as error:
        raise BackendError(error.reason, f"warm_up could not build a kernel: {error}") from error


def warm_up(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Calls `model(*args, **kwargs)` once, and builds all that its fused ops can need at any row count."""
    if not callable(model):
        raise TypeError(f"model must be callable, got {type(model).__name__}")
    _build(rehearse(model, *args, **kwargs))


@contextlib.contextmanager
def building_ahead(seen: set[Hashable]) -> Iterator[None]:
    """Inside, the first call of a kind builds what that kind can need at any row count, and then runs.

    It is for an engine that makes its own first calls, and measures them. `seen` gains the kinds.
    """

    def see(call: Call) -> None:
        op, tensors, *rest = call
        if not isinstance(op, FamiliesByRows):
            return
        forms = [
            each
            if each is None
            else (each.dim(), each.dtype, each.shape[-1 if at in op.row_tensors else 0 :])
            for at, each in enumerate(tensors)
        ]
        if (kind := (op, *rest, *forms)) not in seen:
            seen.add(kind)
            copies = tuple(None if each is None else _on_meta(each, each.shape) for each in tensors)
            _build([((op, copies, *rest), tensors[0].device)])  # type: ignore[list-item]

    plan_cache.before_planning[threading.get_ident()] = see
    try:
        yield
    finally:
        del plan_cache.before_planning[threading.get_ident()]
