"""The sizes at which a rewrite is raced. A graph that serves any row count must win at each of a range."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.patterns.values import VALUE, tensors_of

# A batch size, and the rows of the whole batch. Most losses show with many rows, so those come first.
LADDER = ((2, 4096), (32, 1024), (2, 256), (8, 64), (2, 16), (2, 4))
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

Values = Mapping[Any, Any]  # by symbol


def _symbols(*sizes: Any) -> list[Any]:
    found = [sorted(each.node.expr.free_symbols, key=str) for each in sizes if isinstance(each, _SYMBOLIC)]
    return [symbol for each in found for symbol in each]


def _strides(tensor: torch.Tensor) -> list[Any]:
    return [*tensor.stride()] if tensor.layout == torch.strided else []


def _numbers_in(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [*value.shape, *_strides(value)]
    return (
        [each for part in value for each in _numbers_in(part)]
        if isinstance(value, (tuple, list))
        else [value]
    )


def value_at(number: Any, values: Values) -> Any:
    """A number, or a tuple of them, with these values for its symbols."""
    if isinstance(number, (tuple, list)):
        return tuple(value_at(each, values) for each in number)
    if not isinstance(number, _SYMBOLIC):
        return number
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(number)]
    return kind(number.node.expr.xreplace(values))


class Sizes:
    """Sorts the symbols in some calls' shapes into batch sizes, lengths, and widths, which stay."""

    def __init__(self, operands: Sequence[Node], ends: Sequence[Node]) -> None:
        results = [tensor.shape for each in ends for tensor in tensors_of(each)]
        self._shapes = [*[tensor.shape for each in operands for tensor in tensors_of(each)], *results]
        numbers = _numbers_in([each.meta[VALUE] for each in (*operands, *ends)])
        self.traced = {
            symbol: each.node.shape_env.backed_var_to_val.get(symbol)
            for each in numbers
            for symbol in _symbols(each)
        }
        widths = {symbol for shape in results for symbol in _symbols(*shape[-1:])}
        leading = [symbol for shape in self._shapes for symbol in _symbols(*shape[:-1])]
        self._varying = [each for each in dict.fromkeys(leading) if each not in widths]
        # Such as the length of the sequence whose last token is taken.
        strides = [step for each in operands for tensor in tensors_of(each) for step in _strides(tensor)]
        in_shapes = {symbol for shape in self._shapes for symbol in _symbols(*shape)}
        self._only_in_strides = [each for each in dict.fromkeys(_symbols(*strides)) if each not in in_shapes]
        has_batch = [shape for shape in self._shapes if any(map(_is_not_one, shape[1:-1]))]
        self._batches = {symbol for shape in has_batch for symbol in _symbols(shape[0])} - widths

    @property
    def depend_on_data(self) -> bool:
        return None in self.traced.values()

    def described(self, node: Node) -> str:
        """Its dtype and layout, in words that do not depend on the traced call's batch or length."""
        import sympy

        unknown = [*self._varying, *self._only_in_strides]
        names = self.traced | {each: sympy.Symbol(f"n{at}") for at, each in enumerate(unknown)}
        numbers = [
            each.node.expr.xreplace(names) if isinstance(each, _SYMBOLIC) else each
            for each in _numbers_in(node.meta[VALUE])
        ]
        return f"{[(each.dtype, each.device.type) for each in tensors_of(node)]} {numbers}"

    def varies(self, size: Any) -> bool:
        return any(each in self._varying for each in _symbols(size))

    def _rows(self, values: Values) -> int:
        """The most that any of the tensors has, counting only the dimensions that vary."""
        return max(
            math.prod(value_at(size, values) for size in shape[:-1] if self.varies(size))
            for shape in self._shapes
        )

    def _rung(self, batch: int, rows: int) -> Values:
        def with_length(length: int) -> Values:
            return self.traced | {each: batch if each in self._batches else length for each in self._varying}

        lengths = [2**power for power in range(1, rows.bit_length())]
        return with_length(max([2, *[each for each in lengths if self._rows(with_length(each)) <= rows]]))

    def ladder(self) -> Iterator[Values]:
        """Other sizes than the traced call's. A graph of fixed sizes has none."""
        seen: list[Values] = [self.traced]
        for rung in LADDER if self._varying else ():
            if (values := self._rung(*rung)) not in seen:
                seen.append(values)
                yield values


def _is_not_one(size: Any) -> bool:
    return not isinstance(size, int) or size != 1
