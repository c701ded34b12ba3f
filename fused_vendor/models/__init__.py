"""Puts the fused ops into a model that was written without them. See docs/models.md."""

from collections.abc import Iterator

from torch import nn

from fused_vendor.models import patching
from fused_vendor.models.patching import Fusion
from fused_vendor.models.recognition import is_opaque, recognise
from fused_vendor.models.report import OptimizeReport, Skip

__all__ = ["OptimizeReport", "optimize", "restore"]


def _walk(
    module: nn.Module, name: str, parent: nn.Module | None, seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module, Fusion | Skip | None]]:
    if module not in seen:
        seen.add(module)
        yield name, module, recognise(module, parent)
        for key, child in () if is_opaque(module) else module.named_children():
            yield from _walk(child, f"{name}.{key}" if name else key, module, seen)


def optimize(model: nn.Module) -> OptimizeReport:
    """Makes this instance use the fused ops while it is in eval mode, and reports what it did.

    Parameters, buffers and submodules stay the very same objects. `restore` undoes it.
    """
    restore(model)
    outcomes = list(_walk(model, "", None, set()))
    report = OptimizeReport(in_training_mode=model.training)
    for name, module, outcome in outcomes:
        if isinstance(outcome, Skip):
            report.skipped[name] = outcome.reason
        elif outcome is not None:
            patching.patch(module, outcome)
            report.fused[name] = outcome.description
    return report


def restore(model: nn.Module) -> None:
    """Undoes `optimize`. A model that was never optimized is left as it is."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        patching.unpatch(module)
