"""What every generated program imports."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import nn


class Pair(NamedTuple):
    hidden: Any
    kept: Any


@dataclasses.dataclass
class Record:
    hidden: Any
    kept: Any


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def vector(*shape):
    return nn.Parameter(1 + torch.randn(shape or (16,)) / 4)


def matrix(*shape):
    return nn.Parameter(torch.randn(shape or (16, 16)) / 4)


@torch.no_grad()
def varied(model):
    """A norm's ones and a bias's zeros would hide a lost operand."""
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) / 8)
    return model


def halves(x):
    return torch.cat((-x[..., 4:], x[..., :4]), -1)


def neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
