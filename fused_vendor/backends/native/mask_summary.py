"""The native prefill's pass over a mask as a launch of its own, and attention on what that leaves."""

import ctypes
import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fused_vendor import build
from fused_vendor.backends.abi import extended, fields
from fused_vendor.backends.native.attention import CONFIGS
from fused_vendor.backends.native.attention_layouts import NativeDenseAttention
from fused_vendor.backends.native.attention_params import UNBOUNDED, Mask
from fused_vendor.backends.native.attention_prefill import TILES
from fused_vendor.backends.summaries import TakesSummary
from fused_vendor.core.op import Implementation, Launch, Sizes, Tensors
from fused_vendor.core.problems.attention import AttentionProblem
from fused_vendor.core.problems.masks import MaskProblem, SummaryForm
from fused_vendor.core.reasons import Decline

SOURCE = "native_fused/attention/prefill_summary.cu"
# Of a build's definitions, only the keys in a block matter to this launch.
_SPECS = {each.keys: each.spec(torch.bfloat16, "dense", width) for width in TILES for each in TILES[width]}
_PARAMS = extended(
    ctypes.Structure,
    ("mask", Mask),
    ("summary", ctypes.c_void_p),
    ("summary_bytes", ctypes.c_int64),
    *fields(ctypes.c_int32, "batches", "heads", "queries", "keys"),
    ("run", ctypes.c_int64),
)
_pack = struct.Struct("8x4q8xq4iq").pack


class NativeMaskSummary(Implementation[MaskProblem]):
    backend = "native"
    entries = ((f"cpp/{SOURCE}", "summarize_mask"),)

    def decline(self, problem: MaskProblem) -> Decline | None:
        if problem.form.kind != "bits" or problem.form.keys not in _SPECS:
            return Decline("unsupported_operand", "it makes only the bits that the prefill kernel reads")
        *rows, keys = problem.mask.shape
        is_large = max(math.prod(rows), keys) >= UNBOUNDED
        return Decline("too_large", f"the rows and the keys must be under {UNBOUNDED}") if is_large else None

    def configs(self, problem: MaskProblem) -> Sequence[str]:
        return ["bits"]

    def builds(self, problem: MaskProblem, config: str) -> Sequence[build.BuildSpec]:
        keys = problem.form.keys
        return [replace(_SPECS[keys], name=f"native_mask_summary_{keys}", source=SOURCE)]

    def prepare(self, problem: MaskProblem, config: str) -> Launch:
        form = problem.form

        def packed(shape: Sequence[int], strides: Sequence[int]) -> tuple[bytes, tuple[int]]:
            words = form.words(shape)
            return _pack(*strides, 4 * words, *shape, form.queries), (words,)

        params, shape = packed(problem.mask.shape, problem.strides)
        run = build.launcher(
            self.builds(problem, config)[0],
            _PARAMS.from_buffer_copy(params),
            inputs=["mask.data"],
            outputs={"summary": (shape, torch.int32)},
            device_index=problem.device.index,
        )

        def resized(sizes: Sizes, _: Tensors) -> Any:
            params, shape = packed(*sizes[1:])
            return build.refitted(run, params, (shape,))

        return Launch(run, "summarize_mask", resized=resized)


class NativeSummarizedAttention(TakesSummary, NativeDenseAttention):
    def summary_form(self, problem: AttentionProblem, config: str) -> SummaryForm | None:
        if (tiles := CONFIGS[config].prefill) is None:
            return None
        pack, _ = self.prefill_needs(problem, tiles)
        return SummaryForm("bits", tiles.rows // pack, tiles.keys)
