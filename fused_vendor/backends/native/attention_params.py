"""What both native attention kernels take. See cpp/native_fused/attention/params.h.

The structure starts with all that differs between the calls of one family, so that a new length only packs
that part again. Planning packs it in the same way, from the sizes that core/families.py would give.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from fused_vendor.backends.abi import extended, fields
from fused_vendor.core.op import Sizes
from fused_vendor.core.problems.attention import AnyAttention, AttentionProblem, PackedAttentionProblem

UNBOUNDED = 2**29  # counts of rows stay under this, and a window of this size hides nothing
HEADS_INSIDE = (0, 2, 1, 3)

# Gives the start of the structure, and the result's shape.
Packer = Callable[[Sizes], tuple[bytes, tuple[int, ...]]]


class Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3))  # batch, row and head


class Mask(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 4))  # batch, head, query and key


class Params(ctypes.Structure):
    _fields_: ClassVar[Any] = (
        *fields(Heads, "q", "k", "v", "out"),
        ("mask", Mask),
        *fields(ctypes.c_void_p, "sinks", "query_offsets", "key_offsets", "key_counts", "table"),
        ("table_stride", ctypes.c_int64),
        *fields(ctypes.c_int32, "sequences", "heads", "key_heads", "width", "query_rows", "key_rows"),
        *fields(ctypes.c_int32, "pages", "table_width", "max_queries", "max_keys"),
        *fields(
            ctypes.c_int32, "left", "right", "few_queries", "clears_padding", "has_float_sinks", "sm_count"
        ),
        *fields(ctypes.c_float, "scale", "softcap"),
    )


DecodeParams = extended(Params, *fields(ctypes.c_int64, "cluster", "workspace_bytes"))
PrefillParams = extended(
    Params,
    ("workspace", ctypes.c_void_p),
    ("workspace_bytes", ctypes.c_int64),
    ("pack", ctypes.c_int32),
    ("summary", ctypes.c_void_p),
)
# Params up to `max_keys`, and what PrefillParams adds. They skip the addresses, which each call fills in.
_START = struct.Struct("8x3q" * 4 + "8x4q" + "40xq10i")
PREFILL_END = struct.Struct("8xqi12x")


def options_of(problem: AnyAttention, few_queries: int, clears_padding: bool) -> bytes:
    """The rest of Params."""
    left, right = (min(side, UNBOUNDED) for side in problem.reach)
    params = Params(
        left=left,
        right=right,
        few_queries=few_queries,
        clears_padding=clears_padding,
        has_float_sinks=problem.sinks is not None and problem.sinks.dtype == torch.float32,
        sm_count=problem.device.sm_count,
        scale=problem.scale,
        softcap=problem.softcap or 0,
    )
    return bytes(params)[_START.size :]


def dense_sizes(problem: AttentionProblem) -> Sizes:
    q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
    mask_strides = mask and mask.broadcast(mask.shape)
    return None, q.shape[0], q.shape[2], k.shape[2], q.strides, k.strides, v.strides, mask_strides


def dense_packer(problem: AttentionProblem) -> Packer:
    heads, key_heads, width = problem.q.shape[1], problem.k.shape[1], problem.q.shape[3]
    has_heads_inside, pack = problem.out_order == HEADS_INSIDE, _START.pack

    def packed(sizes: Sizes) -> tuple[bytes, tuple[int, ...]]:
        _, batch, queries, keys, q, k, v, mask = sizes
        out_row, out_head = (heads * width, width) if has_heads_inside else (width, queries * width)
        start = pack(
            q[0], q[2], q[1], k[0], k[2], k[1], v[0], v[2], v[1], heads * queries * width, out_row, out_head,
            *(mask or (0, 0, 0, 0)), 0,
            batch, heads, key_heads, width, queries, keys, 0, 0, queries, keys,
        )  # fmt: skip
        return start, (batch, heads, queries, width)

    return packed


def packed_sizes(problem: PackedAttentionProblem) -> Sizes:
    q, k, v, table = problem.q, problem.k, problem.v, problem.table
    counts = problem.tokens, problem.sequences, k.shape[0], table.shape[1] if table else 0
    return None, *counts, q.strides, k.strides, v.strides, table and table.strides


def packed_packer(problem: PackedAttentionProblem) -> Packer:
    heads, key_heads, width, page_size = problem.heads, problem.k_heads, problem.q.shape[2], problem.page_size
    max_queries, max_keys = (
        min(each or 1, UNBOUNDED) for each in (problem.max_seqlen_q, problem.max_seqlen_k)
    )
    pack = _START.pack

    def packed(sizes: Sizes) -> tuple[bytes, tuple[int, ...]]:
        _, tokens, sequences, rows, _, q, k, v, _ = sizes
        start = pack(
            0, q[0], q[1], 0, k[0], k[1], 0, v[0], v[1], 0, heads * width, width,
            0, 0, 0, 0, 0,
            sequences, heads, key_heads, width, tokens, rows, 0, 0, max_queries, min(max_keys, rows),
        )  # fmt: skip
        return start, (tokens, heads, width)

    def paged(sizes: Sizes) -> tuple[bytes, tuple[int, ...]]:
        _, tokens, sequences, pages, columns, q, k, v, table = sizes
        start = pack(
            0, q[0], q[1], k[0], k[1], k[2], v[0], v[1], v[2], 0, heads * width, width,
            0, 0, 0, 0, table[0],
            sequences, heads, key_heads, width, tokens, page_size, pages, columns,
            max_queries, columns * page_size,
        )  # fmt: skip
        return start, (tokens, heads, width)

    return paged if problem.table else packed
