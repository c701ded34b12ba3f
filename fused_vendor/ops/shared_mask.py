"""A boolean mask's summary, and attention that takes it. Layers that share a mask then summarise it once.

Only the patterns call these ops, so their names and arguments may change.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.backends.native.mask_summary import NativeMaskSummary, NativeSummarizedAttention
from fused_vendor.backends.triton.mask_summary import USUAL_FORM, TritonMaskSummary, TritonSummarizedAttention
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import HasFamilies, Member, Signatures, by_lengths
from fused_vendor.core.layouts import Output, Strided
from fused_vendor.core.op import MakeTensor, Options, Sample, Tensors
from fused_vendor.core.problems.attention import AttentionProblem
from fused_vendor.core.problems.masks import MaskProblem, SummaryForm
from fused_vendor.core.traits import DeclaresResults, FusedInTorch
from fused_vendor.ops.attention import ATTENTION
from fused_vendor.ops.common import PrivateOp

# With fewer elements than this, no count or offset of a mask is too large for a kernel.
_FAMILIAR_ELEMENTS = 2**28


def _in_blocks(mask: Tensor, dim: int, size: int) -> Tensor:
    """That dimension as [blocks, size]. Its last entry fills the last block."""
    count = mask.shape[dim]
    places = torch.arange(count + -count % size, device=mask.device).clamp(max=count - 1)
    return mask.index_select(dim, places).unflatten(dim, (-1, size))


def _lists(mask: Tensor, form: SummaryForm) -> Tensor:
    blocks = _in_blocks(F.pad(mask, (0, -mask.shape[2] % form.keys)), 1, form.queries).unflatten(
        3, (-1, form.keys)
    )
    is_whole = blocks.all((2, 4))
    is_listed = torch.stack((is_whole, blocks.any((2, 4)) & ~is_whole), 2).int()
    return torch.cat(
        (is_listed.sum(3, True), is_listed.argsort(dim=3, descending=True, stable=True)), 3
    ).int()


def _bits(mask: Tensor, form: SummaryForm) -> Tensor:
    blocks = _in_blocks(mask, 2, form.keys).transpose(1, 2)  # [matrix, block, query, key]
    tiles = _in_blocks(blocks, 2, form.queries)
    coverages = (tiles.any((3, 4)).byte() + tiles.all((3, 4))).transpose(1, 2).flatten()
    # Each of four lanes has a word for every 128 keys, with two neighbours of every eight in it.
    by_lane = _in_blocks(blocks, 3, 128).unflatten(4, (16, 4, 2)).permute(0, 1, 2, 5, 3, 4, 6).flatten(5)
    words = (by_lane.long() << torch.arange(32, device=mask.device)).sum(5).int()
    return torch.cat((words.flatten(), F.pad(coverages, (0, -len(coverages) % 4)).view(torch.int32)))


class MaskSummary(PrivateOp[MaskProblem], DeclaresResults, HasFamilies):
    """The mask is [batch, head, query, key]. The words that its form does not use may hold anything."""

    name = "_mask_summary"
    tensor_names = ("mask",)
    option_schema = ("str form",)
    implementations = (NativeMaskSummary(), TritonMaskSummary())
    constant_outputs = (0,)

    def check(self, mask: Any, form: str) -> None:
        checks.check_tensor("mask", mask, (torch.bool,))
        checks.check_dims("mask", mask, "B, H, S, keys")
        SummaryForm.named(form)

    def reference(self, mask: Tensor, form: str) -> Tensor:
        own, words = SummaryForm.named(form), self.result_shape(mask, form)[0]
        if not mask.numel():
            return mask.new_zeros(words, dtype=torch.int32)
        stored = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])].flatten(0, 1)
        summary = (_lists if own.kind == "lists" else _bits)(stored, own).flatten()
        return F.pad(summary, (0, words - len(summary)))

    def results(self, mask: Tensor, form: str) -> Sequence[Output]:
        return [Output((SummaryForm.named(form).words(mask.shape),), torch.int32)]

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> MaskProblem:
        return MaskProblem(device, Strided.of(tensors[0]), SummaryForm.named(options[0]))

    def family(self, tensors: Tensors, signatures: Signatures) -> Member | None:
        """The sizes are the bucket, and the mask's shape and strides."""
        shape, strides, *others = signatures[0]
        if len(shape) != 4 or not 0 < (count := math.prod(shape)) < _FAMILIAR_ELEMENTS:
            return None
        steps = (*[stride * (size > 1) for size, stride in zip(shape, strides, strict=True)],)
        if steps[3] != 1 or 1 in steps[:3]:
            return None
        return (steps[1] > 0, steps[2] > 0, *others), ((count - 1).bit_length(), shape, steps)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        yield Sample("lists", (make(2, 1, 70, 150) > -2, USUAL_FORM.name))
        yield Sample("bits", (make(1, 2, 70, 300) > -2, "bits_64x128"))


class SummarizedAttention(PrivateOp[AttentionProblem], DeclaresResults, FusedInTorch, HasFamilies):
    """`attention` on four dimensions, with no causality or window. `summary` is that of this very mask."""

    name = "_summarized_attention"
    tensor_names = (*ATTENTION.tensor_names, "summary")
    option_schema = ("float? scale", "str form")
    implementations = (NativeSummarizedAttention(), TritonSummarizedAttention())

    def _of_plain(self, *arguments: Any) -> tuple[Any, ...]:
        *tensors, _, scale, _ = arguments
        return *tensors, False, scale, None, None, None

    def check(self, *arguments: Any) -> None:
        (q, k, v, mask, _, summary, _, form), plain = arguments, self._of_plain(*arguments)
        ATTENTION.check(*plain)
        MASK_SUMMARY.check(mask, form)
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            checks.check_dims(name, tensor, "B, H, S, D")
        checks.check_shape("mask", mask, (*mask.shape[:3], k.shape[2]))
        checks.check_tensor("summary", summary, (torch.int32,))
        checks.check_device("summary", summary, q)
        checks.check_shape("summary", summary, MASK_SUMMARY.result_shape(mask, form))

    def reference(self, *arguments: Any) -> Tensor:
        return ATTENTION.reference(*self._of_plain(*arguments))

    def in_torch(self, *arguments: Any) -> Tensor:
        return ATTENTION.in_torch(*self._of_plain(*arguments))

    def results(self, *arguments: Any) -> Sequence[Output]:
        return ATTENTION.results(*arguments)

    def family(self, tensors: Tensors, signatures: Signatures) -> Member | None:
        member, summary = by_lengths(signatures[:-1]), signatures[-1]
        return member and summary and ((member[0], summary[1:]), member[1])

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> AttentionProblem:
        plain, summary = self._of_plain(*tensors, *options), Strided.of(tensors[-1])
        is_readable = summary.alignment == 16 and summary.strides == (1,)
        problem = ATTENTION.describe(device, plain[:5], plain[5:])
        return replace(problem, summary=SummaryForm.named(options[1]) if is_readable else None)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        for name, shape in (("padding", (2, 1, 1, 150)), ("rows", (2, 1, 70, 150))):
            mask, (k, v) = make(*shape) > -2, make(2, 2, 2, 150, 64)
            summary = MASK_SUMMARY.reference(mask, USUAL_FORM.name)
            yield Sample(name, (make(2, 4, 70, 64), k, v, mask, None, summary, None, USUAL_FORM.name))


MASK_SUMMARY, SUMMARIZED_ATTENTION = MaskSummary(), SummarizedAttention()
