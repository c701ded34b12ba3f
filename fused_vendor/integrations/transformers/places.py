"""Finds the place in a model of each packed weight of a checkpoint."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fused_vendor.integrations.stand_ins import EXPONENTS, StandIn, is_same, made_up
from fused_vendor.integrations.transformers import experts, stores_transposed
from fused_vendor.integrations.verdicts import Facts, Left, verdict

# For a path that the model lacks, such as one expert's gate: the parameter that transformers would join it
# into, and the place of its rows there.
JoinedInto = Callable[[str], tuple[str, int] | None]
# Quantisers split any stack of experts into layers with these names, whatever the plain checkpoint has.
_SPLIT = {"gate_proj": ("gate_up_proj", 0), "up_proj": ("gate_up_proj", 1), "down_proj": ("down_proj", 0)}


class NothingPacked(Left):
    """The checkpoint is a plain one, whatever its settings say."""


@dataclass
class Place:
    """One layer of the model, and where the checkpoint has its weights."""

    path: str
    own: Any  # the model's module
    # By a weight's name, its stored matrices: each one's path under (expert, place among its rows).
    sources: dict[str, dict[tuple[int, int], str]] = field(default_factory=dict)


def _check_linear(facts: Facts) -> str:
    """A subclass such as Falcon's only spells the product in another way."""
    weight, bias = made_up(48, 32, seed=1), None if StandIn(facts).bias is None else made_up(48, seed=2)
    x = made_up(2, len(EXPONENTS), 32, seed=3) * 2.0 ** torch.tensor(EXPONENTS).double()[:, None]
    result = StandIn(facts, {".weight": weight, ".bias": bias}).forward(x.clone())
    if not is_same(result, nn.functional.linear(x, weight, bias)) or result.dtype != x.dtype:
        raise Left("it computes more than a product")
    return ""


def _is_linear(module: nn.Module) -> bool:
    if type(module) is nn.Linear or stores_transposed(module):
        return True
    return isinstance(module, nn.Linear) and not verdict(_check_linear, module)[0]


def _split_from(source: str, modules: Mapping[str, nn.Module]) -> tuple[str, int] | None:
    found = re.fullmatch(rf"(.+)\.\d+\.({'|'.join(_SPLIT)})", source)
    if not (found and found[1] in modules and experts.holds_experts(modules[found[1]])):
        return None
    name, piece = _SPLIT[found[2]]
    return f"{found[1]}.{name}", piece


def _is_unused(source: str, modules: Mapping[str, nn.Module]) -> bool:
    """Whether the model lacks it as a head, or the part that it lies in. transformers reports those."""
    parent = source.rpartition(".")[0]
    grandparent = modules.get(parent.rpartition(".")[0])
    return not parent or (parent not in modules and not (grandparent and experts.holds_experts(grandparent)))


def places_of(model: nn.Module, sources: Iterable[str], joined_into: JoinedInto) -> dict[str, Place]:
    """By the layer's path. Raises Left if a stored weight has no place."""
    modules, parameters = dict(model.named_modules()), dict(model.named_parameters())
    places: dict[str, Place] = {}
    for source in sources:
        own = modules.get(source)
        joined = (joined_into(source) or _split_from(source, modules)) if own is None else None
        if own is not None and _is_linear(own):
            target, at = f"{source}.weight", (0, 0)
        elif source in parameters:
            target, at = source, (0, 0)
        elif joined and joined[0] in parameters:
            target, at = joined[0], (int(source.split(".")[-2]), joined[1])
        elif own is None and _is_unused(source, modules):
            continue
        else:
            raise Left(f"{source} is quantised, but is neither a plain linear layer nor an expert")
        path, _, name = target.rpartition(".")
        places.setdefault(path, Place(path, modules[path])).sources.setdefault(name, {})[at] = source
    if not places:
        raise NothingPacked("none of its weights is packed")
    return places
