"""The problems that `attention`, `varlen_attention` and `paged_attention` pose."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Strided
from fused_vendor.core.problems import MAX_EXTENT, power_of_two_at_least
from fused_vendor.core.problems.masks import SummaryForm

# SDPA's kernels put the batch and the heads on grid dimensions that end here.
MAX_SDPA_GRID = 65535


def is_regular(batch: int, queries: int, keys: int) -> bool:
    """cuDNN takes milliseconds to plan each new shape, so it gets only shapes from this small set."""
    return queries % 512 == 0 and keys % 512 == 0 and batch & (batch - 1) == 0


@dataclass(frozen=True)
class AnyAttention:
    """A logit is scaled, then capped, then masked. A query that sees no key gives zeros."""

    device: DeviceFacts
    q: Strided
    k: Strided
    v: Strided
    # One more logit for each of q's heads, neither scaled nor capped. Contiguous, in float32 or q's dtype.
    sinks: Strided | None
    causal: bool
    scale: float
    window: tuple[int | None, int | None]  # the keys seen before and after a query's own. None means all.
    softcap: float | None
    tf32: bool

    @property
    def dtype(self) -> torch.dtype:
        return self.q.dtype

    @property
    def widest(self) -> int:
        return max(self.q.shape[-1], self.v.shape[-1])

    @property
    def has_window(self) -> bool:
        return self.window != (None, None)

    @property
    def is_banded(self) -> bool:
        """Whether a query's position limits the keys that it sees."""
        return self.causal or self.has_window

    @property
    def reach(self) -> tuple[int, int]:
        """The window with causality folded in. A side with no limit is MAX_EXTENT, so mind int32's range."""
        left, right = (MAX_EXTENT if side is None else min(side, MAX_EXTENT) for side in self.window)
        return left, 0 if self.causal else right

    @property
    def features(self) -> list[str]:
        given = {"causal": self.causal, "window": self.has_window, "softcap": self.softcap}
        return [name for name, is_given in given.items() if is_given]


@dataclass(frozen=True)
class AttentionProblem(AnyAttention):
    """The operands are [batch, head, position, feature], whatever the rank of the call's.

    Query i lines up with key i.
    """

    mask: Strided | None  # broadcast to [batch, head, query, key]
    out_shape: tuple[int, ...]  # of the call's rank
    out_order: tuple[int, ...]
    summary: SummaryForm | None = None  # the form of the mask's summary, if the call brings one

    @property
    def is_sdpa(self) -> bool:
        """Whether it asks for nothing that SDPA lacks."""
        return not (self.has_window or self.softcap or self.sinks)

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
        """With one query, the heads that share keys can be the queries of one head, which reads them once.

        `sinks` stays as it is: it then has a value for each head and query.
        """
        (batch, heads, queries, _), k_heads = self.q.shape, self.k.shape[1]
        if queries > 1 or heads == k_heads or self.is_banded:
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
        return ",".join(["x".join(map(str, sizes)), *self.features, *["mask"] * bool(self.mask)])


@dataclass(frozen=True)
class PackedAttentionProblem(AnyAttention):
    """q and the dense result are [token, head, feature]. The last query lines up with the last key.

    | op | k and v | its tensors |
    | `varlen_attention` | [row, head, feature] | q, k, v, cu_seqlens_q, cu_seqlens_k, sinks |
    | `paged_attention` | [page, slot, head, feature] | q, k, v, block_table, cu_seqlens_q, seqlens_k, sinks |

    Offsets, lengths and each row of the table are contiguous int32, and may be aligned to only 4 bytes. Their
    values are clamped: a start to [0, rows], an end to [start, rows], a length to [0, `most_keys`] and a page
    to [0, pages - 1]. Rows of q that no sequence owns give zeros.
    """

    table: Strided | None  # [sequence, page]
    sequences: int
    # Hints for choosing a kernel and a grid, rounded up to powers of two. A sequence may be longer.
    max_seqlen_q: int
    max_seqlen_k: int | None  # `paged_attention` has none
    out: Strided | None = None  # a tensor for the result, which then comes after the op's own

    @property
    def tokens(self) -> int:
        return self.q.shape[0]

    @property
    def heads(self) -> int:
        return self.q.shape[1]

    @property
    def k_heads(self) -> int:
        return self.k.shape[-2]

    @property
    def group(self) -> int:
        return self.heads // self.k_heads

    @property
    def page_size(self) -> int | None:
        return self.k.shape[1] if self.table else None

    @property
    def most_keys(self) -> int:
        """No sequence has more. It is 0 for a cache with no pages."""
        if self.table is None or self.k.shape[0] == 0:
            return self.k.shape[0]
        return self.table.shape[1] * self.k.shape[1]

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return self.tokens, self.heads, self.v.shape[-1]

    @property
    def has_aligned_inputs(self) -> bool:
        """Whether every row of q, k and v is contiguous and starts on a multiple of 16 bytes."""
        return all(each.has_aligned_rows() for each in (self.q, self.k, self.v))

    @property
    def has_dense_result(self) -> bool:
        return self.out is None or (self.out.meta().is_contiguous() and self.out.has_aligned_rows())

    def bucket(self) -> str:
        lengths = map(power_of_two_at_least, (self.tokens, self.sequences, self.most_keys))
        sizes = [*lengths, self.heads, self.k_heads, self.q.shape[2]]
        return ",".join(["x".join(map(str, sizes)), *self.features])
