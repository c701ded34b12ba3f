"""Runs a block's own `forward` on a view of it, in which some projections are deferred.

A view stands in for the module as `self`. Its linear layers return a Deferred instead of a tensor, so that
the activation or add that follows can join their launch. A Role says what the view does for each submodule.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from fused_vendor.core.torch_private import has_global_hooks
from fused_vendor.models import kinds
from fused_vendor.models.deferred import Deferred, settle
from fused_vendor.models.families import entry_of
from fused_vendor.models.guards import approximation_of, can_be_bypassed, linear_operands
from fused_vendor.models.patching import Forward


@dataclass(frozen=True)
class Role:
    """What a view does in the place of a module of class `cls`."""

    cls: type[nn.Module]
    # "defer" or "project" for a linear layer, "skip", "activate", "open" to run its forward on a view, or
    # "call" to leave it to the module
    action: str
    activation: str = ""
    transposed: bool = False
    children: tuple[tuple[str, "Role"], ...] = ()
    entry: str = "forward"  # the method that "open" runs
    last: str | None = None  # the last step that "defer" waits for, where that is known
    approximation: str | None = None


def role_of(module: nn.Module, deferred: Mapping[str, str | None], opened: Collection[str] = ()) -> Role:
    """Opens `module`, the modules at the paths in `opened`, and those that hold one of `deferred`.

    `deferred` maps the path of each linear layer to the last step that it waits for, if that is known.
    """

    def within(paths: Collection[str], name: str) -> list[str]:
        return [path.removeprefix(f"{name}.") for path in paths if path.startswith(f"{name}.")]

    def child_role(name: str, child: nn.Module) -> Role:
        cls = type(child)
        if kinds.is_linear(child):
            action = "defer" if name in deferred else "project"
            return Role(cls, action, transposed=kinds.stores_transposed(child), last=deferred.get(name))
        if kinds.drop_rate(child) is not None:
            return Role(cls, "skip")
        if activation := kinds.activation_of(child):
            return Role(cls, "activate", activation, approximation=approximation_of(child))
        if name in opened or within(deferred, name):
            return role_of(child, dict.fromkeys(within(deferred, name)), within(opened, name))
        return Role(cls, "call")

    children = tuple(
        (name, child_role(name, child)) for name, child in module._modules.items() if child is not None
    )
    return Role(type(module), "open", children=children, entry=entry_of(module))


class _Script:
    """A role, prepared for quick look-up."""

    def __init__(self, role: Role) -> None:
        self.cls, self.action = role.cls, role.action
        self.activation, self.transposed = role.activation, role.transposed
        self.last, self.approximation = role.last, role.approximation
        self.children = {name: _Script(child) for name, child in role.children}
        self.forward = getattr(role.cls, role.entry)


class View:
    """Stands in for a module. A child that has been changed or hooked is called as usual, on real tensors."""

    def __init__(self, module: Any, script: _Script) -> None:
        object.__setattr__(self, "_viewed", module)
        object.__setattr__(self, "_script", script)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, settle(value))

    def __getattr__(self, name: str) -> Any:
        module, script = self._viewed, self._script
        child = module._modules.get(name)
        if child is not None and not isinstance(child, _CONTAINERS):
            return _view(child, script, name)
        return getattr(module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' decorators look this up on the class."""
        return self._viewed.forward(*settle(args), **settle(kwargs))

    def __iter__(self) -> Any:
        """For nn.Sequential."""
        return iter([_view(child, self._script, name) for name, child in self._viewed._modules.items()])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, script = self._viewed, self._script
        action = script.action
        if action != "call" and can_be_bypassed(module, script.cls):
            if action == "open":
                return script.forward(self, *args, **kwargs)
            if len(args) == 1 and not kwargs:
                x = args[0]
                if action == "skip":
                    return x
                if action == "activate":
                    is_same = approximation_of(module) == script.approximation
                    if is_same and isinstance(x, Deferred) and x.takes_activation():
                        return x.activated(script.activation)
                elif operands := linear_operands(module, x := settle(x), script.transposed):
                    product = Deferred(x, *operands, last=script.last)
                    return product if action == "defer" else product.settled()
        return module(*settle(args), **settle(kwargs))


def _view(child: nn.Module, parent: _Script, name: str) -> View:
    return View(child, parent.children.get(name, _UNKNOWN))


_UNKNOWN = _Script(Role(nn.Module, "call"))
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, nn.Sequential)


@dataclass(frozen=True)
class BlockFusion:
    role: Role
    description: str

    def replacement(self, original: Forward) -> Forward:
        script = _Script(self.role)

        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            if module.training or has_global_hooks():
                return original(module, *args, **kwargs)
            return settle(original(View(module, script), *args, **kwargs))

        return forward
