"""What a layer of experts does with an id that names none of them. In `moe`, such a choice adds nothing."""

from collections.abc import Callable

import torch
from torch import Tensor

from fused_vendor.integrations.stand_ins import is_same
from fused_vendor.integrations.verdicts import Left

_READINGS = ("ignored", "clamped", "indexed", "refused", "refused past a spare")


def read(ids: Tensor, count: int, reading: str) -> Tensor:
    """The ids for which `moe` does what the layer does. Where the layer raises an error, so does this."""
    if reading == "ignored":
        return ids
    if reading == "clamped":
        return ids.clamp(0, count - 1)
    numbers = torch.arange(count + (reading == "refused past a spare"), device=ids.device)
    return numbers[ids] if reading == "indexed" else numbers.gather(0, ids.flatten().long()).view(ids.shape)


def reading_of(run: Callable[[Tensor], Tensor], count: int) -> str:
    """`run` gives the layer's result for one token that chooses one id."""
    edges = {each: run(torch.tensor([[each]])) for each in (0, count - 1)}

    def outcome(stray: int, reading: str | None) -> Tensor | None:
        ids = torch.tensor([[stray]])
        try:
            return edges.get(int(read(ids, count, reading)), edges[0] * 0) if reading else run(ids)
        except (IndexError, RuntimeError):
            return None

    own = {each: outcome(each, None) for each in (-1, count, count + 1)}
    for reading in _READINGS:
        pairs = [(result, outcome(stray, reading)) for stray, result in own.items()]
        if all(result is None if ours is None else is_same(result, ours) for result, ours in pairs):
            return reading
    raise Left("it has its own use for an id that names no expert")
