"""What differs between the ops on the native attention kernels: how their sequences are laid out."""

from collections.abc import Callable, Hashable

import torch

from fused_vendor.backends.native import attention_params as abi
from fused_vendor.backends.native.attention import NativeAttention
from fused_vendor.backends.native.attention_decode import SHORT
from fused_vendor.backends.native.attention_params import HEADS_INSIDE, UNBOUNDED, Packer
from fused_vendor.backends.native.attention_prefill import PrefillTiles
from fused_vendor.core.op import Sizes, Variant
from fused_vendor.core.problems.attention import AttentionProblem, PackedAttentionProblem
from fused_vendor.core.reasons import Decline

# A batch with long queries does without the decode kernel if no keys are longer than those, or than this.
SHORT_KEYS = 1024


class NativeDenseAttention(NativeAttention[AttentionProblem]):
    layout = "dense"
    inputs = ("mask.data",)

    def group(self, problem: AttentionProblem) -> int:
        return problem.q.shape[1] // problem.k.shape[1]

    def queries(self, problem: AttentionProblem) -> int:
        return problem.q.shape[2]

    def largest_count(self, problem: AttentionProblem) -> int:
        return max(problem.blocks(1), problem.k.shape[2])

    def repeats_rows(self, problem: AttentionProblem) -> bool:
        return not problem.has_aligned_inputs

    def is_masked(self, problem: AttentionProblem) -> bool:
        return problem.mask is not None

    def has_summary(self, problem: AttentionProblem) -> bool:
        return problem.summary is not None

    def decline(self, problem: AttentionProblem) -> Decline | None:
        if problem.mask and problem.mask.dtype != torch.bool:
            return Decline("unsupported_operand", "the mask must be boolean")
        return super().decline(problem)

    def sizes(self, problem: AttentionProblem) -> tuple[Sizes, Packer]:
        return abi.dense_sizes(problem), abi.dense_packer(problem)

    def result(self, problem: AttentionProblem) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return problem.out_shape, HEADS_INSIDE if problem.out_order == HEADS_INSIDE else ()

    def prefill_needs(
        self, problem: AttentionProblem, tiles: PrefillTiles
    ) -> tuple[int, Callable[[Sizes], int]]:
        strides = abi.dense_sizes(problem)[-1]
        mask_heads = problem.q.shape[1] if strides and strides[1] else 1
        pack = tiles.pack(self.group(problem), mask_heads > 1)
        width, sm_count = problem.widest, problem.device.sm_count

        def workspace(sizes: Sizes) -> int:
            _, batch, queries, keys, _, _, _, mask = sizes
            matrices, rows = (
                ((batch if mask[0] else 1) * mask_heads, queries if mask[2] else 1)
                if mask and not problem.summary
                else (0, 0)
            )
            return tiles.parts_bytes(width, sm_count, keys) + tiles.dense_bytes(pack, keys, matrices, rows)

        return pack, workspace

    def variant_of(self, problem: AttentionProblem, config: str | None) -> Variant:
        heads, few, fitting = problem.q.shape[1], self.few_queries(problem), SHORT.rows // self.group(problem)

        def variant(sizes: Sizes) -> Hashable:
            _, batch, queries, keys = sizes[:4]
            return queries > few or (queries > fitting,), keys < UNBOUNDED > batch * heads * queries

        return variant


class NativePackedAttention(NativeAttention[PackedAttentionProblem]):
    def __init__(self, *, paged: bool) -> None:
        self.layout = "paged" if paged else "packed"
        self.inputs = ("table", "query_offsets", "key_counts") if paged else ("query_offsets", "key_offsets")

    def group(self, problem: PackedAttentionProblem) -> int:
        return problem.group

    def queries(self, problem: PackedAttentionProblem) -> int:
        return problem.max_seqlen_q

    def largest_count(self, problem: PackedAttentionProblem) -> int:
        return max(
            (problem.tokens + problem.sequences) * problem.heads, problem.most_keys, problem.k.shape[0]
        )

    def repeats_rows(self, problem: PackedAttentionProblem) -> bool:
        return 0 in problem.q.strides + problem.k.strides + problem.v.strides

    def may_be_mixed(self, problem: PackedAttentionProblem) -> bool:
        longest = max(SHORT_KEYS, problem.max_seqlen_q)
        return problem.sequences > 1 and (problem.max_seqlen_k is None or problem.max_seqlen_k > longest)

    def decline(self, problem: PackedAttentionProblem) -> Decline | None:
        if problem.sequences == 0 or problem.most_keys == 0:
            return Decline("empty_reduction", "there must be at least one sequence, and room for one key")
        if not problem.has_dense_result:
            return Decline("unaligned", "out must be contiguous and 16-byte aligned")
        return super().decline(problem)

    def sizes(self, problem: PackedAttentionProblem) -> tuple[Sizes, Packer]:
        return abi.packed_sizes(problem), abi.packed_packer(problem)

    def result(self, problem: PackedAttentionProblem) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return problem.out_shape, ()

    def prefill_needs(
        self, problem: PackedAttentionProblem, tiles: PrefillTiles
    ) -> tuple[int, Callable[[Sizes], int]]:
        pack = tiles.pack(problem.group)
        parts = tiles.parts_bytes(problem.widest, problem.device.sm_count)
        return pack, lambda sizes: parts + tiles.plan_bytes(pack, sizes[1], sizes[2])

    def variant_of(self, problem: PackedAttentionProblem, config: str | None) -> Variant:
        """The hints are the same throughout a family, and none of its members is too large."""
        return lambda sizes: (sizes[2] > 1, 0 in sizes[5] or 0 in sizes[6] or 0 in sizes[7])
