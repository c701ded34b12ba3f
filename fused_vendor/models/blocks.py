"""Runs a block through a trace of its own `forward`, in which the patterns have put our ops."""

import functools
import warnings
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from fused_vendor.core.torch_private import (
    assume_constant_result,
    dispatch_mode_count,
    function_mode_count,
    has_function_mode,
    has_global_hooks,
    is_forward_ad,
    is_fx_tracing,
    is_jit_tracing,
    is_transforming,
)
from fused_vendor.integrations.transformers import caches
from fused_vendor.models import graphs, patching, survey
from fused_vendor.models.findings import Findings
from fused_vendor.models.patching import Forward, Fusion
from fused_vendor.models.traces import Trace, Traces
from fused_vendor.policy.rewrites import is_in_place_to_gain

_is_dynamo, _is_exporting = torch.compiler.is_dynamo_compiling, torch.compiler.is_exporting
_is_grad_enabled = torch.is_grad_enabled


class _Unfused(NamedTuple):
    """In the place of a result: the block's own code must run."""

    fault: str = ""  # what a trace has raised
    spoiled: Trace | None = None  # that trace, unless another call may fare better


_UNFUSED = _Unfused()


@assume_constant_result
def is_for_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


def wants_plain_calls() -> bool:
    """These tracers and transforms cannot see through our ops."""
    if _is_exporting() and is_for_onnx():
        return True
    return not _is_dynamo() and (is_jit_tracing() or is_fx_tracing() or is_transforming() or is_forward_ad())


def _is_watched() -> bool:
    """These would see, and might change, the calls that a trace leaves out."""
    return has_global_hooks() or (has_function_mode() and not _is_exporting())


def _main_weight(block: nn.Module) -> tuple[tuple[str, ...], str]:
    """The largest one's module and name. A norm, a router or a table may be in float32 where it is not."""
    largest, most = "", -1
    for name, each in block.named_parameters():
        size = each.numel() if type(each) is nn.Parameter else 0
        if size > most:
            largest, most = name, size
    *path, name = largest.split(".")
    return (*path,), name


class BlockFusion(Fusion):
    excluded: tuple[str, ...] = ()  # paths inside the block
    weight: Any = None  # as `_main_weight` gives it
    numbered: tuple[str, ...] | None = None

    def __init__(self, forced: bool, excluded: tuple[str, ...]) -> None:
        self.forced, self.excluded = forced, excluded

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"excluded": self.excluded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.excluded = (*state["role"].excluded(),) if "role" in state else state.get("excluded", ())

    @functools.cached_property
    def findings(self) -> Findings:
        return Findings()

    @functools.cached_property
    def traces(self) -> Traces:
        return Traces(self.forced, self.excluded, self.findings)

    @functools.cached_property
    def parts(self) -> dict[Hashable, "BlockFusion"]:
        return {}

    @functools.cached_property
    def taken_apart(self) -> weakref.WeakSet[nn.Module]:
        return weakref.WeakSet()

    def traceable(self, cls: Any) -> Forward:
        """What is traced in the place of `cls.forward`."""
        return cls.forward

    def learn_paths(self, block: nn.Module) -> None:
        numbered = caches.numbered_part(block)
        self.numbered = None if numbered is None else (*filter(None, numbered.split(".")),)
        self.weight = _main_weight(block)

    def may_gain(self, block: nn.Module, args: tuple[Any, ...]) -> bool:
        """A model that gains nothing pays only for this. With no weight to judge by, the input will do."""
        if self.forced:
            return True
        path, name = _main_weight(block) if _is_dynamo() else self.weight
        parameters: Any = getattr(survey.member(block, path), "_parameters", ())
        weight = parameters[name] if name in parameters else args[0] if args else None
        if not isinstance(weight, torch.Tensor):
            return True
        return is_in_place_to_gain(weight) and not (weight.requires_grad and _is_grad_enabled())

    def _run_trace(self, function: Forward, block: nn.Module, args: Any, kwargs: Any) -> Any:
        arguments = {"function": function, "module": block, "args": args, "kwargs": kwargs}
        if dispatch_mode_count() or function_mode_count():
            from fused_vendor.core.dynamo_private.capture import unobserved

            with unobserved():
                trace = self.traces.find(arguments)
            if trace and trace.assumes_the_cpu and function_mode_count() and not _is_exporting():
                return _UNFUSED
        else:
            trace = self.traces.find(arguments)
        if trace is None:
            self.fuse_parts(block)
        elif run := trace.run:
            try:
                return run(function, block, args, kwargs)
            except Exception as error:
                if not trace.can_start_again:
                    raise
                # The block's own code then raises in its own place and words.
                return _Unfused(repr(error), None if isinstance(error, torch.OutOfMemoryError) else trace)
        return _UNFUSED

    def _run(self, function: Forward, block: nn.Module, args: Any, kwargs: Any) -> Any:
        part = None if self.numbered is None else survey.member(block, self.numbered)
        if part is None or type(index := part.__dict__.get(caches.INDEX)) is not int:
            return self._run_trace(function, block, args, kwargs)
        if (wrapped := caches.wrap((*args, *kwargs.values()), index)) is None:
            self.fuse_parts(block)
            return _UNFUSED
        try:
            return self._run_trace(function, block, args, kwargs)
        finally:
            caches.unwrap(wrapped)

    def _after_a_fault(self, unfused: _Unfused, cls: Any) -> None:
        """The block's own code has taken a call that its trace could not."""
        self.findings.failure = reason = f"its fused code raised {unfused.fault}"
        if unfused.spoiled:
            unfused.spoiled.run = None
        warnings.warn(f"fused_vendor ran {cls.__name__}'s own code: {reason}", RuntimeWarning, stacklevel=2)

    def _inside_a_trace(self, cls: Any, block: nn.Module, args: Any, kwargs: Any) -> Any:
        if (first := graphs.calls_so_far()) < 0:
            return self.traceable(cls)(block, *args, **kwargs)
        if not self.may_gain(block, args) or wants_plain_calls():
            return cls.forward(block, *args, **kwargs)
        result = self.traceable(cls)(block, *args, **kwargs)
        graphs.mark_calls(first, self.forced, self.excluded)
        return result

    def replacement(self, cls: Any) -> Forward:
        def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # A wrapper may hold this method after `restore`.
            if not block.training and hasattr(type(block), "_fusion"):
                if _is_dynamo():
                    return self._inside_a_trace(cls, block, args, kwargs)
                if self.weight is None:
                    self.learn_paths(block)
                if self.may_gain(block, args) and not (_is_watched() or wants_plain_calls()):
                    result = self._run(self.traceable(cls), block, args, kwargs)
                    if type(result) is _Unfused:
                        unfused, result = result, cls.forward(block, *args, **kwargs)
                        if unfused.fault:
                            self._after_a_fault(unfused, cls)
                    return result
            return cls.forward(block, *args, **kwargs)

        return forward

    def fuse_parts(self, block: nn.Module) -> None:
        """Where it cannot run whole, the blocks inside it try alone. A bare product would gain too little."""
        if block in self.taken_apart:
            return
        self.taken_apart.add(block)
        for path, part in survey.blocks_in(block, self.excluded):
            if not (patching.fusion_of(part) or isinstance(part, nn.Linear)):
                excluded, key = survey.below(path, self.excluded), (path, survey.kind_of(part))
                fusion = self.parts.setdefault(key, BlockFusion(self.forced, excluded))
                self.findings.inner[path] = fusion.findings
                patching.patch(part, fusion)


class Role:
    """In a pickle of release 0.1.0: what a block did in the place of each of its modules."""

    cls: type
    action: str
    children: tuple[tuple[str, "Role"], ...]

    def excluded(self, path: str = "") -> Iterator[str]:
        """It called no plain linear layer and no norm in this way unless that was excluded."""
        if self.action == "call" and self.cls in (nn.Linear, nn.LayerNorm, nn.RMSNorm):
            yield path
        for name, child in self.children:
            yield from child.excluded(survey.joined(path, name))
