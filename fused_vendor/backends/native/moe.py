"""`moe` on our own Hopper kernels. One library launches them all: see cpp/native_fused/moe/moe.cu."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from math import ceil, inf

import torch

from fused_vendor import build
from fused_vendor.backends.abi import SCALE_DTYPES, Operand, fields
from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.native.moe_configs import configs_of, default_config, is_transposed
from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.core.layouts import VECTOR_BYTES, Strided
from fused_vendor.core.op import Implementation, Launch, Sizes, Variant
from fused_vendor.core.problems.moe import MoeProblem
from fused_vendor.core.reasons import Decline
from fused_vendor.core.schemes import spans

MAX_EXPERTS = 1024  # the sort has a thread for each
UNSORTED_PAIRS = 32  # up to this many, the products find their own rows
TABLE_BYTES = 32  # for each pair
INPUTS = ("x", "gate_up", "down", "expert_ids", "expert_weights", "residual")
BIASES = ("gate_up_bias", "down_bias")
SCALES = ("gate_up_scale", "down_scale")
ZEROS = ("gate_up_zeros", "down_zeros")
ORDERS = ("gate_up_order", "down_order")


class MoeParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_int32, "tokens", "top_k", "experts", "width", "inner", "activation"),
        *fields(ctypes.c_int32, "has_wide_ids", "share_type", "fp32_out", "sm_count", "copies_rows"),
        ("weights_on_input", ctypes.c_int32),
        *fields(ctypes.c_float, "limit", "up_offset"),
        *fields(Operand, *INPUTS, *SCALES, *ZEROS, *BIASES),
        *fields(ctypes.c_void_p, *ORDERS, "out", "scratch"),
    )


def _stack(weight: Strided) -> Operand:
    """Each expert's matrix is a batch of rows."""
    return Operand(None, weight.strides[1], weight.strides[2], weight.shape[1], weight.strides[0])


def _parts(problem: MoeProblem) -> dict[str, Strided]:
    return {name: part for name in (*SCALES, *ZEROS) if (part := getattr(problem, name))}


def _params(problem: MoeProblem) -> MoeParams:
    layouts = {name: getattr(problem, name) for name in ("x", "expert_ids", "expert_weights", "residual")}
    return MoeParams(
        problem.tokens,
        problem.top_k,
        problem.experts,
        problem.width,
        problem.inner,
        ACTIVATIONS.index(problem.activation),
        problem.expert_ids.dtype == torch.int64,
        SCALE_DTYPES.index(problem.expert_weights.dtype),
        problem.out_dtype == torch.float32,
        problem.device.sm_count,
        weights_on_input=problem.weights_on_input,
        limit=inf if problem.limit is None else problem.limit,
        up_offset=problem.up_offset,
        gate_up=_stack(problem.gate_up),
        down=_stack(problem.down),
        **{
            name: _stack(replace(each, strides=each.broadcast(each.shape)))
            for name, each in _parts(problem).items()
        },
        **{name: Operand.of(layout) for name, layout in layouts.items() if layout},
        **{name: Operand(None, *bias.strides) for name in BIASES if (bias := getattr(problem, name))},
    )


def _is_readable_by_tma(weight: Strided) -> bool:
    between_experts, *within = [stride * weight.dtype.itemsize for stride in weight.strides]
    # The tensor cores transpose only 16-bit operands.
    between_lines, along_line = (
        within[::-1] if is_transposed(weight) and weight.dtype.itemsize == 2 else within
    )
    return along_line == weight.dtype.itemsize and all(
        0 < each < 2**40 and each % VECTOR_BYTES == 0
        for each in (weight.alignment, between_experts, between_lines)
    )


def _is_dense_by_expert(part: Strided) -> bool:
    between_experts, between_rows, along_row = part.broadcast(part.shape)
    starts = part.alignment, between_experts * part.dtype.itemsize
    return (
        between_rows == part.shape[2]
        and along_row == (part.shape[2] > 1)
        and not any(each % VECTOR_BYTES for each in starts)
    )


def _decline_parts(problem: MoeProblem) -> Decline | None:
    parts = _parts(problem).values()
    if not problem.is_four_bit:
        is_float32 = all(scale.dtype == torch.float32 for scale in parts)
        return None if is_float32 else Decline("unsupported_dtype", "the scales must be float32")
    if any(getattr(problem, name) for name in ORDERS):
        return Decline("unsupported_operand", "the weights' columns must be in x's order")
    if not all(map(_is_dense_by_expert, parts)):
        return Decline("unaligned", "an expert's scales and zero points must be dense, and start on 16 bytes")
    return decline_extents(*[each.shape[1] * each.shape[2] * each.dtype.itemsize for each in parts])


def _decline_size(problem: MoeProblem) -> Decline | None:
    widest = max(problem.width, 2 * problem.inner)
    rows, weight_rows = (8, 16) if problem.is_four_bit else (16, 64)  # no tile is smaller
    most_blocks = max(
        problem.most_tiles(rows) * ceil(widest / weight_rows), problem.tokens * ceil(widest / 1024)
    )
    return decline_extents(problem.pairs, widest, most_blocks, problem.x.row_stride)


class NativeMoe(Implementation[MoeProblem]):
    backend = "native"
    entries = (
        ("cpp/native_fused/moe/product.cuh", "expert_product"),
        ("cpp/native_fused/moe/streaming.cu", "streaming_experts"),
        ("cpp/native_fused/moe/copy_rows.cuh", "copy_rows"),
        ("cpp/native_fused/moe/sort.cuh", "sort_pairs"),
        ("cpp/native_fused/moe/sum.cuh", "sum_experts"),
    )

    def decline(self, problem: MoeProblem) -> Decline | None:
        if problem.dtype.itemsize != 2:
            return Decline("unsupported_dtype", "x must be float16 or bfloat16")
        if not problem.has_products:
            return Decline("empty_reduction", "there must be an expert, a choice and a hidden feature")
        if decline := _decline_parts(problem):
            return decline
        if problem.experts > MAX_EXPERTS:
            return Decline("too_large", f"there must be at most {MAX_EXPERTS} experts, got {problem.experts}")
        if not (
            all(
                each.shape[2] * each.dtype.itemsize % VECTOR_BYTES == 0
                for each in (problem.gate_up, problem.down)
            )
            and problem.x.has_aligned_rows()
            and _is_readable_by_tma(problem.gate_up)
            and _is_readable_by_tma(problem.down)
        ):
            message = "rows of x and of the weights must be contiguous, and start and end on 16 bytes"
            return Decline("unaligned", message)
        return _decline_size(problem)

    def configs(self, problem: MoeProblem) -> Sequence[str]:
        return [*configs_of(problem)]

    def default_config(self, problem: MoeProblem) -> str:
        return default_config(problem, problem.tokens).name

    def builds(self, problem: MoeProblem, config: str) -> Sequence[build.BuildSpec]:
        return [configs_of(problem)[config].spec(problem)]

    def variant_of(self, problem: MoeProblem, config: str | None) -> Variant | None:
        def variant(sizes: Sizes) -> tuple[object, ...]:
            resized = replace(problem, out_shape=(sizes[1], problem.width))
            is_sorted = resized.pairs > UNSORTED_PAIRS  # which changes only the count of launches
            return _decline_size(resized) is None, default_config(problem, sizes[1]), is_sorted

        return None if config is None else variant

    def prepare(self, problem: MoeProblem, config: str) -> Launch:
        pair_bytes = (problem.width + problem.inner) * problem.dtype.itemsize + TABLE_BYTES
        tiles, quantizes = configs_of(problem)[config], bool(problem.format and problem.format.quantizes_x)
        pair_bytes += 4 * spans(problem.inner) * quantizes
        params = _params(problem)
        params.copies_rows = tiles.copies_rows(problem)
        launch = build.launcher(
            tiles.spec(problem),
            params,
            inputs=problem.inputs,
            outputs={
                "out": ((..., problem.width), problem.out_dtype),
                "scratch": ((..., problem.top_k * pair_bytes), torch.uint8),
            },
            rows="tokens",
            device_index=problem.device.index,
        )
        launches = 3 + 2 * quantizes + (problem.pairs > UNSORTED_PAIRS) * (1 + params.copies_rows)
        kernel = "streaming_experts" if tiles.streams else "expert_product"
        return Launch(lambda *tensors: launch(*tensors)[0], kernel, launches).at_any_size()
