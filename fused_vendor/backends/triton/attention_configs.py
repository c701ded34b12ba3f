"""The tiles of the Triton attention kernels, and the arguments that both kernels take."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from fused_vendor.backends.triton.calls import Integer, KernelCall, Pointer, dependent_launch
from fused_vendor.backends.triton.gemm import dot_precision
from fused_vendor.core.layouts import Output
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.attention import AnyAttention
from fused_vendor.core.reasons import Decline

MAX_HEAD_SIZE = 256
# The fp32 sums and logits that a thread can hold.
MAX_VALUES_PER_THREAD = 160
MAX_SPANS = 32
MIN_KEYS_TO_SPLIT = 512
MERGE_ENTRY = ("triton_kernels/attention.py", "merge_spans")


def block_cols(width: int) -> int:
    return max(16, power_of_two_at_least(width))


def decline_width(problem: AnyAttention) -> Decline | None:
    if problem.widest > MAX_HEAD_SIZE:
        return Decline("too_wide", f"the head size must be at most {MAX_HEAD_SIZE}")
    return None


@dataclass(frozen=True)
class Config:
    loads: str  # "tma" or "pointer"
    queries: int
    keys: int
    warps: int
    stages: int
    spans: int = 1  # how many programs share a block's keys
    # How it avoids what a boolean mask hides: "skip" leaves out the keys before and after those that it
    # shows, and "list" takes only the blocks that a first kernel has listed.
    sparsity: str | None = None

    @property
    def name(self) -> str:
        split = f"_k{self.spans}" if self.spans > 1 else ""
        sparsity = f"_{self.sparsity}" if self.sparsity else ""
        return f"{self.loads}_{self.queries}x{self.keys}_w{self.warps}_s{self.stages}{split}{sparsity}"

    def fits(self, problem: AnyAttention, mask_bytes: int = 0) -> bool:
        """In registers and in shared memory."""
        device, size = problem.device, problem.dtype.itemsize
        cols, v_cols = block_cols(problem.q.shape[-1]), block_cols(problem.v.shape[-1])
        if self.queries * (v_cols + self.keys) * size // 2 > MAX_VALUES_PER_THREAD * 32 * self.warps:
            return False
        stage = self.keys * ((cols + v_cols) * size + self.queries * mask_bytes)
        shared_bytes = self.queries * cols * size + self.stages * stage
        return device.kind == "cpu" or shared_bytes + 1024 <= device.shared_bytes

    def options(self, problem: AnyAttention) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages} | dependent_launch(problem.device)

    def scalars(self, problem: AnyAttention, adds_mask: bool = False) -> dict[str, Any]:
        width, v_width = problem.q.shape[-1], problem.v.shape[-1]
        return {
            "scale": problem.scale,
            "softcap": problem.softcap,
            "window": tuple(Integer(side, bits=32) for side in problem.reach),
            "HAS_LEFT": problem.window[0] is not None,
            "FOLDED": problem.scale > 1e-30 and not adds_mask and problem.softcap is None,
            "PRECISION": dot_precision(problem.tf32, problem.device),
            "WIDTH": width,
            "V_WIDTH": v_width,
            "COLS": block_cols(width),
            "V_COLS": block_cols(v_width),
            "BLOCK_M": self.queries,
            "BLOCK_N": self.keys,
            "DEPENDENT": bool(dependent_launch(problem.device)),
        }


POINTER_TILES = (
    Config("pointer", 64, 64, 4, 3),
    Config("pointer", 64, 32, 4, 2),
    Config("pointer", 16, 16, 4, 1),
)


def with_every_split(*configs: Config) -> dict[str, Config]:
    split = (replace(each, spans=spans) for spans in range(1, MAX_SPANS + 1) for each in configs)
    return {each.name: each for each in split}


def spans_to_fill(sm_count: int, blocks: int, queries: int, keys: int) -> int:
    """How many spans of each block's keys give every SM work. The interpreter counts as 4 SMs."""
    if keys < MIN_KEYS_TO_SPLIT:
        return 1
    # With few queries, one program for each SM saturates DRAM. With more, the merge is dearer.
    per_sm, shortest = (1, 128) if queries <= 16 else (2, 512)
    return min(MAX_SPANS, keys // shortest, per_sm * (sm_count or 4) // (blocks or 1)) or 1


def sinks_pointer(problem: AnyAttention) -> Pointer | None:
    return Pointer(problem.sinks.dtype, problem.sinks.dtype.itemsize) if problem.sinks else None


def merge_call(problem: AnyAttention, parts: Output, out: Output, scalars: dict[str, Any]) -> KernelCall:
    """`parts` is [batch * head, query, span, feature + 2]. Of `scalars`, `strides` are the result's."""
    return KernelCall(
        "attention",
        "merge_spans",
        programs=parts.shape[0] * parts.shape[1],
        tensors=[Pointer.to(parts), sinks_pointer(problem), Pointer.to(out)],
        outputs=[out],
        scalars=scalars | {"spans": Integer(parts.shape[2], bits=32), "SPANS": MAX_SPANS},
        options={**dependent_launch(problem.device)},
        varying=("strides", "q_length", "spans"),
    )
