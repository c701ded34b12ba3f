"""The problem of attention's three projections, with what follows them for each head."""

from dataclasses import dataclass, replace

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Layout, Strided
from fused_vendor.core.problems.gemm import GemmProblem


@dataclass(frozen=True)
class QkvProblem:
    device: DeviceFacts
    dtype: torch.dtype
    products: tuple[GemmProblem, ...]  # of q, k and v, on the same x
    head_size: int
    eps: float
    interleaved: bool
    norm_weights: tuple[Layout, ...]  # of q and k, or none
    tables: tuple[Layout, ...]  # the cosines and sines, or none
    caches: tuple[Strided, ...]  # of k and v, as [batch, head, slot, feature], or none
    position: Strided | None
    is_paged: bool = False  # then a cache's batches are its pages, and each row has a position of its own

    def as_one_product(self, tile_cols: int) -> GemmProblem:
        """The three side by side, each starting on a new tile.

        Its result keeps q's narrower rows, and so counts as one that threads store, as these kernels' do.
        """
        first, columns = self.products[0], sum(each.n + -each.n % tile_cols for each in self.products)
        return replace(first, out_shape=(*first.out_shape[:-1], columns))

    def bucket(self) -> str:
        steps = {"norm": self.norm_weights, "rotary": self.tables, "cache": self.caches}
        whole = self.as_one_product(1)
        # With q's narrower rows for its result, it would always be named unaligned.
        whole = replace(whole, out=replace(whole.out, row_stride=whole.n))
        return ",".join([whole.bucket(), *filter(steps.get, steps)])
