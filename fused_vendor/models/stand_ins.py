"""What a block's own `forward` may hold in the place of a plain tensor."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class StandIn:
    def settled(self) -> Tensor:
        raise NotImplementedError


class Uncomputed(StandIn):
    """It is no Tensor. Any use that a subclass does not take up computes it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.settled(), name)


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.settled(), name)(*settle(others))


# Python looks operators up on the class, so __getattr__ does not see them.
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "pow")
_ARITHMETIC = [f"{side}{name}" for name in _BINARY for side in ("", "r", "i")]
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_OTHERS = ("matmul", "rmatmul", "neg", "abs", "getitem", "setitem", "len", "iter")
for _name in (*_ARITHMETIC, *_COMPARISONS, *_OTHERS):
    setattr(Uncomputed, f"__{_name}__", _on_the_tensor(f"__{_name}__"))


def settle(value: Any) -> Any:
    """`value`, with plain tensors in the place of the stand-ins in it."""
    kind = type(value)
    if kind is Tensor:
        return value
    if issubclass(kind, StandIn):
        return value.settled()
    if kind is tuple or kind is list:
        return kind([settle(item) for item in value])
    return {key: settle(item) for key, item in value.items()} if kind is dict else value
