"""`attention` in Triton, for any strides and dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.triton.calls import (
    Descriptor,
    Integer,
    KernelCall,
    Pointer,
    stride_arguments,
)
from fused_vendor.backends.triton.gemm import dot_precision
from fused_vendor.backends.triton.launch import Run, TritonImplementation
from fused_vendor.core.layouts import Output, Strided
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


def _block_cols(width: int) -> int:
    return max(16, power_of_two_at_least(width))


@dataclass(frozen=True)
class Config:
    loads: str  # "tma" or "pointer"
    queries: int
    keys: int
    warps: int
    stages: int
    spans: int = 1  # how many programs share a block's keys

    @property
    def name(self) -> str:
        split = f"_k{self.spans}" if self.spans > 1 else ""
        return f"{self.loads}_{self.queries}x{self.keys}_w{self.warps}_s{self.stages}{split}"

    def suits(self, problem: AttentionProblem) -> bool:
        device, size = problem.device, problem.dtype.itemsize
        if self.loads == "tma" and not (device.is_hopper and problem.has_aligned_inputs and size == 2):
            return False
        if self.spans > 1 and (problem.causal or problem.k.shape[2] == 0):
            return False
        cols, v_cols = _block_cols(problem.q.shape[3]), _block_cols(problem.v.shape[3])
        if self.queries * (v_cols + self.keys) * size // 2 > MAX_VALUES_PER_THREAD * 32 * self.warps:
            return False
        stage = self.keys * (cols + v_cols) * size
        stage += self.queries * self.keys * problem.mask.dtype.itemsize if problem.mask else 0
        shared_bytes = self.queries * cols * size + self.stages * stage
        return device.kind == "cpu" or shared_bytes + 1024 <= device.shared_bytes

    def filling(self, problem: AttentionProblem) -> Config:
        """With the keys split so as to give each SM work. The interpreter counts as 4 SMs."""
        problem = problem.with_groups_as_queries()
        keys, sms = problem.k.shape[2], problem.device.sm_count or 4
        if problem.causal or keys < MIN_KEYS_TO_SPLIT:
            return self
        # With few queries, one program for each SM saturates DRAM. With more, the merge is dearer.
        per_sm, shortest = (1, 128) if problem.q.shape[2] <= 16 else (2, 512)
        spans = min(MAX_SPANS, keys // shortest, per_sm * sms // max(1, problem.blocks(self.queries)))
        return replace(self, spans=max(1, spans))


UNSPLIT = (
    Config("tma", 64, 128, 4, 2),
    Config("tma", 64, 64, 4, 3),
    Config("tma", 64, 64, 4, 2),
    Config("pointer", 64, 64, 4, 3),
    Config("pointer", 64, 32, 4, 2),
    Config("pointer", 16, 16, 4, 1),
)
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
        takes_more_keys = problem.widest <= 64 and not (problem.mask or problem.causal)
        takes_more_keys &= problem.k.shape[2] % 128 == 0
        return next(name for name in self.configs(problem) if takes_more_keys or CONFIGS[name].keys <= 64)

    def kernel_calls(self, problem: AttentionProblem, config: str) -> Sequence[KernelCall]:
        out = Output(problem.out_shape, problem.dtype, problem.out_order)
        problem = problem.with_groups_as_queries()
        chosen, mask = CONFIGS[config], problem.mask
        batch, heads, q_length, width = problem.q.shape
        _, k_heads, k_length, v_width = problem.v.shape
        result = out.strided.viewed(lambda each: each.view(batch, heads, q_length, v_width))

        span = math.ceil(k_length / chosen.spans / chosen.keys) * chosen.keys if chosen.spans > 1 else None
        spans = math.ceil(k_length / span) if span else 1
        written = Output((batch * heads, q_length, spans, v_width + 2), torch.float32) if span else out

        def operand(tensor: Strided, positions: int) -> Any:
            if chosen.loads == "pointer":
                return Pointer.to(tensor)
            strides = tuple(stride or 16 for stride in tensor.broadcast(tensor.shape)[:3])
            block = (1, 1, positions, _block_cols(tensor.shape[3]))
            return Descriptor(tensor.dtype, tensor.shape, strides, block)

        operands = (problem.q, problem.k, problem.v, mask, result)
        scalars: dict[str, Any] = {
            "strides": tuple(each and stride_arguments(*each.broadcast(each.shape)) for each in operands),
            "batches": Integer(batch, bits=32),
            "heads": Integer(heads, bits=32),
            "group": Integer(heads // k_heads, bits=32),
            "q_length": Integer(q_length, bits=32),
            "k_length": (Integer.aligned if mask else Integer)(k_length, bits=32),
            "span": span and Integer.aligned(span, bits=32),
            "scale": problem.scale,
            "CAUSAL": problem.causal,
            "RAGGED": problem.causal or k_length % chosen.keys != 0,
            "FOLDED": problem.scale > 1e-30 and not (mask and mask.dtype.is_floating_point),
            "MASK_ROWS": chosen.queries if mask and mask.broadcast(mask.shape)[2] else 1,
            "PRECISION": dot_precision(problem.tf32, problem.device),
            "WIDTH": width,
            "V_WIDTH": v_width,
            "COLS": _block_cols(width),
            "V_COLS": _block_cols(v_width),
            "BLOCK_M": chosen.queries,
            "BLOCK_N": chosen.keys,
            "BAND": CAUSAL_BAND if problem.causal else 1,
        }
        inputs = map(operand, operands[:3], (chosen.queries, chosen.keys, chosen.keys))
        call = KernelCall(
            "attention",
            "attention",
            programs=problem.blocks(chosen.queries) * spans,
            tensors=[*inputs, Pointer.to(mask), Pointer.to(written)],
            outputs=[written],
            scalars=scalars,
            options={"num_warps": chosen.warps, "num_stages": chosen.stages},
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
        )
        return [call, merge]

    def join(self, problem: AttentionProblem, config: str, runs: Sequence[Run]) -> Run:
        return runs[0] if len(runs) == 1 else lambda *tensors: runs[1](runs[0](*tensors))
