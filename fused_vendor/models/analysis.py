"""Works out, from the leaves up, what each module of a model computes. Equal layers are traced once."""

import numbers
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import nn

from fused_vendor.models import epilogues, kinds, obstacles, rotations, tracing
from fused_vendor.models.blocks import Role
from fused_vendor.models.guards import approximation_of, settings_of
from fused_vendor.models.layers import NormFusion, cuts_into_patches

_LAYERS = ("project", "defer")
_PLACES = ("layer_idx", "layer_id", "layer_index", "layer_number")  # in the model, of layers that are alike


@dataclass
class Analysis:
    role: Role  # what a view of its parent does in its place
    norm: NormFusion | None = None
    opened: Role | None = None  # its role in a view of itself, if it was traced
    findings: epilogues.Findings = field(default_factory=epilogues.Findings)
    rotated: dict[str, epilogues.Epilogue] = field(default_factory=dict)
    failure: str | None = None


def _holds_a_layer(role: Role) -> bool:
    return role.action in _LAYERS or any(_holds_a_layer(child) for _, child in role.children)


def _setting(name: str, value: object, is_leaf: bool) -> object:
    if name in _PLACES and type(value) is int and not is_leaf:
        return None
    if value is None or isinstance(value, (numbers.Number, str)):
        return type(value), value
    if isinstance(value, (tuple, list)):
        return tuple(_setting(name, each, is_leaf) for each in value)
    # Each block has an attention processor of its own. A Deferred stays right if they differ.
    return id(value) if is_leaf or hasattr(value, "__name__") else type(value)


class Analyser:
    def __init__(self) -> None:
        self._by_module: dict[nn.Module, Analysis] = {}
        self._by_structure: dict[Hashable, Analysis] = {}
        self._bookkeeping = set(vars(nn.Module()))

    def __call__(self, module: nn.Module) -> Analysis:
        if module not in self._by_module:
            self._by_module[module] = Analysis(Role(type(module), "call"))  # in case it holds itself
            if not obstacles.is_opaque(module):
                key = self._structure(module)
                if key not in self._by_structure:
                    self._by_structure[key] = self._analyse(module)
                self._by_module[module] = self._by_structure[key]
        return self._by_module[module]

    def _structure(self, module: nn.Module) -> Hashable:
        settings = [each for each in vars(module).items() if each[0] not in self._bookkeeping]
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        return (
            type(module),
            *[(name, _setting(name, value, not module._modules)) for name, value in settings],
            *[(name, nn.parameter.is_lazy(each) or each.shape) for name, each in tensors],
            *[(name, id(self(child))) for name, child in module._modules.items() if child is not None],
        )

    def _analyse(self, module: nn.Module) -> Analysis:
        cls, flags = type(module), settings_of(module)
        if kinds.is_linear(module):
            return Analysis(Role(cls, "project", transposed=kinds.stores_transposed(module)))
        if cls in (nn.Dropout, nn.Identity):
            return Analysis(Role(cls, "skip"))
        if not kinds.is_small(module):
            return self._analyse_block(module)
        if activation := kinds.activation_of(module):
            return Analysis(
                Role(cls, "activate", activation, approximation=approximation_of(module), flags=flags)
            )
        if norm := kinds.norm_of(module):
            return Analysis(Role(cls, "normalise"), norm)
        return Analysis(Role(cls, "open" if kinds.is_pure(module) else "call", flags=flags))

    def _analyse_block(self, module: nn.Module) -> Analysis:
        """Its parent looks inside it only if it returns a layer's result."""
        present = {name: child for name, child in module._modules.items() if child is not None}
        children = (*[(name, self(child).role) for name, child in present.items()],)
        opened = Role(type(module), "open", children=children, flags=settings_of(module))
        analysis = Analysis(Role(type(module), "call"))
        if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
            return Analysis(opened) if type(module) is nn.ModuleList and _holds_a_layer(opened) else analysis
        convolutions = [
            name for name, each in present.items() if type(each) is nn.Conv2d and cuts_into_patches(each)
        ]
        if _holds_a_layer(opened) or convolutions:
            traces = tracing.along_every_branch(module, opened)
            analysis.opened, analysis.findings = opened, epilogues.read(traces, convolutions)
            analysis.rotated = rotations.read(traces)
            analysis.failure = None if traces else "its block's forward cannot be followed without data"
        if analysis.findings.returned:
            analysis.role = opened
        return analysis
