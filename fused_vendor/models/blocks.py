"""Runs a block's own `forward` on a view of it, in which some projections are deferred.

A view stands in for the module as `self`. Its linear layers return a Deferred instead of a tensor, so that
the activation or add that follows can join their launch. A Role says what the view does for each submodule.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fused_vendor.core.torch_private import has_global_hooks, is_fx_tracing
from fused_vendor.models.deferred import Deferred, Product
from fused_vendor.models.guards import (
    Settings,
    approximation_of,
    can_be_bypassed,
    gains_from_fusing,
    linear_operands,
    still_has,
)
from fused_vendor.models.patching import Forward
from fused_vendor.models.stand_ins import settle
from fused_vendor.models.watched import watch
from fused_vendor.ops.linear import linear


@dataclass(frozen=True)
class Role:
    """What a view does in the place of a module of class `cls`."""

    cls: type[nn.Module]
    # "defer" or "project" for a linear layer, "skip", "activate", "open" to run its forward on a view, and
    # "normalise" or "call" to leave it to the module
    action: str
    activation: str = ""
    transposed: bool = False
    children: tuple[tuple[str, "Role"], ...] = ()
    last: str | None = None  # the last step that "defer" waits for, where that is known
    approximation: str | None = None
    introspects: bool = False  # whether its code asks for classes or signatures, which Dynamo cannot follow
    flags: Settings = ()  # as they were when it was traced
    is_rotated: bool = False  # whether its result gets a rotary embedding
    is_cast: bool = False  # whether a cast follows that


class Script:
    """A role, prepared for quick look-up."""

    def __init__(self, role: Role) -> None:
        self.cls, self.action, self.flags = role.cls, role.action, role.flags
        self.activation, self.transposed = role.activation, role.transposed
        self.last, self.approximation = role.last, role.approximation
        self.is_rotated, self.is_cast = role.is_rotated, role.is_cast
        self.children = {name: Script(child) for name, child in role.children}
        self.forward: Any = getattr(role.cls, "forward", None)  # a scripted module's class has none
        self.introspects = role.introspects
        self.is_called = role.action in ("call", "normalise")
        # The module's own methods must get the view as `self` too.
        own = set(dir(role.cls)) - set(dir(nn.Module)) - set(dir(View)) if role.action == "open" else ()
        members = {name: inspect.getattr_static(role.cls, name) for name in own}
        methods = {name: each for name, each in members.items() if inspect.isfunction(each)}
        self._view = type(role.cls.__name__, (View,), methods)  # for `self.__class__.__name__`
        self._impostor = type("View", (Impostor,), methods) if methods else Impostor

    def view(self, module: nn.Module) -> "View":
        if torch.compiler.is_dynamo_compiling():
            return self._view(module, self)
        view: View = object.__new__(self._impostor)  # quicker than `__init__`, and each child needs a view
        state = view.__dict__
        state["_viewed"], state["_script"] = module, self
        return view

    def can_open(self) -> bool:
        return not (self.introspects and torch.compiler.is_compiling())

    def fused_modules(self) -> list[tuple[str, ...]]:
        """The path of each, as a tuple of names."""
        paths = [(name, *rest) for name, child in self.children.items() for rest in child.fused_modules()]
        return [()] if self.action == "defer" or self.is_rotated else paths


_SEQUENCES = (nn.ModuleList, nn.Sequential)


class View:
    """Stands in for a module. A child that has been changed or hooked is called as usual, on real tensors."""

    def __init__(self, module: Any, script: Script) -> None:
        object.__setattr__(self, "_viewed", module)
        object.__setattr__(self, "_script", script)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, settle(value))

    def __getattr__(self, name: str) -> Any:
        module = self._viewed
        children = module._modules
        if name not in children:
            return getattr(module, name)
        child, script = children[name], self._script.children.get(name, CALL)
        if child is None or (script.is_called and hasattr(type(child), "__len__")):
            return child
        return script.view(child)

    _child = __getattr__

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' decorators look this up on the class."""
        return self._viewed.forward(*settle(args), **settle(kwargs))

    def __iter__(self) -> Any:
        if not isinstance(self._viewed, _SEQUENCES):
            return iter(self._viewed)
        return iter([self._child(name) for name in self._viewed._modules])

    def __len__(self) -> int:
        return len(self._viewed)

    def __bool__(self) -> bool:
        return True  # an empty container gets no view

    def _part(self, index: slice) -> Any:
        return self._viewed[index]

    def __getitem__(self, index: Any) -> Any:
        module = self._viewed
        if isinstance(module, nn.ModuleDict):
            return self._child(index)
        if not isinstance(module, _SEQUENCES):
            return module[index]
        names = [*module._modules]
        if not isinstance(index, slice):
            return self._child(names[index])
        return self._part(index) if isinstance(module, nn.Sequential) else [*map(self._child, names[index])]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, script = self._viewed, self._script
        action = script.action
        can_bypass = not script.is_called and can_be_bypassed(module, script.cls)
        if can_bypass and (not script.flags or still_has(module, script.flags)):
            if action == "open":
                if script.can_open():
                    return script.forward(self, *args, **kwargs)
            elif len(args) == 1 and not kwargs:
                x = args[0]
                if action == "skip":
                    return x
                if action == "activate":
                    is_same = approximation_of(module) == script.approximation
                    if is_same and isinstance(x, Deferred) and x.takes_activation():
                        return x.activated(script.activation, module.__dict__.get("inplace", False))
                elif operands := linear_operands(module, x := settle(x), script.transposed):
                    if action == "project":
                        result = linear(x, *operands)
                        return watch(result, script.is_cast) if script.is_rotated else result
                    return Deferred(Product(x, *operands), script.last)
        if len(args) == 1 and not kwargs:
            result = module(settle(args[0]))
        else:
            result = module(*settle(args), **settle(kwargs))
        return watch(result, script.is_cast) if script.is_rotated else result


class Impostor(View):
    """It passes `isinstance`, `super()` and `==` as the module would. torch.compile cannot follow that."""

    def __eq__(self, other: Any) -> bool:
        return self._viewed is getattr(other, "_viewed", other)

    def __hash__(self) -> int:
        return hash(self._viewed)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._viewed)


CALL = Script(Role(nn.Module, "call"))


def _first_weight(block: Any, paths: list[tuple[str, ...]]) -> Any:
    """A layer may have been replaced since, as by a LoRA adapter."""
    for path in paths:
        layer = block
        for name in path:
            layer = layer._modules[name] if layer is not None and name in layer._modules else None
        if layer is not None and "weight" in (own := layer._parameters) and own["weight"] is not None:
            return own["weight"]
    return None


@dataclass(frozen=True)
class BlockFusion:
    role: Role
    description: str

    @property
    def path(self) -> tuple[str, ...]:
        return next(iter(Script(self.role).fused_modules()), ())

    def replacement(self, original: Forward) -> Forward:
        script = Script(self.role)
        paths = script.fused_modules()

        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            weight = _first_weight(module, paths)
            if not gains_from_fusing(weight) or has_global_hooks() or is_fx_tracing():
                return original(module, *args, **kwargs)
            if not (script.can_open() and still_has(module, script.flags)):
                return original(module, *args, **kwargs)
            return settle(original(script.view(module), *args, **kwargs))

        return forward
