"""Puts the fused ops into a model that was written without them. See docs/models.md."""

import fnmatch
from collections.abc import Iterable

import torch
from torch import nn

from fused_vendor.models import installing, patching, survey
from fused_vendor.models.blocks import BlockFusion, Role
from fused_vendor.models.encoder_layer import EncoderLayerFusion
from fused_vendor.models.experts import ExpertsFusion
from fused_vendor.models.layers import LinearFusion, NormFusion, PatchFusion
from fused_vendor.models.report import OptimizeReport
from fused_vendor.models.warming import warm_up
from fused_vendor.policy import races
from fused_vendor.policy.rewrites import is_in_place_to_gain, needs_races

__all__ = ["OptimizeReport", "optimize", "restore", "warm_up"]

# They are pickled as plain records, so `torch.load(weights_only=True)` may make them.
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


def optimize(model: nn.Module, exclude: str | Iterable[str] = (), *, force: bool = False) -> OptimizeReport:
    """Makes this instance use the fused ops while it is in eval mode, and reports what it did.

    Modules whose names match a glob pattern in `exclude` are left alone, with all that is inside them.
    With `force`, every safe rewrite is made on any device, and not only those that are known to be faster.
    Parameters, buffers and submodules stay the very same objects. `restore` undoes it.
    """
    _check_model(model)
    if not isinstance(force, bool):
        raise TypeError(f"force must be True or False, got {force!r}")
    excluded = _excluded(model, exclude)
    restore(model)
    races.ALLOWANCE.renew()
    findings, samples = installing.install(model, excluded, force)
    changed = [*filter(patching.fusion_of, model.modules())]
    return OptimizeReport(
        findings,
        samples,
        {name: count for name, each in model.named_modules() if (count := survey.linear_weights_of(each))},
        in_training_mode=any(each.training for each in changed),
        is_idle=bool(findings.inner) and not (force or any(map(is_in_place_to_gain, model.parameters()))),
        is_raced=not force and any(needs_races(each.device) for each in model.parameters()),
    )


def restore(model: nn.Module) -> None:
    """Undoes `optimize`. A model that was never optimized is left as it is."""
    _check_model(model)
    for module in model.modules():
        patching.unpatch(module)
