"""Makes up a race's operands, so that it touches nothing of the model's: no weight, input or generator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fused_vendor.patterns.experts import ExpertsMatch
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.values import VALUE, is_reshape, is_tensor, lineage, tensors_of, value_of
from fused_vendor.policy.races.excerpts import CannotRace
from fused_vendor.policy.races.sizes import Values, value_at

_NO_INDICES = "its indices or quantised values cannot be made up"


@dataclass(frozen=True)
class Blank:
    """A tensor to be made up."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    below: int  # what its values lie below, if they are integers
    reshapes: int | None  # the position of the operand whose elements it has
    is_trained: bool  # autocast keeps its casts of such a weight

    @property
    def span(self) -> int:
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    def filled(self, generator: torch.Generator) -> Tensor:
        values = torch.empty(self.span, dtype=self.dtype, device=generator.device)
        if self.dtype.is_floating_point:
            # Products of two such matrices stay near 1, where an activation bends and nothing overflows.
            values.normal_(std=self.shape[-1] ** -0.25 if len(self.shape) > 1 else 1, generator=generator)
        else:
            values.random_(self.below, generator=generator)
        tensor = values.to(self.device).as_strided(self.shape, self.strides)
        if self.dtype == torch.bool and self.shape[-1:] > (1,):  # so that no mask hides a whole row
            tensor[..., 0], tensor[..., 1] = False, True
        return tensor.requires_grad_(self.is_trained)


def _is_harmless(tensor: Tensor) -> bool:
    """An index that is out of range would end the process's use of the GPU."""
    return tensor.dtype == torch.bool or (tensor.is_floating_point() and tensor.itemsize > 1)


def check_no_indices(calls: Sequence[Node], match: Match) -> None:
    """One that the calls work out may fit only the model's sizes. The experts' pattern has read theirs."""
    if not isinstance(match, ExpertsMatch) and not all(
        _is_harmless(each) for node in calls for each in tensors_of(node)
    ):
        raise CannotRace(_NO_INDICES)


def _limit(node: Node, match: Match, values: Values) -> int:
    if _is_harmless(value_of(node)):
        return 2
    if isinstance(match, ExpertsMatch) and match.ids in lineage(node, is_reshape):
        return int(value_at(value_of(match.down).shape[0], values))
    raise CannotRace(_NO_INDICES)


def blanks_for(operands: Sequence[Node], match: Match, values: Values) -> list[Any]:
    """A Blank for each tensor, and the value of each number."""
    blanks = []
    for node in operands:
        if not tensors_of(node):
            blanks.append(value_at(node.meta[VALUE], values))
        elif not is_tensor(node):
            raise CannotRace("an operand is not a plain tensor")
        else:
            first = [each for each in lineage(node, is_reshape) if each in operands][-1]
            reshapes, value = None if first is node else operands.index(first), value_of(node)
            shape, strides = value_at((value.shape, value.stride()), values)
            limit, is_trained = _limit(node, match, values), value.requires_grad and node.op == "placeholder"
            blanks.append(Blank(shape, strides, value.dtype, value.device, limit, reshapes, is_trained))
    return blanks


def bytes_of(nodes: Sequence[Node], values: Values) -> int:
    tensors = {each.untyped_storage(): each for node in reversed(nodes) for each in tensors_of(node)}
    return sum(math.prod(value_at(each.shape, values)) * each.itemsize for each in tensors.values())


def made_up(blanks: Sequence[Any], device: torch.device, seed: int = 0) -> list[Any]:
    generator = torch.Generator(device).manual_seed(seed)
    given = [
        each.filled(generator) if type(each) is Blank and each.reshapes is None else each for each in blanks
    ]
    return [given[each.reshapes or 0].reshape(each.shape) if type(each) is Blank else each for each in given]
