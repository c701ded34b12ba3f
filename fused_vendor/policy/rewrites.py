"""Whether a rewrite is faster than the same calls, compiled by Inductor or run as they are.

The rules follow the benchmark's times of single ops on an H100. A size that is dynamic counts as what it was
in the traced call.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from fused_vendor import build
from fused_vendor.backends import KERNEL_BACKENDS
from fused_vendor.backends.native import normed_gemm
from fused_vendor.backends.native.fp8_quantize import WIDEST_NORM
from fused_vendor.backends.native.gemm_configs import MOST_FP8_TOKENS
from fused_vendor.backends.native.qkv import HEAD_SIZES
from fused_vendor.backends.triton import normed_rotary
from fused_vendor.backends.triton.attention import FEW_QUERIES as MOST_STACKED
from fused_vendor.backends.triton.attention_configs import MAX_HEAD_SIZE
from fused_vendor.core.device import facts_of
from fused_vendor.core.layouts import VECTOR_BYTES
from fused_vendor.core.torch_private import assume_constant_result, is_autocasting
from fused_vendor.ops.attention import ATTENTION
from fused_vendor.ops.convolution import STEM
from fused_vendor.patterns.adapters import AdapterMatch
from fused_vendor.patterns.attention import AttentionMatch
from fused_vendor.patterns.concatenated import ConcatenatedMatch
from fused_vendor.patterns.folding import FoldingMatch
from fused_vendor.patterns.gated import GatedMatch
from fused_vendor.patterns.linear import LinearMatch, Operand
from fused_vendor.patterns.masks import SharedMaskMatch
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.modulation import ModulationMatch
from fused_vendor.patterns.norm import NormMatch
from fused_vendor.patterns.norm_before import NormBeforeMatch, way_to_product
from fused_vendor.patterns.normed_rotary import NormedRotary
from fused_vendor.patterns.patches import PatchMatch
from fused_vendor.patterns.products import Product
from fused_vendor.patterns.qkv import QkvMatch
from fused_vendor.patterns.quantizing import QuantizingMatch, scheme_for_users
from fused_vendor.patterns.rotary import Rotary
from fused_vendor.patterns.router import RouterMatch
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.stems import StemMatch
from fused_vendor.patterns.values import (
    as_traced,
    hint_of,
    is_reshape,
    is_tensor,
    order_of,
    same_size,
    value_of,
)
from fused_vendor.policy import backends
from fused_vendor.runtime.torch_ops import NAMESPACE

# Up to here our streaming kernel reads a weight faster than cuBLAS does. Beyond, bare products are level.
FEW_ROWS = 128
# From here on, with a short K, a bare product gains by starting before the launch ahead of it ends.
MANY_ROWS, SHORT_K = 2048, 1024
# A norm of this many values repays one more small launch, which computes its weight.
LARGE_NORM = 2**22
# Folding a norm pays from this many values, in rows up to this wide, with this much of the GPU busy.
LEAST_FOLDED, WIDEST_FOLDED, LEAST_BUSY = 2**22, 768, 0.88
# Below this a product is hardly a matrix's, and Inductor can fuse it as a reduction or with its neighbours.
NARROWEST = 16
# Up to here, cuDNN's attention takes longer to start than ours takes to run.
FEW_QUERIES = 128
# From here on, as in a diffusion model, padding hides too few keys to make up for our slower loop.
MANY_QUERIES = 2048
# With a shorter K than this, a product's main loop no longer hides its epilogue.
SHORTEST_PART = 768
# Our convolution has been timed against Inductor's on stems a few times this large, in multiply-adds.
LEAST_STEM = 2**31
_INDUCTOR_FUSES = "Inductor fuses it with the calls next to it"
_UNALIGNED = "its rows are unaligned, so our kernel would first copy them"
_NATIVE = KERNEL_BACKENDS["native"]
_float32 = torch.float32  # an optimized block reads it on every call


def _is_aligned(size: Any, itemsize: float = 2) -> bool:
    return hint_of(size) * itemsize % VECTOR_BYTES == 0


def _rows_of(node: Node) -> int:
    return math.prod(map(hint_of, value_of(node).shape[:-1]))


def _why_not_product(product: Product) -> str | None:
    sizes = [hint_of(value_of(product.x).shape[-1]), hint_of(product.width)]
    if min(sizes) < NARROWEST:
        return "its weight is too narrow for our tiles"
    return None if _is_aligned(sizes[0], product.format.bits / 8 if product.format else 2) else _UNALIGNED


def _why_not_linear(match: LinearMatch) -> str | None:
    product = match.product
    has_more_to_do = match.steps or product.format or not _is_aligned(product.width)
    rows, k = _rows_of(product.x), hint_of(value_of(product.x).shape[-1])
    gate = match.scale.node if isinstance(match.scale, Operand) else None
    if gate and value_of(gate).dtype != product.dtype and _rows_of(gate) == rows > FEW_ROWS:
        return "its float32 gate is as large as its result, and rounding that would cost a pass"
    if not (has_more_to_do or 0 < rows <= FEW_ROWS or (rows >= MANY_ROWS and k <= SHORT_K)):
        return "nothing follows that could join it, and cuBLAS is as fast"
    return _why_not_product(product)


def _why_not_adapter(match: AdapterMatch) -> str | None:
    if match.has_wide_terms and _rows_of(match.root) <= FEW_ROWS:
        return "with so few rows, splitting a float32 adapter into 16-bit parts would cost more than it saves"
    return _why_not_product(match.base)


def _why_not_concatenated(match: ConcatenatedMatch) -> str | None:
    """The second product reads and writes the result once more."""
    widths = [value_of(each).shape[-1] for each in match.parts]
    if (
        _rows_of(match.product.x) <= FEW_ROWS
        or sum(widths) < 2 * match.product.width
        or min(widths) < SHORTEST_PART
    ):
        return "a second product would cost more than the copy"
    return None if all(_is_aligned(each, 1) for each in widths) else _UNALIGNED


def _why_not_qkv(match: QkvMatch) -> str | None:
    products = [each.product for each in match.sections]
    if match.steps and match.k.size not in HEAD_SIZES:
        return f"our kernel works on heads of {' or '.join(map(str, HEAD_SIZES))} features"
    operands = [each for each in match.inputs if is_tensor(each) and value_of(each).is_floating_point()]
    if not all(_is_aligned(each.width) for each in products) or any(
        hint_of(value_of(each).stride(-1)) != 1 for each in operands
    ):
        return "its weights, tables or caches do not have aligned rows"
    return _why_not_product(products[0])


def _is_worth_quantizing(x: Node) -> bool:
    width = hint_of(value_of(x).shape[-1])
    return _rows_of(x) > MOST_FP8_TOKENS and _is_aligned(width, 1) and width <= WIDEST_NORM


def _is_library_call(node: Node) -> bool:
    """Inductor fuses nothing into these."""
    node = argument(node) if name_of(node) == "getitem" and not is_tensor(argument(node)) else node
    is_ours = getattr(node.target, "namespace", None) == NAMESPACE
    return is_ours or node.op in ("placeholder", "output") or name_of(node) in ("linear", "addmm", "matmul")


def _is_in_memory(node: Node) -> bool:
    while is_reshape(node) or order_of(node):
        node = argument(node)
    return _is_library_call(node)


def _goes_to_memory(node: Node) -> bool:
    return all(_goes_to_memory(each) if is_reshape(each) else _is_library_call(each) for each in node.users)


def _may_join_its_product(match: NormMatch) -> bool:
    """Then it takes Gemma's `1 + weight` along, and a slice of rows before the head."""
    if match.centred or match.combines_vectors:
        return False
    return _is_in_memory(match.x) and value_of(match.x).is_contiguous() and bool(way_to_product(match.root))


def _why_not_chained(match: NormBeforeMatch | RouterMatch) -> str | None:
    """It does not depend on the row count, by which each of these ops chooses its own launches."""
    if not facts_of(value_of(match.root).device).is_hopper:
        return "its kernel needs a Hopper GPU"
    return f"its kernel is built for each model: {no_tool}" if (no_tool := build.missing_tool()) else None


def _why_not_norm(match: NormMatch) -> str | None:
    """Alone, ours is as fast as Inductor's or faster, and it starts before the GEMM before it ends."""
    if (
        scheme_for_users(match.root)
        and _is_worth_quantizing(match.root)
        and value_of(match.x).is_contiguous()
    ):
        return None
    if _may_join_its_product(match):
        return None
    vectors = [vector for _, vector in match.steps]
    is_large = _is_large(match.x, LARGE_NORM)
    if not is_large and (match.combines_vectors or not all(map(_is_in_memory, vectors))):
        return "its weight is computed, which Inductor does in the same kernel"
    if not (_is_in_memory(match.x) and value_of(match.x).is_contiguous() and _goes_to_memory(match.root)):
        return _INDUCTOR_FUSES
    return None


def _why_not_folding(match: FoldingMatch) -> str | None:
    result, residual = value_of(match.linear), value_of(match.linear.args[4])  # type: ignore[arg-type]
    if not all(isinstance(size, int) for size in result.shape):
        return "its row count changes from call to call, and with few rows two launches are faster"
    if residual.shape != result.shape or not residual.is_contiguous():
        return "its residual is not laid out as its result is"
    if result.numel() < LEAST_FOLDED:
        return "it is too small: the longer epilogue of its last tile would cost more than the norm"
    if result.shape[-1] > WIDEST_FOLDED:
        return "its rows are so wide that their tiles would wait for each other as long as the norm takes"
    sizes = _rows_of(match.linear), result.shape[-1], facts_of(result.device).sm_count
    shares = [normed_gemm.busy_share(each, *sizes) for each in normed_gemm.tilings(result.shape[-1])]
    if not shares:
        return "its rows are not a few whole tiles wide"
    return None if max(shares) >= LEAST_BUSY else "its tiles would leave too much of the GPU idle"


def _why_not_rotary(match: Rotary) -> str | None:
    """Inductor would compute the sines and cosines again for every head, and fuses nothing complex."""
    x = value_of(match.x)
    if value_of(match.cos).is_complex():
        return None
    is_whole_head = name_of(match.x) != "getitem" and hint_of(x.shape[-1]) <= MAX_HEAD_SIZE
    is_large = _is_large(match.x, LARGE_NORM // 2)
    is_computed = not _is_in_memory(match.cos) and value_of(match.cos).dtype == x.dtype
    return None if is_whole_head and is_large and is_computed else _INDUCTOR_FUSES


def _as_16_bit_operand(node: Node, dtype: torch.dtype) -> torch.Tensor:
    """Laid out as it is once autocast has given it `dtype`. A report may ask about a float32 model."""
    cast, value = as_traced(node).to(dtype), value_of(node)
    offset = hint_of(value.storage_offset()) if value.dtype == dtype else 0
    return cast.new_empty(0, dtype=torch.bfloat16).as_strided(cast.shape, cast.stride(), offset)


def _suits_native_attention(match: AttentionMatch) -> bool:
    """Those kernels are level with SDPA or ahead at every size. A later call may have more queries."""
    result = value_of(match.root)
    if needs_races(result.device) or build.missing_tool():
        return False
    operands = [_as_16_bit_operand(each, result.dtype) for each in (match.q, match.k, match.v)]
    tensors = *operands, match.mask and as_traced(match.mask), None
    options = match.causal, match.scale, None, None, None
    problem = ATTENTION.describe(facts_of(result.device), tensors, options)
    native: Any = ATTENTION.implementation("native")
    return not (native.decline(problem) or native.decline_prefill(problem))


def _why_not_attention(match: AttentionMatch) -> str | None:
    q, k, v = map(value_of, (match.q, match.k, match.v))
    if max(hint_of(q.shape[-1]), hint_of(v.shape[-1])) > MAX_HEAD_SIZE:
        return "its heads are wider than our kernel takes"
    # cuDNN takes milliseconds to plan each new length.
    is_dynamic = not all(isinstance(each.shape[-2], int) for each in (q, k))
    is_short = hint_of(q.shape[-2]) <= FEW_QUERIES
    if (
        _suits_native_attention(match)
        or match.drops_repeats
        or match.is_spelled_out
        or is_dynamic
        or is_short
    ):
        return None
    if match.mask is None:
        return "with no mask, SDPA is as fast"
    is_of_keys = value_of(match.mask).dim() < 2 or same_size(value_of(match.mask).shape[-2], 1)
    if is_of_keys and q.shape[-2] >= MANY_QUERIES and not needs_races(q.device):
        return "its mask only pads the keys, and on so many queries SDPA's loop is faster than ours"
    return None


def _why_not_shared_mask(match: SharedMaskMatch) -> str | None:
    if needs_races(value_of(match.root).device):
        return "it gains only over several layers, which a race of one cannot show"
    if match.form is None:
        return "with so few queries, attention reads the mask itself"
    no_tool = match.form.kind == "bits" and build.missing_tool()  # a wheel may lack that launch
    return f"the launch that summarises it cannot be built: {no_tool}" if no_tool else None


def _is_decoding(match: AttentionMatch) -> bool:
    queries, keys = (value_of(each).shape[-2] for each in (match.q, match.k))
    # transformers may pass the heads that share keys as the queries of one head. Their number is fixed.
    are_heads = isinstance(queries, int) and queries <= MOST_STACKED and not isinstance(keys, int)
    return are_heads or (same_size(queries, 1) and not same_size(keys, 1))


def _is_large(node: Node, least: int) -> bool:
    return math.prod(map(hint_of, value_of(node).shape)) >= least


def _why_not_normed_rotary(match: NormedRotary) -> str | None:
    if math.prod(normed_rotary.block_of(*match.shape, match.is_across)) > normed_rotary.MOST_ELEMENTS:
        return "its norm is wider than our kernel takes"
    return None


def _why_not_stem(match: StemMatch) -> str | None:
    result, (x, weight, _) = value_of(match.root), match.operands()
    if not all(isinstance(size, int) for size in result.shape):
        return "its sizes change from call to call, and our convolution is planned anew for each"
    tensors = *[as_traced(each).to(result.dtype) for each in (x, weight)], None, None, None
    problem = STEM.describe(facts_of(result.device), tensors, match.options)
    is_large = result.numel() * math.prod(as_traced(weight).shape[1:]) >= LEAST_STEM
    return None if is_large and backends.preferred(STEM, problem) else "cuDNN and Inductor are as fast"


def _why_not_patches(match: PatchMatch) -> str | None:
    is_aligned = _is_aligned(value_of(match.x).shape[1])
    return "cuDNN is slow only where it must pad the channels" if is_aligned else None


@assume_constant_result
def _has_kernels(device: torch.device) -> bool:
    return facts_of(device).is_ampere_or_later


@assume_constant_result
def needs_races(device: torch.device) -> bool:
    """Whether our kernels run there, but no rule knows their speed. `races` then has the last word."""
    return (facts := facts_of(device)).is_ampere_or_later and not facts.is_hopper


def is_in_place_to_gain(weight: Any) -> bool:
    """What `why_not_here` can tell from a block's weight, quickly enough for every call."""
    is_narrow = weight.is_cuda and (weight.dtype is not _float32 or is_autocasting())
    return is_narrow and _has_kernels(weight.device)


def why_not_here(match: Match) -> str | None:
    """What depends on the device, the dtype, the grad mode and the tools."""
    result = value_of(match.root)
    device = facts_of(result.device)
    if not device.is_ampere_or_later:
        return "our kernels have rules only on Hopper, and are raced on other NVIDIA GPUs from Ampere on"
    if result.requires_grad:
        return "it needs gradients, and our backward pass recomputes: use torch.no_grad() for inference"
    computes_in = match.product.dtype if isinstance(match, LinearMatch) else result.dtype
    if isinstance(match, (NormBeforeMatch, RouterMatch)):
        computes_in = match.dtype
    if computes_in.itemsize != 2:
        return "our kernels are faster only in 16 bits"
    if not device.is_hopper:  # a race takes the kernels that need no nvcc
        return None
    if isinstance(match, (LinearMatch, GatedMatch)) and (missing := _NATIVE.missing_tool()):
        return f"our GEMM cannot be built: {missing.message}"
    needs_nvcc = isinstance(match, (AdapterMatch, QkvMatch, QuantizingMatch, FoldingMatch))
    if needs_nvcc and (no_tool := build.missing_tool()):
        return f"its kernel is built for each model: {no_tool}"
    return None


def _why_not_at_its_size(match: Match) -> str | None:
    match match:
        case AdapterMatch():
            return _why_not_adapter(match)
        case QkvMatch():
            return _why_not_qkv(match)
        case QuantizingMatch() if not _is_worth_quantizing(match.root):
            return "x stays in 16 bits for so few rows, or has rows that our kernel does not take"
        case ConcatenatedMatch():
            return _why_not_concatenated(match) or _why_not_product(match.product)
        case LinearMatch():
            return _why_not_linear(match)
        case GatedMatch():
            return _why_not_product(match.gate)
        case NormMatch():
            return _why_not_norm(match)
        case FoldingMatch():
            return _why_not_folding(match)
        case NormedRotary() | ModulationMatch() if not _is_large(match.root, LARGE_NORM // 2):
            return _INDUCTOR_FUSES
        case NormedRotary():
            return _why_not_normed_rotary(match)
        case Rotary():
            return _why_not_rotary(match)
        case AttentionMatch():
            return _why_not_attention(match)
        case SharedMaskMatch():
            return _why_not_shared_mask(match)
        case StemMatch():
            return _why_not_stem(match)
        case PatchMatch():
            return _why_not_patches(match)
        case NormBeforeMatch() | RouterMatch():
            return _why_not_chained(match)
    return None


def why_not(match: Match) -> str | None:
    """For a graph that Inductor compiles."""
    return why_not_here(match) or _why_not_at_its_size(match)


def why_not_in_eager(match: Match) -> str | None:
    """For a graph that runs as it is, at any size. Each call that is saved is a launch that is saved."""
    match match:
        case QuantizingMatch() | FoldingMatch():
            return "it pays only with many rows, and one trace serves every row count"
        case AttentionMatch() if not (
            match.is_spelled_out or _is_decoding(match) or _suits_native_attention(match)
        ):
            return "SDPA is as fast, except for one query on a cache"
        case NormedRotary():
            return _why_not_normed_rotary(match)
        case AdapterMatch() | SharedMaskMatch() | StemMatch() | NormBeforeMatch() | RouterMatch():
            return _why_not_at_its_size(match)
        case QkvMatch() | ConcatenatedMatch() | AttentionMatch() | PatchMatch():
            return _why_not_at_its_size(match)
    return None
