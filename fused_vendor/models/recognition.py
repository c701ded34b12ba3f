"""Decides what becomes of each module, and of each linear layer's epilogue."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx, nn

from fused_vendor.integrations import activation_of_experts, why_not_experts
from fused_vendor.models import encoder_layer, experts, kinds, obstacles, rotations
from fused_vendor.models.analysis import Analyser
from fused_vendor.models.blocks import BlockFusion, Role
from fused_vendor.models.epilogues import NOTHING_FOLLOWS, Epilogue
from fused_vendor.models.guards import approximation_of
from fused_vendor.models.layers import LinearFusion, PatchFusion
from fused_vendor.models.patching import Fusion

EXCLUDED = "it is excluded"
_ENCODER_EPILOGUES = ("self_attn.out_proj", "linear1", "linear2")


def _describe(epilogues: Mapping[str, Epilogue]) -> str:
    by_steps: dict[str, list[str]] = {}
    for path, epilogue in epilogues.items():
        by_steps.setdefault(" and ".join(epilogue.steps), []).append(path)
    return "; ".join(f"{', '.join(paths)} with {steps}" for steps, paths in by_steps.items())


def _on_the_way_to(path: str) -> Iterator[str]:
    names = path.split(".") if path else []
    return (".".join(names[:count]) for count in range(1, len(names) + 1))


def _encoder_layer(layer: nn.Module, why_not: Callable[[nn.Module], str | None]) -> Fusion | str:
    for name, cls in encoder_layer.BYPASSED.items():
        child = layer.get_submodule(name)
        if type(child) is not cls or why_not(child) or obstacles.is_fp8(child):
            return f"its {name} is not a plain {cls.__name__}"
    if not (activation := encoder_layer.activation_of_layer(layer)):
        return "its activation has no fused form"
    if not encoder_layer.has_plain_attention(layer):
        return "its attention has extra keys"
    key = type(layer.activation) if isinstance(layer.activation, nn.Module) else layer.activation
    return encoder_layer.EncoderLayerFusion(activation, key, approximation_of(layer.activation))


def _experts(module: Any, why_not: Callable[[nn.Module], str | None]) -> Fusion | str:
    return why_not_experts(module) or experts.ExpertsFusion(str(activation_of_experts(module)), None, None)


@dataclass
class Recogniser:
    """It must meet a parent before its children."""

    excluded: set[nn.Module]
    with_epilogue: set[nn.Module] = field(default_factory=set)
    without_epilogue: dict[nn.Module, str] = field(default_factory=dict)  # and why
    _analyse: Analyser = field(default_factory=Analyser)
    _patch_embeddings: set[nn.Module] = field(default_factory=set)

    def __call__(self, module: nn.Module) -> Fusion | str | None:
        """A fusion, the reason to leave the module alone, or None if there is nothing to say."""
        if reason := EXCLUDED if module in self.excluded else obstacles.why_opaque(module):
            return reason
        outcome = self._candidate(module)
        if outcome is None:
            return obstacles.why_hooked(module)
        # Hooks run around the forward that we replace. They only keep a parent from bypassing the module.
        return (obstacles.why_not if kinds.is_linear(module) else obstacles.why_not_patched)(
            module
        ) or outcome

    def _why_not_bypassed(self, module: nn.Module) -> str | None:
        return EXCLUDED if module in self.excluded else obstacles.why_not(module)

    def _candidate(self, module: nn.Module) -> Fusion | str | None:
        if module in self._patch_embeddings:
            return PatchFusion()
        if kinds.is_linear(module):
            return LinearFusion(kinds.stores_transposed(module))
        if isinstance(module, nn.Linear):
            return "it is a subclass of Linear, which may compute something else"
        if kinds.holds_experts(module):
            outcome = _experts(module, self._why_not_bypassed)
            self.with_epilogue |= (
                set() if isinstance(outcome, str) or obstacles.why_not_patched(module) else {module}
            )
            return outcome
        if type(module) is nn.TransformerEncoderLayer:
            outcome = _encoder_layer(module, self._why_not_bypassed)
            if not (isinstance(outcome, str) or obstacles.why_not_patched(module)):
                self.with_epilogue |= {*map(module.get_submodule, _ENCODER_EPILOGUES)}
            return outcome
        if norm := self._analyse(module).norm:
            return norm
        if kinds.looks_like_norm(module):
            return "it is not a plain LayerNorm or RMSNorm over one dimension"
        return (
            None if isinstance(module, fx.GraphModule) else self._block(module)
        )  # that pickles its own class

    def _why_blocked(self, block: nn.Module, epilogue: Epilogue) -> str | None:
        for path in sorted({each for module in epilogue.modules for each in _on_the_way_to(module)}):
            if reason := self._why_not_bypassed(block.get_submodule(path)):
                return f"{path} is in the way: {reason}"
        return obstacles.why_not_patched(block)

    def _block(self, block: nn.Module) -> Fusion | None:
        analysis = self._analyse(block)
        findings, epilogues, reasons = analysis.findings, {}, dict(analysis.findings.reasons)
        self._patch_embeddings |= {*map(block.get_submodule, findings.patch_embeddings)}
        for path, epilogue in findings.epilogues.items():
            if reason := self._why_blocked(block, epilogue):
                reasons[path] = reason
            else:
                epilogues[path] = epilogue
        if analysis.opened and analysis.failure:
            reasons = dict.fromkeys(_layers_in(analysis.opened), analysis.failure)
        for path, reason in reasons.items():
            if reason != NOTHING_FOLLOWS:
                self.without_epilogue.setdefault(block.get_submodule(path), reason)
        rotated = {
            path: each for path, each in analysis.rotated.items() if not self._why_blocked(block, each)
        }
        fused = rotated | epilogues
        if not analysis.opened or all(self._is_inside_one_child(block, each) for each in fused.values()):
            return None
        self.with_epilogue |= {*map(block.get_submodule, epilogues)}
        changes: dict[str, dict[str, Any]] = {path: {"introspects": True} for path in findings.introspecting}
        changes |= {
            path: {"is_rotated": True, "is_cast": rotations.CAST in each.steps}
            for path, each in rotated.items()
        }
        changes |= {path: {"action": "defer", "last": each.steps[-1]} for path, each in epilogues.items()}
        role = self._changed(analysis.opened, block, "", changes)
        return BlockFusion(role, _describe(fused))

    def _is_inside_one_child(self, block: nn.Module, epilogue: Epilogue) -> bool:
        """Then that child fuses it."""
        holders = set.intersection(*[{*_on_the_way_to(each)} for each in epilogue.modules])
        return any(self._analyse(block.get_submodule(each)).opened for each in holders)

    def _changed(self, role: Role, module: nn.Module, path: str, changes: Mapping[str, Any]) -> Role:
        if module in self.excluded:
            return Role(role.cls, "call")
        children = [
            (name, self._changed(child, module.get_submodule(name), f"{path}.{name}".lstrip("."), changes))
            for name, child in role.children
        ]
        return replace(role, children=(*children,), **changes.get(path, {}))


def _layers_in(role: Role) -> Iterator[str]:
    for name, child in role.children:
        yield from [name] if child.action == "project" else (f"{name}.{each}" for each in _layers_in(child))
