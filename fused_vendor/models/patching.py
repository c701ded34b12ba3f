"""Changes one instance's `forward`, by moving it to a subclass of the same name.

Unlike a function stored on the instance, this makes no reference cycle, and copies of the module follow.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn
from torch.nn.utils import parametrize

Forward = Callable[..., Any]


class Fusion(Protocol):
    """It must be hashable and picklable, and refer to no instance."""

    @property
    def description(self) -> str: ...

    def replacement(self, original: Forward) -> Forward: ...

    def __hash__(self) -> int: ...


@functools.cache
def _subclass(cls: Any, fusion: Fusion) -> type[nn.Module]:
    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_instance, (cls, fusion), *object.__reduce_ex__(module, 2)[2:]

    namespace = {
        "forward": functools.wraps(cls.forward)(fusion.replacement(cls.forward)),
        "_unfused_class": cls,
        "__reduce_ex__": reduce,
        **{name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    fused: Any = type(cls.__name__, (cls,), namespace)
    fused._fused_class = fused
    return fused


def new_instance(cls: Any, fusion: Fusion) -> nn.Module:
    return object.__new__(_subclass(cls, fusion))


def patch(module: nn.Module, fusion: Fusion) -> None:
    cls: Any = type(module)
    module.__class__ = _subclass(cls, fusion)


def unpatch(module: nn.Module) -> None:
    cls = type(module)
    if original := vars(cls).get("_unfused_class"):
        module.__class__ = original
    elif parametrize.is_parametrized(module) and (original := vars(cls.__bases__[0]).get("_unfused_class")):
        cls.__bases__ = (original,)  # torch has put a class of its own on top of ours
