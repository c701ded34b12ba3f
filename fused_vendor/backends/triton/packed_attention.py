"""`varlen_attention` and `paged_attention` in Triton, for any strides and dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.triton import launch
from fused_vendor.backends.triton.attention_configs import (
    MAX_SPANS,
    MERGE_ENTRY,
    POINTER_TILES,
    Config,
    decline_width,
    merge_call,
    sinks_pointer,
    spans_to_fill,
    with_every_split,
)
from fused_vendor.backends.triton.calls import Integer, KernelCall, Pointer, stride_arguments
from fused_vendor.backends.triton.launch import Run, TritonImplementation
from fused_vendor.core.layouts import Output
from fused_vendor.core.op import Launch, Resize, Sizes, Tensors, Variant
from fused_vendor.core.problems.attention import PackedAttentionProblem as Problem
from fused_vendor.core.reasons import Decline

CONFIGS = with_every_split(*POINTER_TILES)
INDICES = Pointer(torch.int32, 4)
STRIDES = ("q_strides", "k_strides", "v_strides", "table_stride")
# In a decode step, one long sequence would keep a few SMs busy after all others have ended. So keys are split
# into spans of this length, while that makes at most so many programs for each SM.
LONG_SPAN, PROGRAMS_PER_SM = 4096, 16


def _span_counter(problem: Problem, config: Config) -> Callable[[int, int, int], int]:
    """A function of the tokens, the sequences and the most keys."""
    group, k_heads, sm_count, block = problem.group, problem.k_heads, problem.device.sm_count, config.queries
    longest = problem.reach[0] + problem.max_seqlen_q
    longest = min(longest, problem.max_seqlen_k or longest)

    def count(tokens: int, sequences: int, keys: int) -> int:
        keys, rows = min(keys, longest), tokens * group
        blocks = k_heads * max(sequences, rows // block, 1)
        spans = spans_to_fill(sm_count, blocks, rows // (sequences or 1), keys)
        if rows > block * sequences:
            return spans
        return max(spans, min(MAX_SPANS, keys // LONG_SPAN, PROGRAMS_PER_SM * sm_count // blocks))

    return count


def _programs(tokens: int, sequences: int, k_heads: int, group: int, config: Config) -> int:
    """`owner_of` in the kernel says why these are enough."""
    return (tokens * group // config.queries + sequences + 2) * k_heads * config.spans


def _strides(problem: Problem) -> tuple[Any, ...]:
    """The compiler learns only whether all rows are aligned, so most layouts share one kernel."""
    q, k, v = (each.strides for each in (problem.q, problem.k, problem.v))
    multiple = 8 if math.gcd(*q[:-1], *k[:-1], *v[:-1]) % 8 == 0 else 1
    if problem.table is None:
        k, v = (0, *k), (0, *v)
    own = [
        (*[Integer(step, multiple) for step in each[:-1]], *stride_arguments(each[-1])) for each in (q, k, v)
    ]
    return (*own, problem.table and Integer(problem.table.strides[0]))


class TritonPackedAttention(TritonImplementation[Problem]):
    entries = (("triton_kernels/packed_attention.py", "packed_attention"), MERGE_ENTRY)

    def decline(self, problem: Problem) -> Decline | None:
        tokens, heads = problem.tokens, problem.heads
        programs = _programs(tokens, problem.sequences, problem.k_heads, problem.group, POINTER_TILES[-1])
        extents = (programs * MAX_SPANS, tokens * heads, tokens + problem.most_keys, problem.k.shape[0])
        return decline_width(problem) or decline_extents(*extents)

    def configs(self, problem: Problem) -> Sequence[str]:
        """Of the splits, only the one that fills the GPU."""
        sizes = problem.tokens, problem.sequences, problem.most_keys
        # The addresses of 64 wide keys would not fit in the registers.
        tiles = [tile for tile in POINTER_TILES[problem.widest > 128 :] if tile.fits(problem)]
        pairs = [(replace(tile, spans=_span_counter(problem, tile)(*sizes)), tile) for tile in tiles]
        return list({each.name: None for pair in pairs for each in pair})

    def accepts(self, problem: Problem, config: str) -> bool:
        return config in CONFIGS and CONFIGS[config].fits(problem)

    def variant_of(self, problem: Problem, config: str | None) -> Variant | None:
        if config is None:
            return None
        count, page = _span_counter(problem, CONFIGS[config]), problem.page_size
        return lambda sizes: count(sizes[1], sizes[2], sizes[4] * page if page else sizes[3])

    def kernel_calls(self, problem: Problem, config: str) -> Sequence[KernelCall]:
        return self._both_calls(problem, CONFIGS[config])[: 1 + (CONFIGS[config].spans > 1)]

    def _both_calls(self, problem: Problem, chosen: Config) -> list[KernelCall]:
        tokens, heads, v_width = problem.out_shape
        out = Output(problem.out_shape, problem.dtype)
        parts = Output((tokens * heads, 1, chosen.spans, v_width + 2), torch.float32)
        sizes = {
            "tokens": tokens,
            "sequences": problem.sequences,
            "pages": problem.k.shape[0],
            "most_keys": problem.most_keys,
        }
        scalars = chosen.scalars(problem)
        attend = KernelCall(
            "packed_attention",
            "packed_attention",
            programs=_programs(tokens, problem.sequences, problem.k_heads, problem.group, chosen),
            tensors=[
                *map(Pointer.to, (problem.q, problem.k, problem.v)),
                *(
                    INDICES if problem.table else None,
                    INDICES,
                    INDICES,
                    sinks_pointer(problem),
                    Pointer.to(out),
                ),
            ],
            outputs=[parts if chosen.spans > 1 else out],
            scalars=scalars
            | {name: Integer(size, bits=32) for name, size in (sizes | {"spans": chosen.spans}).items()}
            | {
                **dict(zip(STRIDES, _strides(problem), strict=True)),
                "K_HEADS": problem.k_heads,
                "GROUP": problem.group,
                "PAGE": problem.page_size or 1,
            },
            options=chosen.options(problem),
            varying=(*STRIDES, *sizes),
        )
        # To the merge, each token is a batch with one query.
        of_merge = {
            "strides": (heads * v_width, v_width, 0, 1),
            "STACKED": 1,
            "heads": Integer(heads, bits=32),
            "q_length": 1,
        }
        return [attend, merge_call(problem, parts, out, scalars | of_merge)]

    def prepare(self, problem: Problem, config: str) -> Launch:
        if CONFIGS[config].spans == 1:  # a later length may need the merge, and must not wait for a compiler
            launch.bind(self._both_calls(problem, CONFIGS[config])[1], problem.device)
        return super().prepare(problem, config)

    def join(self, problem: Problem, config: str, runs: Sequence[Run]) -> Run:
        if problem.out:
            run = self.join(replace(problem, out=None), config, runs)
            return lambda *tensors: tensors[-1].copy_(run(*tensors[:-1]))
        attend, merge = runs[0], runs[-1]
        if problem.table:
            return attend if len(runs) == 1 else lambda *tensors: merge(attend(*tensors), tensors[-1])
        if len(runs) == 1:
            return lambda q, k, v, *rest: attend(q, k, v, None, *rest)
        return lambda q, k, v, *rest: merge(attend(q, k, v, None, *rest), rest[-1])

    def resizer(self, problem: Problem, config: str, runs: Sequence[partial[Any]]) -> Resize:
        chosen, dtype, page, (_, heads, v_width) = (
            CONFIGS[config],
            problem.dtype,
            problem.page_size,
            problem.out_shape,
        )
        k_heads, group, spans, out_strides = (
            problem.k_heads,
            problem.group,
            chosen.spans,
            (heads * v_width, v_width, 1),
        )
        part_strides = (spans * (v_width + 2), spans * (v_width + 2), v_width + 2, 1)

        def resized(sizes: Sizes, _: Tensors) -> Run:
            _, tokens, sequences, rows, columns, q, k, v, table = sizes
            if page:
                varying = q, k, v, table[0], tokens, sequences, rows, columns * page
            else:
                varying = q, (0, *k), (0, *v), None, tokens, sequences, rows, rows
            attend = _programs(tokens, sequences, k_heads, group, chosen), varying, ()
            out = [((tokens, heads, v_width), out_strides, dtype)]
            if spans == 1:
                return self.join(problem, config, [partial(runs[0].func, *attend, out)])
            parts = [((tokens * heads, 1, spans, v_width + 2), part_strides, torch.float32)]
            merge = partial(runs[1].func, tokens * heads, runs[1].args[1], (), out)
            return self.join(problem, config, [partial(runs[0].func, *attend, parts), merge])

        return resized
