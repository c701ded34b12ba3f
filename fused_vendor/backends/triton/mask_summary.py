"""The Triton attention's lists of blocks as a launch of their own, and attention on such lists."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.summaries import TakesSummary
from fused_vendor.backends.triton.attention import (
    CONFIGS,
    TritonAttention,
    listing_call,
    lists_of,
    mask_multiple,
)
from fused_vendor.backends.triton.attention_configs import Config
from fused_vendor.backends.triton.calls import KernelCall
from fused_vendor.backends.triton.launch import Run, TritonImplementation
from fused_vendor.core.layouts import Output
from fused_vendor.core.op import Resize, Sizes, Tensors, Variant
from fused_vendor.core.problems import MAX_EXTENT
from fused_vendor.core.problems.attention import AttentionProblem
from fused_vendor.core.problems.masks import MaskProblem, SummaryForm
from fused_vendor.core.reasons import Decline

USUAL_FORM = SummaryForm("lists", 64, 64)


def _blocks_of(form: SummaryForm) -> Config:
    return Config("pointer", form.queries, form.keys, warps=8, stages=2)


class TritonMaskSummary(TritonImplementation[MaskProblem]):
    entries = (("triton_kernels/attention.py", "list_blocks"),)

    def decline(self, problem: MaskProblem) -> Decline | None:
        kind, *sides = problem.form
        if kind != "lists" or not {*sides} <= {16, 32, 64, 128}:
            return Decline("unsupported_operand", "it makes only the lists that Triton's attention reads")
        return decline_extents(problem.form.words(problem.mask.shape), *problem.mask.shape[2:])

    def configs(self, problem: MaskProblem) -> Sequence[str]:
        return ["lists"]

    def variant_of(self, problem: MaskProblem, config: str | None) -> Variant | None:
        return lambda sizes: mask_multiple(sizes[1][3], sizes[2], sizes[2][2] > 0)

    def kernel_calls(self, problem: MaskProblem, config: str) -> Sequence[KernelCall]:
        out = Output((problem.form.words(problem.mask.shape),), torch.int32)
        return [
            listing_call(
                problem.device, _blocks_of(problem.form), problem.mask, (MAX_EXTENT,) * 2, False, out
            )
        ]

    def resizer(self, problem: MaskProblem, config: str, runs: Sequence[partial[Any]]) -> Resize:
        form, blocks, run = problem.form, _blocks_of(problem.form), runs[0].func

        def resized(sizes: Sizes, tensors: Tensors) -> Run:
            _, shape, strides = sizes
            (programs, _), own = lists_of(blocks, False, shape, strides)
            outputs = [((form.words(shape),), (1,), torch.int32)]
            return partial(run, programs, (strides, own[4], *shape[2:]), (), outputs)

        return resized


class TritonSummarizedAttention(TakesSummary, TritonAttention):
    def summary_form(self, problem: AttentionProblem, config: str) -> SummaryForm | None:
        chosen = CONFIGS[config]
        takes_lists = chosen.sparsity == "list" and problem.q.shape[2] > 1  # or else heads may be its rows
        return SummaryForm("lists", chosen.queries, chosen.keys) if takes_lists else None
