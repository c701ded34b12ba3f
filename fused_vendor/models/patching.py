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

from fused_vendor.core.torch_private import is_autocasting
from fused_vendor.models import guards

Forward = Callable[..., Any]
_Linear, _Parameter, _float32 = nn.Linear, nn.Parameter, torch.float32


class Fusion(Protocol):
    """It must be hashable and picklable, and refer to no instance."""

    @property
    def description(self) -> str: ...

    @property
    def path(self) -> tuple[str, ...]:
        """The names that lead from the module to a layer whose weight shows its dtype and device."""

    def replacement(self, original: Forward) -> Forward:
        """It runs only in eval mode."""

    def __hash__(self) -> int: ...


def _forward(original: Forward, fusion: Fusion) -> Forward:
    """A model that gains nothing pays for this function in every changed module.

    Each call of a helper would double that cost, so the first tests are written out. The replacement makes
    the full ones. Linear layers, which are most of the modules, win the time back: nn.Module finds its
    parameters slowly, so torch's one line is run here, unless something hides them.
    """
    replacement, path = fusion.replacement(original), fusion.path
    is_torchs_linear = getattr(original, "__globals__", None) is vars(nn.modules.linear)  # and no wrapper

    def forward(*args: Any, **kwargs: Any) -> Any:
        module = layer = args[0]
        if path:
            for name in path:
                layer = layer._modules[name] if layer is not None and name in layer._modules else None
        parameters = {} if layer is None else layer._parameters  # a scripted module's has no `get`
        weight, is_idle = parameters["weight"] if "weight" in parameters else None, module.training  # noqa: SIM401
        if type(weight) is _Parameter and not (is_idle or guards.FORCED):
            dtype = weight.dtype
            is_idle = dtype is _float32 and not is_autocasting()
            is_idle = is_idle or (weight.get_device() in guards.not_hoppers and dtype.itemsize != 1)
        if not is_idle:
            if hasattr(type(module), "_unfused_class"):  # a wrapper may hold this method after `restore`
                return replacement(*args, **kwargs)
        elif is_torchs_linear and len(args) == 2 and not kwargs and type(module).__base__ is _Linear:
            own = module.__dict__
            if weight is not None and "bias" in parameters and "weight" not in own and "bias" not in own:
                return nn.functional.linear(args[1], parameters["weight"], parameters["bias"])
        return original(*args, **kwargs)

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
