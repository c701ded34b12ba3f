"""Puts the fused ops into a model that was written without them. See docs/models.md."""

import fnmatch
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from fused_vendor.models import kinds, obstacles, patching
from fused_vendor.models.blocks import BlockFusion, Role
from fused_vendor.models.encoder_layer import EncoderLayerFusion
from fused_vendor.models.epilogues import NOTHING_FOLLOWS
from fused_vendor.models.experts import ExpertsFusion
from fused_vendor.models.guards import gains_from_fusing
from fused_vendor.models.layers import LinearFusion, NormFusion, PatchFusion
from fused_vendor.models.recognition import Recogniser
from fused_vendor.models.report import OptimizeReport, Weights
from fused_vendor.models.warming import warm_up

__all__ = ["OptimizeReport", "optimize", "restore", "warm_up"]

# They are plain records, so `torch.load(weights_only=True)` may make them.
_RECORDS = (Role, BlockFusion, EncoderLayerFusion, ExpertsFusion, LinearFusion, NormFusion, PatchFusion)
torch.serialization.add_safe_globals([patching.new_instance, *_RECORDS])


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _excluded(model: nn.Module, exclude: str | Iterable[str]) -> set[nn.Module]:
    patterns = [*exclude] if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
    modules, found = dict(model.named_modules(remove_duplicate=False)), set[nn.Module]()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"exclude must hold patterns of module names, got {type(pattern).__name__}")
        if not (names := fnmatch.filter(modules, pattern)):
            longer = f"; {f'*.{pattern}'!r} would" * bool(fnmatch.filter(modules, f"*.{pattern}"))
            raise ValueError(f"exclude has {pattern!r}, which matches no module's whole name{longer}")
        found.update(each for name in names for each in modules[name].modules())
    return found


def _walk(
    module: nn.Module, name: str, ends: set[nn.Module], seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module]]:
    if module not in seen:
        seen.add(module)
        yield name, module
        for key, child in () if module in ends or obstacles.is_opaque(module) else module.named_children():
            yield from _walk(child, f"{name}.{key}" if name else key, ends, seen)


def _linear_weights(
    model: nn.Module, recogniser: Recogniser, skipped: dict[str, str], met: set[str]
) -> Iterator[Weights]:
    for name, module in model.named_modules():
        if not (count := kinds.linear_weights_of(module)):
            continue
        holders = [name.rsplit(".", up)[0] for up in range(name.count(".") + 1)] + [""]
        inside = map(skipped.get, holders) if name not in met else ()  # of an excluded or opaque module
        reasons = [skipped.get(name), recogniser.without_epilogue.get(module), *inside]
        reason = next(filter(None, reasons), NOTHING_FOLLOWS)
        yield Weights(name, count, None if module in recogniser.with_epilogue else reason)


def optimize(model: nn.Module, exclude: str | Iterable[str] = ()) -> OptimizeReport:
    """Makes this instance use the fused ops while it is in eval mode, and reports what it did.

    Modules whose names match a glob pattern in `exclude` are left alone, with all that is inside them.
    Parameters, buffers and submodules stay the very same objects. `restore` undoes it.
    """
    _check_model(model)
    recogniser = Recogniser(_excluded(model, exclude))
    restore(model)
    outcomes = [(name, each, recogniser(each)) for name, each in _walk(model, "", recogniser.excluded, set())]
    skipped = {name: outcome for name, _, outcome in outcomes if isinstance(outcome, str)}
    weights = _linear_weights(model, recogniser, skipped, {name for name, _, _ in outcomes})
    report = OptimizeReport({}, skipped, _weights=(*weights,))
    for name, module, outcome in outcomes:
        if outcome is not None and not isinstance(outcome, str):
            patching.patch(module, outcome)
            report.fused[name] = outcome.description
            report.in_training_mode |= module.training and not isinstance(outcome, LinearFusion)
    report._is_idle = bool(report.fused) and not any(map(gains_from_fusing, model.parameters()))
    return report


def restore(model: nn.Module) -> None:
    """Undoes `optimize`. A model that was never optimized is left as it is."""
    _check_model(model)
    for module in model.modules():
        patching.unpatch(module)
