"""The problem that `attention` poses."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Strided
from fused_vendor.core.problems import power_of_two_at_least

# SDPA's kernels put the batch and the heads on grid dimensions that end here.
MAX_SDPA_GRID = 65535


def is_regular(batch: int, queries: int, keys: int) -> bool:
    """cuDNN takes milliseconds to plan each new shape, so it gets only shapes from this small set."""
    return queries % 512 == 0 and keys % 512 == 0 and batch & (batch - 1) == 0


@dataclass(frozen=True)
class AttentionProblem:
    """The operands are [batch, head, position, feature], whatever the rank of the call's."""

    device: DeviceFacts
    q: Strided
    k: Strided
    v: Strided
    mask: Strided | None  # broadcast to [batch, head, query, key]
    out_shape: tuple[int, ...]  # of the call's rank
    out_order: tuple[int, ...]
    causal: bool
    scale: float
    tf32: bool

    @property
    def dtype(self) -> torch.dtype:
        return self.q.dtype

    @property
    def widest(self) -> int:
        return max(self.q.shape[3], self.v.shape[3])

    @property
    def has_aligned_inputs(self) -> bool:
        """Whether TMA can read q, k and v."""
        return all(
            0 not in each.shape
            and each.has_aligned_rows()
            and all(stride or size == 1 for size, stride in zip(each.shape, each.strides, strict=True))
            for each in (self.q, self.k, self.v)
        )

    def blocks(self, queries: int) -> int:
        """How many blocks of that many queries cover all heads."""
        batch, heads, length, _ = self.q.shape
        return batch * heads * math.ceil(length / queries)

    def with_groups_as_queries(self) -> AttentionProblem:
        """With one query, the heads that share keys can be the queries of one head, which reads them once."""
        (batch, heads, queries, _), k_heads = self.q.shape, self.k.shape[1]
        if queries > 1 or heads == k_heads or self.causal:
            return self

        def regrouped(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.squeeze(2).unflatten(1, (k_heads, heads // k_heads))

        return replace(
            self,
            q=self.q.viewed(regrouped),
            mask=self.mask and self.mask.viewed(regrouped),
            out_shape=(batch, k_heads, heads // k_heads, self.v.shape[3]),
        )

    def bucket(self) -> str:
        batch, heads, queries, width = self.q.shape
        sizes = [*map(power_of_two_at_least, (batch * heads, queries, self.k.shape[2])), width]
        return ",".join(["x".join(map(str, sizes)), *["causal"] * self.causal, *["mask"] * bool(self.mask)])
