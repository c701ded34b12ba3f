"""`attention` in Triton, for any strides and dtype."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.triton.calls import (
    Descriptor,
    Integer,
    KernelCall,
    Pointer,
    dependent_launch,
    stride_arguments,
)
from fused_vendor.backends.triton.gemm import dot_precision
from fused_vendor.backends.triton.launch import Run, TritonImplementation
from fused_vendor.core.layouts import Output, Strided, dense_strides
from fused_vendor.core.op import Resize, Sizes, Tensors, Variant
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.attention import AttentionProblem
from fused_vendor.core.reasons import Decline

MAX_HEAD_SIZE = 256
# Causal heads run in bands, so that long blocks start early while the band's keys stay in L2.
CAUSAL_BAND = 8
# The fp32 sums and logits that a thread can hold.
MAX_VALUES_PER_THREAD = 160
MAX_SPANS = 32
MIN_KEYS_TO_SPLIT = 512
# How many keys a program searches at a time, in a mask with one row and in one with a row for each query.
SEARCH_STEPS = (1024, 128)


def _block_cols(width: int) -> int:
    return max(16, power_of_two_at_least(width))


def _mask_multiple(keys: int, strides: Sequence[int], has_rows: bool) -> int:
    """What the keys and a mask's strides are all multiples of. Each value needs a kernel of its own, which
    only a mask with a row for each query is worth.
    """
    multiple = math.gcd(16, keys, *[each for each in strides if each != 1])
    return multiple if has_rows or multiple == 16 else 1


def _takes_more_keys(problem: AttentionProblem) -> bool:
    return problem.widest <= 64 and not (problem.mask or problem.causal)


@dataclass(frozen=True)
class Config:
    loads: str  # "tma" or "pointer"
    queries: int
    keys: int
    warps: int
    stages: int
    spans: int = 1  # how many programs share a block's keys
    skips: bool = False  # whether it leaves out the keys before and after those that the mask shows

    @property
    def name(self) -> str:
        split = f"_k{self.spans}" if self.spans > 1 else ""
        return (
            f"{self.loads}_{self.queries}x{self.keys}_w{self.warps}_s{self.stages}{split}"
            + "_skip" * self.skips
        )

    def suits(self, problem: AttentionProblem) -> bool:
        device, size = problem.device, problem.dtype.itemsize
        if self.loads == "tma" and not (device.is_hopper and problem.has_aligned_inputs and size == 2):
            return False
        if self.spans > 1 and (problem.causal or problem.k.shape[2] == 0):
            return False
        if self.skips and (problem.causal or not problem.mask or problem.mask.dtype != torch.bool):
            return False
        cols, v_cols = _block_cols(problem.q.shape[3]), _block_cols(problem.v.shape[3])
        if self.queries * (v_cols + self.keys) * size // 2 > MAX_VALUES_PER_THREAD * 32 * self.warps:
            return False
        stage = self.keys * (cols + v_cols) * size
        stage += self.queries * self.keys * problem.mask.dtype.itemsize if problem.mask else 0
        shared_bytes = self.queries * cols * size + self.stages * stage
        return device.kind == "cpu" or shared_bytes + 1024 <= device.shared_bytes

    def filling(self, problem: AttentionProblem) -> Config:
        """With the keys split so as to give each SM work."""
        problem = problem.with_groups_as_queries()
        batch, heads, queries, _ = problem.q.shape
        return replace(self, spans=self.spans_to_fill(problem, batch * heads, queries, problem.k.shape[2]))

    def spans_to_fill(self, problem: AttentionProblem, heads: int, queries: int, keys: int) -> int:
        """`heads` counts those of all batches. The interpreter counts as 4 SMs."""
        if problem.causal or keys < MIN_KEYS_TO_SPLIT:
            return 1
        # With few queries, one program for each SM saturates DRAM. With more, the merge is dearer.
        per_sm, shortest = (1, 128) if queries <= 16 else (2, 512)
        blocks = heads * -(-queries // self.queries) or 1
        return min(MAX_SPANS, keys // shortest, per_sm * (problem.device.sm_count or 4) // blocks) or 1

    def split(self, keys: int) -> tuple[int | None, int]:
        """The keys in a span, and how many spans that makes."""
        if self.spans == 1:
            return None, 1
        span = -(-keys // (self.spans * self.keys)) * self.keys
        return span, -(-keys // span)


TILES = (
    Config("tma", 64, 128, 4, 2),
    Config("tma", 64, 64, 4, 3),
    Config("tma", 64, 64, 4, 2),
    Config("pointer", 64, 64, 4, 3),
    Config("pointer", 64, 32, 4, 2),
    Config("pointer", 16, 16, 4, 1),
)
UNSPLIT = (*TILES, *[replace(each, skips=True) for each in TILES])
CONFIGS = {
    config.name: config
    for config in (replace(each, spans=spans) for spans in range(1, MAX_SPANS + 1) for each in UNSPLIT)
}


class TritonAttention(TritonImplementation[AttentionProblem]):
    entries = (("triton_kernels/attention.py", "attention"), ("triton_kernels/attention.py", "merge_spans"))

    def decline(self, problem: AttentionProblem) -> Decline | None:
        if problem.widest > MAX_HEAD_SIZE:
            return Decline("too_wide", f"the head size must be at most {MAX_HEAD_SIZE}")
        return decline_extents(problem.blocks(16), problem.q.shape[2], problem.k.shape[2])

    def configs(self, problem: AttentionProblem) -> Sequence[str]:
        """Of the splits, only the one that fills the GPU."""
        unsplit = [config for config in UNSPLIT if config.suits(problem)]
        return list({each.name: None for config in unsplit for each in (config.filling(problem), config)})

    def accepts(self, problem: AttentionProblem, config: str) -> bool:
        return config in CONFIGS and CONFIGS[config].suits(problem)

    def default_config(self, problem: AttentionProblem) -> str:
        """Blocks are small, so that one's softmax runs under another's products on the same SM."""
        takes_more_keys = _takes_more_keys(problem) and problem.k.shape[2] % 128 == 0
        configs = [
            CONFIGS[name] for name in self.configs(problem) if takes_more_keys or CONFIGS[name].keys <= 64
        ]
        # One query under a mask is a decode step, and a static cache is mostly empty.
        return max(configs, key=lambda each: each.skips and problem.q.shape[2] == 1).name

    def variant_of(self, problem: AttentionProblem, config: str | None) -> Variant | None:
        if config is None:
            return None
        regrouped, chosen = problem.with_groups_as_queries(), CONFIGS[config]
        heads, group = regrouped.q.shape[1], problem.q.shape[1] // regrouped.q.shape[1]
        has_rows = bool(regrouped.mask and regrouped.mask.broadcast(regrouped.mask.shape)[2])
        # The blocks of keys that this configuration takes, and those that the default can.
        blocks = min(64, chosen.keys), 128 if _takes_more_keys(problem) else chosen.keys

        def variant(sizes: Sizes) -> Hashable:
            _, batch, queries, keys, _, _, _, mask = sizes
            spans = chosen.spans_to_fill(problem, batch * heads, queries * group, keys)
            multiple = mask and _mask_multiple(keys, mask, has_rows)
            return spans, multiple, keys % blocks[0] == 0, keys % blocks[1] == 0

        return variant

    def kernel_calls(self, problem: AttentionProblem, config: str) -> Sequence[KernelCall]:
        out = Output(problem.out_shape, problem.dtype, problem.out_order)
        problem = problem.with_groups_as_queries()
        chosen, mask = CONFIGS[config], problem.mask
        batch, heads, q_length, width = problem.q.shape
        _, k_heads, k_length, v_width = problem.v.shape
        result = out.strided.viewed(lambda each: each.view(batch, heads, q_length, v_width))

        span, spans = chosen.split(k_length)
        written = Output((batch * heads, q_length, spans, v_width + 2), torch.float32) if span else out

        def operand(tensor: Strided, positions: int) -> Any:
            if chosen.loads == "pointer":
                return Pointer.to(tensor)
            strides = tuple(stride or 16 for stride in tensor.broadcast(tensor.shape)[:3])
            block = (1, 1, positions, _block_cols(tensor.shape[3]))
            return Descriptor(tensor.dtype, tensor.shape, (*strides, 1), block)

        operands = (problem.q, problem.k, problem.v, result)
        strides: list[Any] = [stride_arguments(*each.broadcast(each.shape)) for each in operands]
        steps = mask.broadcast(mask.shape) if mask else (0, 0, 0, 0)
        multiple = _mask_multiple(k_length, steps, steps[2] > 0) if mask else 1
        strides.insert(3, mask and tuple(1 if step == 1 else Integer(step, multiple) for step in steps))
        dependent = dependent_launch(problem.device)
        scalars: dict[str, Any] = {
            "strides": tuple(strides),
            "batches": Integer(batch, bits=32),
            "heads": Integer(heads, bits=32),
            "group": Integer(heads // k_heads, bits=32),
            "q_length": Integer(q_length, bits=32),
            "k_length": Integer(k_length, multiple, bits=32),
            "span": span and Integer.aligned(span, bits=32),
            "scale": problem.scale,
            "CAUSAL": problem.causal,
            "RAGGED": problem.causal or k_length % chosen.keys != 0,
            "FOLDED": problem.scale > 1e-30 and not (mask and mask.dtype.is_floating_point),
            "MASK_ROWS": chosen.queries if steps[2] else 1,
            "PRECISION": dot_precision(problem.tf32, problem.device),
            "WIDTH": width,
            "V_WIDTH": v_width,
            "COLS": _block_cols(width),
            "V_COLS": _block_cols(v_width),
            "BLOCK_M": chosen.queries,
            "BLOCK_N": chosen.keys,
            "BAND": CAUSAL_BAND if problem.causal else 1,
            "DEPENDENT": bool(dependent),
            "SEARCH_STEP": SEARCH_STEPS[steps[2] > 0] if chosen.skips else None,
        }
        inputs = map(operand, operands[:3], (chosen.queries, chosen.keys, chosen.keys))
        call = KernelCall(
            "attention",
            "attention",
            programs=problem.blocks(chosen.queries) * spans,
            tensors=[*inputs, Pointer.to(mask), Pointer.to(written)],
            outputs=[written],
            scalars=scalars,
            options={"num_warps": chosen.warps, "num_stages": chosen.stages} | dependent,
            varying=("strides", "batches", "q_length", "k_length", "span"),
        )
        if not span:
            return [call]
        merge = KernelCall(
            "attention",
            "merge_spans",
            programs=batch * heads * q_length,
            tensors=[Pointer.to(written), Pointer.to(out)],
            outputs=[out],
            scalars=scalars
            | {"strides": scalars["strides"][-1], "spans": Integer(spans, bits=32), "SPANS": MAX_SPANS},
            options={**dependent},
            varying=("strides", "q_length", "spans"),
        )
        return [call, merge]

    def join(self, problem: AttentionProblem, config: str, runs: Sequence[Run]) -> Run:
        return runs[0] if len(runs) == 1 else lambda *tensors: runs[1](runs[0](*tensors))

    def resizer(self, problem: AttentionProblem, config: str, runs: Sequence[partial[Any]]) -> Resize:
        chosen, dtype, heads = CONFIGS[config], problem.dtype, problem.with_groups_as_queries().q.shape[1]
        (_, all_heads, _, width), (_, k_heads, _, v_width) = problem.q.shape, problem.v.shape
        group, is_interleaved = all_heads // heads, problem.out_order == (0, 2, 1, 3)

        def resized(sizes: Sizes, _: Tensors) -> Run:
            _, batch, queries, keys, q, k, v, mask = sizes
            inner = (v_width, all_heads * v_width) if is_interleaved else (queries * v_width, v_width)
            out = (all_heads * queries * v_width, *inner, 1)
            outputs = [((batch, all_heads, queries, v_width), out, dtype)]
            if group > 1:  # as in with_groups_as_queries
                queries = group
                q, mask, out = [each and (each[0], each[1] * group, each[1], 1) for each in (q, mask, out)]
            span, spans = chosen.split(keys)
            extents = (
                ((batch, heads, queries, width), q),
                ((batch, k_heads, keys, width), k),
                ((batch, k_heads, keys, v_width), v),
            )
            programs = batch * heads * -(-queries // chosen.queries) * spans
            attend = programs, ((q, k, v, mask, out), batch, queries, keys, span), extents
            if not span:
                return partial(runs[0].func, *attend, outputs)
            parts = (batch * heads, queries, spans, v_width + 2)
            first = partial(runs[0].func, *attend, [(parts, dense_strides(parts), torch.float32)])
            merge = partial(runs[1].func, batch * heads * queries, (out, queries, spans), (), outputs)
            return self.join(problem, config, (first, merge))

        return resized
