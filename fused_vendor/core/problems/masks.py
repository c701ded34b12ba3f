"""A boolean mask's summary, which tells an attention kernel the blocks that it can leave out."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Strided
from fused_vendor.core.problems import power_of_two_at_least


class SummaryForm(NamedTuple):
    """How a summary is laid out, in int32 words. A kernel reads one only in its own form.

    Triton's attention reads "lists", and the native prefill kernel "bits".
    Both leave out each dimension along which the mask has a stride of 0.
    """

    kind: str
    queries: int  # in a block
    keys: int

    @classmethod
    def named(cls, name: str) -> "SummaryForm":
        if not (found := re.fullmatch(r"(lists|bits)_([1-9]\d*)x([1-9]\d*)", name)):
            raise ValueError(f"form must be such as 'lists_64x64' or 'bits_64x128', got {name!r}")
        return cls(found[1], int(found[2]), int(found[3]))

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.queries}x{self.keys}"

    @property
    def bit_words(self) -> int:
        """For each query and block of keys."""
        return 8 if self.keys > 128 else 4

    def words(self, shape: Sequence[Any]) -> Any:
        """Enough for a mask of [batch, head, query, key], with any strides."""
        batch, heads, queries, keys = shape
        high, wide = (queries + self.queries - 1) // self.queries, (keys + self.keys - 1) // self.keys
        if self.kind == "lists":
            return batch * heads * high * 2 * (1 + wide)
        return batch * heads * wide * (queries * self.bit_words + (high + 3) // 4)


@dataclass(frozen=True)
class MaskProblem:
    device: DeviceFacts
    mask: Strided  # [batch, head, query, key]
    form: SummaryForm

    @property
    def dtype(self) -> torch.dtype:
        return self.mask.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        return self.mask.broadcast(self.mask.shape)

    def bucket(self) -> str:
        return f"{power_of_two_at_least(math.prod(self.mask.shape))},{self.form.name}"
