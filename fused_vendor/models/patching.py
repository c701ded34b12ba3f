"""Changes one instance's `forward`, by moving it to a subclass of the same name.

Unlike a function stored on the instance, this makes no reference cycle, and copies of the module follow.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

Forward = Callable[..., Any]


class Fusion(Protocol):
    """It must be hashable and picklable, and refer to no instance."""

    @property
    def description(self) -> str: ...

    def replacement(self, original: Forward) -> Forward: ...

    def __hash__(self) -> int: ...


def _forward(original: Forward, fusion: Fusion) -> Forward:
    replacement = fusion.replacement(original)

    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        # A wrapper that took hold of this method can outlast `restore`.
        is_fused = hasattr(type(module), "_unfused_class")
        return (replacement if is_fused else original)(module, *args, **kwargs)

    # torch.compile limits the graphs for each code object, so each class gets its own.
    own = types.FunctionType(forward.__code__.replace(), forward.__globals__, closure=forward.__closure__)
    return functools.wraps(original)(own)


@functools.cache
def _subclass(cls: Any, fusion: Fusion) -> type[nn.Module]:
    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_instance, (cls, fusion), *object.__reduce_ex__(module, 2)[2:]

    namespace = {
        "forward": _forward(cls.forward, fusion),
        "_unfused_class": cls,
        "__reduce_ex__": reduce,
        **{name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    fused: Any = type(cls.__name__, (cls,), namespace)
    fused._fused_class = fused
    return fused


def new_instance(cls: Any, fusion: Fusion) -> nn.Module:
    """For unpickling. `weights_only` fills in only allowed classes, and `cls` has passed that check."""
    fused = _subclass(cls, fusion)
    torch.serialization.add_safe_globals([(fused, f"{__name__}.{id(fused)}")])
    return object.__new__(fused)


def _move(module: nn.Module, cls: type[nn.Module]) -> None:
    """accelerate keeps the class's `forward` on the instance, bound, so that must follow."""
    old, module.__class__ = type(module).forward, cls
    for name, value in vars(module).items():
        if inspect.ismethod(value) and value.__self__ is module and value.__func__ is old:
            vars(module)[name] = types.MethodType(cls.forward, module)


def patch(module: nn.Module, fusion: Fusion) -> None:
    cls: Any = type(module)
    _move(module, _subclass(cls, fusion))


@functools.cache
def _without_fusion(cls: Any) -> Any:
    """FSDP and torch's parametrizations put classes of their own on top of ours, which others may share."""
    if not hasattr(cls, "_unfused_class"):
        return cls
    return vars(cls).get("_unfused_class") or type(
        cls.__name__, (*map(_without_fusion, cls.__bases__),), {**vars(cls)}
    )


def unpatch(module: nn.Module) -> None:
    cls: Any = type(module)
    if hasattr(cls, "_unfused_class"):
        _move(module, _without_fusion(cls))
