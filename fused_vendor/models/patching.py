"""Changes one instance's `forward`, by moving it to a subclass of the same name.

Unlike a function stored on the instance, this makes no reference cycle, and copies of the module follow.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Forward = Callable[..., Any]


class Fusion:
    """What modules of one kind run in eval mode. It refers to none of them, and only `forced` is pickled."""

    forced = False

    def __init__(self, forced: bool) -> None:
        self.forced = forced

    def __getstate__(self) -> dict[str, Any]:
        return {"forced": self.forced}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 stored what it had found in the module. That is now found when it is called."""
        if "forced" in state:
            self.forced = state["forced"]

    def __deepcopy__(self, _: Any) -> "Fusion":
        return self

    @functools.cached_property
    def subclasses(self) -> dict[type, Any]:
        return {}

    def replacement(self, cls: Any) -> Forward:
        """It stands for `cls.forward`, which it must look up on each call."""
        raise NotImplementedError


class _Unannounced(nn.Module):
    """A base's `__init_subclass__` may register the subclass, or wrap its `forward`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if _Unannounced not in cls.__bases__:  # someone else's class on top of ours
            super().__init_subclass__(**kwargs)


def _subclass(cls: Any, fusion: Fusion) -> Any:
    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_instance, (cls, fusion), *object.__reduce_ex__(module, 2)[2:]

    if cls not in fusion.subclasses:
        shared: Any = fusion.replacement(cls)
        # torch.compile limits the graphs for each code object, so each class gets its own.
        forward = types.FunctionType(
            shared.__code__.replace(), shared.__globals__, closure=shared.__closure__
        )
        namespace = {
            "forward": functools.wraps(cls.forward, updated=())(forward),
            "_unfused_class": cls,
            "_fusion": fusion,
            "__reduce_ex__": reduce,
            **{name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")},
        }
        fusion.subclasses[cls] = type(cls.__name__, (_Unannounced, cls), namespace)
    return fusion.subclasses[cls]


def new_instance(cls: Any, fusion: Fusion) -> nn.Module:
    """For unpickling. `weights_only` fills in only allowed classes, and `cls` has passed that check."""
    if cls not in fusion.subclasses:
        fused = _subclass(cls, fusion)
        torch.serialization.add_safe_globals([(fused, f"{__name__}.{id(fused)}")])
    return object.__new__(fusion.subclasses[cls])


def _move(module: nn.Module, cls: type[nn.Module]) -> None:
    """accelerate keeps the class's `forward` on the instance, bound, so that must follow."""
    old, module.__class__ = type(module).forward, cls
    for name, value in vars(module).items():
        if inspect.ismethod(value) and value.__self__ is module and value.__func__ is old:
            vars(module)[name] = types.MethodType(cls.forward, module)


def fusion_of(module: nn.Module) -> Any:
    return getattr(type(module), "_fusion", None)


def patch(module: nn.Module, fusion: Fusion) -> None:
    _move(module, _subclass(type(module), fusion))


@functools.cache
def _without_fusion_below(cls: Any) -> Any:
    """FSDP and torch's parametrizations put classes of their own on top of ours, which others may share."""
    return type(cls.__name__, (*map(_without_fusion, cls.__bases__),), {**vars(cls)})


def _without_fusion(cls: Any) -> Any:
    if not hasattr(cls, "_unfused_class"):
        return cls
    return vars(cls).get("_unfused_class") or _without_fusion_below(cls)


def unpatch(module: nn.Module) -> None:
    if fusion_of(module):
        _move(module, _without_fusion(type(module)))
