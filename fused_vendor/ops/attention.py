"""Scaled dot-product attention."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.backends.native.attention_layouts import NativeDenseAttention
from fused_vendor.backends.triton.attention import TritonAttention
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import HasFamilies, Member, Signatures, by_lengths
from fused_vendor.core.layouts import VECTOR_BYTES, Output, Strided, alignment_of, dense_strides, in_order
from fused_vendor.core.op import MakeTensor, Op, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.attention import MAX_SDPA_GRID, AttentionProblem
from fused_vendor.core.traits import CopiesOperands, DeclaresResults, FusedInTorch
from fused_vendor.ops import attention_operands as forms
from fused_vendor.ops.attention_operands import broadcast, in_four_dims, leading_shapes
from fused_vendor.ops.attention_scoring import SCHEMA, Scoring, Window, check_sinks, scoring_options
from fused_vendor.ops.common import contiguous_rows, widened
from fused_vendor.runtime import dispatch


def _result_order(q: Tensor) -> tuple[int, ...]:
    """Heads stay inside positions if they are so in q. Joining them afterwards then needs no copy."""
    is_interleaved = q.dim() == 4 and q.shape[1] > 1 and q.shape[2] > 1 and 0 < q.stride(1) < q.stride(2)
    return (0, 2, 1, 3) if is_interleaved else tuple(range(q.dim()))


def _with_band(mask: Tensor | None, q: Tensor, k: Tensor, scoring: Scoring) -> Tensor | None:
    """The mask, with causality and the window in it."""
    if not scoring.is_banded:
        return mask
    queries, keys = (torch.arange(each.shape[-2], device=q.device) for each in (q, k))
    band = scoring.band(queries[:, None], keys)
    if mask is None:
        return band
    return mask & band if mask.dtype == torch.bool else torch.where(band, mask, -math.inf)


def _is_aligned(tensor: Tensor) -> bool:
    """SDPA's kernels fault on other rows."""
    steps = (tensor.storage_offset(), *tensor.stride()[:-1])
    return tensor.stride(-1) == 1 and all([step % 8 == 0 for step in steps]) and 0 not in steps[1:]


def _aligned(tensor: Tensor) -> Tensor:
    return tensor if _is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def _suits_sdpa(q: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> bool:
    return (
        q.numel() > 0
        and v.numel() > 0
        and (scale is None or scale > 0)
        and (mask is None or mask.dtype == torch.bool)  # SDPA does not promise what finfo.min gives
        and all([size <= MAX_SDPA_GRID for size in (math.prod(q.shape[:-3]), *q.shape[-3:-2])])
    )


class Attention(Op[AttentionProblem], CopiesOperands, DeclaresResults, FusedInTorch, HasFamilies):
    name = "attention"
    tensor_names = ("q", "k", "v", "mask", "sinks")
    option_schema = SCHEMA
    trailing = (1, 3)
    autocast_names = ("q", "k", "v")
    autocast_widened = ("mask", "sinks")
    implementations = (NativeDenseAttention(), TritonAttention())

    def check(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None, *options: Any
    ) -> None:
        checks.check_tensor("q", q, checks.DTYPES)
        checks.check_operand("k", k, q)
        checks.check_operand("v", v, q)
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            forms.check_rank(name, tensor)
        checks.check_shape("k", k, (*k.shape[:-1], q.shape[-1]))
        checks.check_shape("v", v, (*v.shape[:-2], k.shape[-2], v.shape[-1]))
        logits = (*leading_shapes(q, k, v)[0], q.shape[-2], k.shape[-2])
        checks.check_broadcast("mask", mask, q, logits, torch.bool, torch.float32)
        check_sinks(sinks, q, logits[-3] if len(logits) > 3 else 1)
        Scoring(*options).check()

    def reference(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None, *options: Any
    ) -> Tensor:
        q, k, v = broadcast(q, k, v)
        if q.dim() > 3 and k.shape[-3] != q.shape[-3]:
            k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
        scoring = Scoring(*options)
        if sinks is not None:
            sinks = sinks[:, None, None] if q.dim() > 3 else sinks
        mask = _with_band(mask, q, k, scoring)
        weights, _ = scoring.weights(scoring.logits(widened(q) @ widened(k).mT, q.shape[-1]), mask, sinks)
        return in_order(weights.to(v.dtype) @ v, _result_order(q))

    def in_torch(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None, *options: Any
    ) -> Tensor:
        q, k, v = broadcast(q, k, v)
        scoring = Scoring(*options)
        causal, scale = scoring.causal, scoring.scale
        if sinks is not None or scoring.softcap is not None or not _suits_sdpa(q, v, mask, scale):
            return self.reference(q, k, v, mask, sinks, *options)
        operands = [_aligned(in_four_dims(each)) for each in (q, k, v)]
        is_grouped = bool(operands[0].shape[1] != operands[1].shape[1])
        sees_nothing = None
        if mask is not None or scoring.has_window:
            mask = _with_band(mask, q, k, scoring)
        if mask is not None:
            mask = mask[(None,) * (q.dim() - mask.dim())]
            mask = in_four_dims(mask.expand(*q.shape[:-3], -1, -1, -1) if q.dim() > 4 else mask)
            sees_nothing = ~mask.any(-1, keepdim=True)  # SDPA does not promise zeros there
            visible, causal = (mask | sees_nothing).expand(-1, -1, -1, k.shape[-2]), False
            # For cuDNN, SDPA would turn False into a finite number, which a large logit outweighs.
            mask = q.new_full(visible.shape, -math.inf).masked_fill(visible, 0)
        result = F.scaled_dot_product_attention(
            operands[0], operands[1], operands[2], mask, is_causal=causal, scale=scale, enable_gqa=is_grouped
        )
        if sees_nothing is not None:
            result = result.masked_fill(sees_nothing, 0)
        return in_order(result.reshape(*q.shape[:-1], v.shape[-1]), _result_order(q))

    def shortcut(self, tensors: Tensors, options: Options) -> Callable[..., Tensor] | None:
        """The usual call needs no more than SDPA itself, and finding that out costs as much as SDPA."""
        (q, k, v, mask, sinks), (causal, scale, *beyond_sdpa) = tensors, options
        if any(each is not None for each in (sinks, *beyond_sdpa)):
            return None
        is_ready = all(_is_aligned(each) and alignment_of(each) == VECTOR_BYTES for each in (q, k, v))
        is_ready &= (q.shape[:-2], k.shape[:-2]) == leading_shapes(q, k, v) and k.shape[:-2] == v.shape[:-2]
        if not (is_ready and q.dim() == 4 and mask is None and _suits_sdpa(q, v, mask, scale)):
            return None
        order, is_grouped = _result_order(q), q.shape[1] != k.shape[1]
        strides = dense_strides(self.result_shape(*tensors), order)

        def run(q: Tensor, k: Tensor, v: Tensor, *_: None) -> Tensor:
            result = F.scaled_dot_product_attention(
                q, k, v, is_causal=causal, scale=scale, enable_gqa=is_grouped
            )
            return result if result.stride() == strides else in_order(result, order)

        return run

    def result_shape(self, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[int, ...]:
        return (*leading_shapes(q, k, v)[0], q.shape[-2], v.shape[-1])

    def results(self, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Output]:
        return [Output(self.result_shape(q, k, v), q.dtype, _result_order(broadcast(q, k, v)[0]))]

    def family(self, tensors: Tensors, signatures: Signatures) -> Member | None:
        return by_lengths(signatures)

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        return forms.batch_copies(tensors[:4]) | contiguous_rows(tensors, 4)

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> AttentionProblem:
        (q, k, v), mask = broadcast(*tensors[:3]), tensors[3]
        logits = (*q.shape[:-1], k.shape[-2])
        return AttentionProblem(
            device,
            q=Strided.of(in_four_dims(q)),
            k=Strided.of(in_four_dims(k)),
            v=Strided.of(in_four_dims(v)),
            mask=None if mask is None else Strided.of(in_four_dims(mask.expand(logits))),
            out_shape=self.result_shape(*tensors),
            out_order=_result_order(q),
            **Scoring(*options).fields(q, tensors[4]),
        )

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        def inputs(queries: int, keys: int, width: int = 64, k_heads: int = 2) -> tuple[Tensor, ...]:
            return make(2, 2, queries, width), make(2, k_heads, keys, width), make(2, k_heads, keys, width)

        yield Sample("plain", inputs(70, 128))
        yield Sample("causal", inputs(150, 150, 32), {"causal": True})
        yield Sample("grouped", inputs(5, 140, 40, k_heads=1), {"scale": 0.3})
        yield Sample("padding", (*inputs(40, 150), make(2, 1, 1, 150) > 0))
        yield Sample("causal_and_boolean", (*inputs(70, 50), make(2, 2, 70, 50) > 0), {"causal": True})
        yield Sample("additive", (*inputs(40, 80), make(2, 40, 80, scale=2)), {"scale": -0.2})
        yield Sample("no_heads", (make(3, 40, 24), make(3, 50, 24), make(3, 50, 72), make(3, 1, 50).float()))
        yield Sample("long_keys", (make(1, 4, 1, 32), *make(2, 1, 2, 1100, 32), make(1100) > 0))
        yield Sample("window", inputs(150, 140, 32), {"window": (70, 3), "softcap": 2.0})
        yield Sample("sinks", inputs(70, 90, 32, 1), {"causal": True, "window": (9, None), "sinks": make(2)})
        yield Sample("packed", tuple(make(2, 70, 3, 3, 32).permute(2, 0, 3, 1, 4)), {"causal": True})


ATTENTION = Attention()


@dispatch.register(ATTENTION)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """softmax(scale * q @ k.mT) @ v, on [..., H, S, D], [B, S, D] or [S, D], as torch's SDPA computes it.

    Leading dimensions broadcast, and k and v may have fewer heads than q, and another length. A boolean mask
    keeps where it is True, and a float mask is added. torch's `causal_upper_left` and `causal_lower_right`
    are masks too. With `causal`, query i sees the keys up to i. A query that sees no key gives zeros.

    With `window=(left, right)`, query i sees the keys from i - left to i + right, and None means no limit.
    Under `causal_lower_right`, the window too is counted from the end. With `softcap=c`, a scaled logit x
    becomes c * tanh(x / c) before any mask. `sinks` is [H]: one more logit for each head, with a value of 0.
    """
    options = scoring_options(causal, scale, window, softcap)
    if mask is not None and type(mask) is not Tensor and checks.is_causal_bias(mask):
        mask, options = forms.from_causal_bias(mask, q, k, options)
    return dispatch.call(ATTENTION, (q, k, v, mask, sinks), options, backend, config)
