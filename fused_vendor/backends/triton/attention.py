"""`attention` in Triton, for any strides and dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.triton.attention_configs import (
    MERGE_ENTRY,
    POINTER_TILES,
    Config,
    block_cols,
    decline_width,
    merge_call,
    sinks_pointer,
    spans_to_fill,
    with_every_split,
)
from fused_vendor.backends.triton.calls import (
    Descriptor,
    Integer,
    KernelCall,
    Pointer,
    caller,
    dependent_launch,
    stride_arguments,
)
from fused_vendor.backends.triton.launch import Run, TritonImplementation
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Output, Strided, dense_strides
from fused_vendor.core.op import Resize, Sizes, Tensors, Variant
from fused_vendor.core.problems.attention import AttentionProblem
from fused_vendor.core.reasons import Decline

# Causal heads run in bands, so that long blocks start early while the band's keys stay in L2.
CAUSAL_BAND = 8
# How many keys a program searches at a time, in a mask with one row and in one with a row for each query.
SEARCH_STEPS = (1024, 128)
LISTING_STEPS = (1024, 256)
# Up to this many queries, heads that share their keys are stacked into one product.
FEW_QUERIES = 16

TILES = (
    Config("tma", 64, 128, 4, 2),
    Config("tma", 64, 64, 4, 3),
    Config("tma", 64, 64, 4, 2),
    *POINTER_TILES,
)
UNSPLIT = [replace(each, sparsity=sparsity) for sparsity in (None, "skip", "list") for each in TILES]
CONFIGS = with_every_split(*UNSPLIT)


def mask_multiple(keys: int, strides: Sequence[int], has_rows: bool) -> int:
    """What the keys and a mask's strides are all multiples of. Each value needs a kernel of its own, which
    only a mask with a row for each query is worth.
    """
    multiple = math.gcd(16, keys, *[each for each in strides if each != 1])
    return multiple if has_rows or multiple == 16 else 1


def _takes_more_keys(problem: AttentionProblem) -> bool:
    return problem.widest <= 64 and not (problem.mask or problem.is_banded)


def _suits(config: Config, problem: AttentionProblem) -> bool:
    mask, is_half = problem.mask, problem.dtype.itemsize == 2
    if config.loads == "tma" and not (problem.device.is_hopper and problem.has_aligned_inputs and is_half):
        return False
    if config.spans > 1 and (problem.is_banded or problem.k.shape[2] == 0 or config.sparsity == "list"):
        return False
    if config.sparsity and not (mask and mask.dtype == torch.bool):
        return False
    if config.sparsity == "skip" and problem.is_banded:
        return False
    return config.fits(problem, mask.dtype.itemsize if mask else 0)


def _stackable(config: Config, problem: AttentionProblem) -> int:
    """How many heads are stacked if they have few queries. `with_groups_as_queries` has done that for one."""
    is_possible = not problem.is_banded and config.sparsity != "list"
    return problem.q.shape[1] // problem.k.shape[1] if is_possible else 1


def _stacked(config: Config, problem: AttentionProblem) -> int:
    return _stackable(config, problem) if problem.q.shape[2] <= FEW_QUERIES else 1


def _stacked_strides(strides: Sequence[int], stacked: int, queries: int) -> tuple[int, ...]:
    return strides[0], strides[1] * stacked, strides[2], strides[3], queries, strides[1]


def _spans(config: Config, problem: AttentionProblem, heads: int, queries: int, keys: int) -> int:
    """`heads` counts those of all batches."""
    if problem.is_banded:
        return 1
    return spans_to_fill(problem.device.sm_count, heads * -(-queries // config.queries), queries, keys)


def _filling(config: Config, problem: AttentionProblem) -> Config:
    """With the keys split so as to give each SM work."""
    problem = problem.with_groups_as_queries()
    (batch, heads, queries, _), stacked = problem.q.shape, _stacked(config, problem)
    spans = _spans(config, problem, batch * heads // stacked, queries * stacked, problem.k.shape[2])
    return replace(config, spans=spans)


def _split(config: Config, keys: int) -> tuple[int | None, int]:
    """The keys in a span, and how many spans that makes."""
    if config.spans == 1:
        return None, 1
    span = -(-keys // (config.spans * config.keys)) * config.keys
    return span, -(-keys // span)


def lists_of(
    config: Config, is_banded: bool, logits: Sequence[int], mask: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of what `list_blocks` writes, and the strides by which a block of queries finds its lists."""
    batch, heads, queries, keys = logits
    batch, heads = batch if mask[0] else 1, heads if mask[1] else 1
    row_blocks = -(-queries // config.queries) if mask[2] or is_banded else 1
    size = 2 * (1 + -(-keys // config.keys))
    strides = (
        heads * row_blocks * size * (batch > 1),
        row_blocks * size * (heads > 1),
        size * (row_blocks > 1),
    )
    return (batch * heads * row_blocks, size), (*strides, heads, row_blocks)


def _mask_strides(strides: Sequence[int], multiple: int) -> tuple[Any, ...]:
    return tuple(1 if step == 1 else Integer(step, multiple) for step in strides)


def listing_call(
    device: DeviceFacts, config: Config, mask: Strided, reach: Sequence[int], is_banded: bool, lists: Output
) -> KernelCall:
    """`mask` is [batch, head, query, key]."""
    steps, (*_, queries, keys) = mask.broadcast(mask.shape), mask.shape
    (programs, _), (*_, heads, row_blocks) = lists_of(config, is_banded, mask.shape, steps)
    multiple, dependent = mask_multiple(keys, steps, has_rows := steps[2] > 0), dependent_launch(device)
    return caller("attention", "list_blocks", programs, device, num_warps=8, num_stages=2, **dependent)(
        mask,
        outputs=[lists],
        varying=("strides", "row_blocks", "q_length", "k_length"),
        strides=_mask_strides(steps, multiple),
        heads=Integer(heads, bits=32),
        row_blocks=Integer(row_blocks, bits=32),
        q_length=Integer(queries, bits=32),
        k_length=Integer(keys, multiple, bits=32),
        window=tuple(Integer(side, bits=32) for side in reach),
        MASK_ROWS=config.queries if has_rows else 1,
        BLOCK_M=config.queries,
        BLOCK_N=config.keys,
        BLOCKS=LISTING_STEPS[has_rows] // config.keys,
        DEPENDENT=bool(dependent),
    )


class TritonAttention(TritonImplementation[AttentionProblem]):
    entries = (
        ("triton_kernels/attention.py", "attention"),
        ("triton_kernels/attention.py", "list_blocks"),
        MERGE_ENTRY,
    )

    def decline(self, problem: AttentionProblem) -> Decline | None:
        extents = problem.blocks(16), problem.q.shape[2], problem.k.shape[2]
        return decline_width(problem) or decline_extents(*extents)

    def configs(self, problem: AttentionProblem) -> Sequence[str]:
        """Of the splits, only the one that fills the GPU."""
        unsplit = [config for config in UNSPLIT if _suits(config, problem)]
        both = [each for config in unsplit for each in (_filling(config, problem), config)]
        return list({each.name: None for each in both if each.spans == 1 or _suits(each, problem)})

    def accepts(self, problem: AttentionProblem, config: str) -> bool:
        return config in CONFIGS and _suits(CONFIGS[config], problem)

    def default_config(self, problem: AttentionProblem) -> str:
        """Blocks are small, so that one's softmax runs under another's products on the same SM."""
        takes_more_keys = _takes_more_keys(problem) and problem.k.shape[2] % 128 == 0
        tile = next(each for each in TILES if (takes_more_keys or each.keys <= 64) and _suits(each, problem))
        chosen = _filling(tile, problem)
        if problem.mask and problem.mask.dtype == torch.bool:
            # A decode step is too short to pay for another launch.
            is_short = (problem.q.shape[2] <= FEW_QUERIES or chosen.spans > 1) and not problem.is_banded
            chosen = replace(chosen, sparsity="skip" if is_short else "list")
        return chosen.name

    def variant_of(self, problem: AttentionProblem, config: str | None) -> Variant | None:
        if config is None:
            return None
        regrouped, chosen = problem.with_groups_as_queries(), CONFIGS[config]
        heads, group = regrouped.q.shape[1], problem.q.shape[1] // regrouped.q.shape[1]
        steps = regrouped.mask.broadcast(regrouped.mask.shape) if regrouped.mask else (0, 0, 0, 0)
        stackable = _stackable(replace(chosen, sparsity=None), regrouped)
        # The blocks of keys that this configuration takes, and those that the default can.
        blocks = min(64, chosen.keys), 128 if _takes_more_keys(problem) else chosen.keys

        def variant(sizes: Sizes) -> Hashable:
            _, batch, queries, keys, _, _, _, mask = sizes
            stacked = stackable if (is_few := queries <= FEW_QUERIES) else 1
            spans = _spans(chosen, problem, batch * heads // stacked, queries * group * stacked, keys)
            has_rows = steps[2] > 0 or (stacked > 1 and steps[1] > 0)
            multiple = mask and (is_few, mask_multiple(keys, mask, has_rows))
            return stacked, spans, multiple, keys % blocks[0] == 0, keys % blocks[1] == 0

        return variant

    def kernel_calls(self, problem: AttentionProblem, config: str) -> Sequence[KernelCall]:
        out = Output(problem.out_shape, problem.dtype, problem.out_order)
        all_heads, problem = problem.q.shape[1], problem.with_groups_as_queries()
        chosen, mask = CONFIGS[config], problem.mask
        batch, heads, queries, _ = problem.q.shape
        _, k_heads, k_length, v_width = problem.v.shape
        result = out.strided.viewed(lambda each: each.view(*problem.q.shape[:3], v_width))
        stacked = _stacked(chosen, problem)
        heads, q_length = heads // stacked, queries * stacked

        span, spans = _split(chosen, k_length)
        written = Output((batch * heads, q_length, spans, v_width + 2), torch.float32) if span else out

        def operand(tensor: Strided, positions: int) -> Any:
            if chosen.loads == "pointer":
                return Pointer.to(tensor)
            strides = tuple(stride or 16 for stride in tensor.broadcast(tensor.shape)[:3])
            block = (1, 1, positions, block_cols(tensor.shape[3]))
            return Descriptor(tensor.dtype, tensor.shape, (*strides, 1), block)

        def row_strides(own: Sequence[int], arguments: Callable[..., tuple[Any, ...]]) -> tuple[Any, ...]:
            if stacked == 1:
                return arguments(*own)
            own = _stacked_strides(own, stacked, queries)
            return (*arguments(*own[:4]), Integer(queries, bits=32), *arguments(own[5]))

        def mask_arguments(*own: int) -> tuple[Any, ...]:
            return _mask_strides(own, multiple)

        of_q, of_k, of_v, of_result = (
            t.broadcast(t.shape) for t in (problem.q, problem.k, problem.v, result)
        )
        steps = mask.broadcast(mask.shape) if mask else (0, 0, 0, 0)
        has_rows = steps[2] > 0 or (stacked > 1 and steps[1] > 0)
        multiple = mask_multiple(k_length, steps, has_rows) if mask else 1
        strides = (
            row_strides(of_q, stride_arguments),
            stride_arguments(*of_k),
            stride_arguments(*of_v),
            row_strides(steps, mask_arguments) if mask else None,
            row_strides(of_result, stride_arguments),
        )
        lists, list_sizes = None, None
        if chosen.sparsity == "list":
            shape, list_sizes = lists_of(chosen, problem.is_banded, (batch, heads, q_length, k_length), steps)
            lists = Output(shape, torch.int32)
        shared = chosen.scalars(problem, bool(mask and mask.dtype.is_floating_point)) | {
            "STACKED": all_heads // heads,
            "heads": Integer(heads, bits=32),
            "q_length": Integer(q_length, bits=32),
            "k_length": Integer(k_length, multiple, bits=32),
            "MASK_ROWS": chosen.queries if has_rows else 1,
        }
        scalars = shared | {
            "strides": strides,
            "list_strides": tuple(Integer(each) for each in list_sizes[:3]) if list_sizes else None,
            "batches": Integer(batch, bits=32),
            "group": Integer(heads // k_heads, bits=32),
            "span": span and Integer.aligned(span, bits=32),
            "window": shared["window"] if problem.has_window else None,
            "CAUSAL": problem.causal and not problem.has_window,
            "RAGGED": not lists and (problem.is_banded or k_length % chosen.keys != 0),
            "BAND": CAUSAL_BAND if problem.causal else 1,
            "SEARCH_STEP": SEARCH_STEPS[has_rows] if chosen.sparsity == "skip" else None,
        }
        call = KernelCall(
            "attention",
            "attention",
            programs=batch * heads * -(-q_length // chosen.queries) * spans,
            tensors=[
                operand(problem.q, chosen.queries) if stacked == 1 else Pointer.to(problem.q),
                operand(problem.k, chosen.keys),
                operand(problem.v, chosen.keys),
                Pointer.to(mask),
                sinks_pointer(problem),
                Pointer.to(lists),
                Pointer.to(written),
            ],
            outputs=[written],
            scalars=scalars,
            options=chosen.options(problem),
            varying=("strides", "list_strides", "batches", "q_length", "k_length", "span"),
        )
        if span:
            return [call, merge_call(problem, written, out, shared | {"strides": strides[4]})]
        if not (lists and mask) or problem.summary:
            return [call]
        return [listing_call(problem.device, chosen, mask, problem.reach, problem.is_banded, lists), call]

    def join(self, problem: AttentionProblem, config: str, runs: Sequence[Run]) -> Run:
        first, second = runs[0], runs[-1]
        if problem.summary:  # the lists are the last of its tensors
            return first
        if len(runs) == 1:
            return lambda *tensors: first(*tensors, None)
        if CONFIGS[config].sparsity == "list":
            return lambda *tensors: second(*tensors, first(tensors[3]))
        return lambda *tensors: second(first(*tensors, None), tensors[4])

    def resizer(self, problem: AttentionProblem, config: str, runs: Sequence[partial[Any]]) -> Resize:
        chosen, dtype, regrouped = CONFIGS[config], problem.dtype, problem.with_groups_as_queries()
        (_, all_heads, _, width), (_, k_heads, _, v_width) = problem.q.shape, problem.v.shape
        group, is_interleaved = all_heads // regrouped.q.shape[1], problem.out_order == (0, 2, 1, 3)
        is_banded, stacked = problem.is_banded, _stacked(chosen, regrouped)
        heads = all_heads // group // stacked

        def resized(sizes: Sizes, _: Tensors) -> Run:
            _, batch, queries, keys, q, k, v, mask = sizes
            inner = (v_width, all_heads * v_width) if is_interleaved else (queries * v_width, v_width)
            out = (all_heads * queries * v_width, *inner, 1)
            outputs = [((batch, all_heads, queries, v_width), out, dtype)]
            if group > 1:  # as in with_groups_as_queries
                queries = group
                q, mask, out = [each and (each[0], each[1] * group, each[1], 1) for each in (q, mask, out)]
            elif stacked > 1:
                q, mask, out = [each and _stacked_strides(each, stacked, queries) for each in (q, mask, out)]
                queries *= stacked
            span, spans = _split(chosen, keys)
            extents = (
                ((batch, heads, queries, width), q),
                ((batch, k_heads, keys, width), k),
                ((batch, k_heads, keys, v_width), v),
            )[stacked > 1 :]  # a stacked q has no descriptor
            programs = batch * heads * -(-queries // chosen.queries) * spans
            strides = (q, k, v, mask, out)
            if chosen.sparsity == "list":
                shape, own = lists_of(chosen, is_banded, (batch, heads, queries, keys), mask)
                varying = strides, own[:3], batch, queries, keys, None
                second = partial(runs[-1].func, programs, varying, extents, outputs)
                if problem.summary:
                    return second
                lists = [(shape, (shape[1], 1), torch.int32)]
                first = partial(runs[0].func, shape[0], (mask, own[4], queries, keys), (), lists)
                return self.join(problem, config, (first, second))
            attend = programs, (strides, None, batch, queries, keys, span), extents
            if not span:
                return self.join(problem, config, (partial(runs[0].func, *attend, outputs),))
            parts = (batch * heads, queries, spans, v_width + 2)
            first = partial(runs[0].func, *attend, [(parts, dense_strides(parts), torch.float32)])
            merge = partial(runs[1].func, batch * heads * queries, (out, queries, spans), (), outputs)
            return self.join(problem, config, (first, merge))

        return resized
