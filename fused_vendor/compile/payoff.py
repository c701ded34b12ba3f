"""Whether a rewrite is faster than what Inductor would make of the same calls.

The rules follow the tables of single ops in docs/results.md. A size that is dynamic counts as what it was in
the traced call.
"""

import math
from typing import Any

from torch.fx import Node

from fused_vendor.backends import KERNEL_BACKENDS
from fused_vendor.backends.triton.attention import MAX_HEAD_SIZE
from fused_vendor.core.device import facts_of
from fused_vendor.core.layouts import VECTOR_BYTES
from fused_vendor.core.reasons import Decline
from fused_vendor.patterns.attention import AttentionMatch
from fused_vendor.patterns.experts import ExpertsMatch
from fused_vendor.patterns.gated import GatedMatch
from fused_vendor.patterns.linear import LinearMatch
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.norm import NormMatch
from fused_vendor.patterns.patches import PatchMatch
from fused_vendor.patterns.products import Product
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import hint_of, is_reshape, order_of, value_of
from fused_vendor.runtime.torch_ops import NAMESPACE

# Up to here our streaming kernel reads a weight faster than cuBLAS does. Beyond, bare products are level.
FEW_ROWS = 128
# Below this a product is hardly a matrix's, and Inductor can fuse it as a reduction or with its neighbours.
NARROWEST = 16
# Up to here, cuDNN's attention takes longer to start than ours takes to run.
FEW_QUERIES = 128


def missing_compiler() -> Decline | None:
    return KERNEL_BACKENDS["native"].missing_tool()


def _is_aligned(size: Any) -> bool:
    return hint_of(size) * 2 % VECTOR_BYTES == 0


def _why_not_product(product: Product) -> str | None:
    if product.is_fp8:
        return "our FP8 kernels are not known to be faster than torch's"
    sizes = [hint_of(value_of(product.x).shape[-1]), hint_of(product.width)]
    if min(sizes) < NARROWEST:
        return "its weight is too narrow for our tiles"
    return None if _is_aligned(sizes[0]) else "its rows are unaligned, so our kernel would first copy them"


def _why_not_linear(match: LinearMatch) -> str | None:
    rows = math.prod(map(hint_of, value_of(match.product.x).shape[:-1]))
    if not match.steps and not 0 < rows <= FEW_ROWS and _is_aligned(match.product.width):
        return "nothing follows that could join it, and cuBLAS is as fast"
    return _why_not_product(match.product)


def _is_library_call(node: Node) -> bool:
    """Inductor fuses nothing into these."""
    is_ours = getattr(node.target, "namespace", None) == NAMESPACE
    return is_ours or node.op in ("placeholder", "output") or name_of(node) in ("linear", "addmm", "matmul")


def _is_in_memory(node: Node) -> bool:
    while is_reshape(node) or order_of(node):
        node = argument(node)
    return _is_library_call(node)


def _goes_to_memory(node: Node) -> bool:
    return all(_goes_to_memory(each) if is_reshape(each) else _is_library_call(each) for each in node.users)


def _why_not_norm(match: NormMatch) -> str | None:
    """Alone, ours is as fast as Inductor's or faster, and it starts before the GEMM before it ends."""
    vectors = [vector for _, vector in match.steps]
    if match.combines_vectors or not all(map(_is_in_memory, vectors)):
        return "its weight is computed, which Inductor does in the same kernel"
    if not (_is_in_memory(match.x) and value_of(match.x).is_contiguous() and _goes_to_memory(match.root)):
        return "Inductor fuses it with the calls next to it"
    return None


def _why_not_attention(match: AttentionMatch) -> str | None:
    q, k, v = map(value_of, (match.q, match.k, match.v))
    if max(hint_of(q.shape[-1]), hint_of(v.shape[-1])) > MAX_HEAD_SIZE:
        return "its heads are wider than our kernel takes"
    # cuDNN takes milliseconds to plan each new length.
    is_dynamic = not all(isinstance(each.shape[-2], int) for each in (q, k))
    is_short = hint_of(q.shape[-2]) <= FEW_QUERIES
    if match.mask or match.drops_repeats or match.is_spelled_out or is_dynamic or is_short:
        return None
    return "with no mask, SDPA is as fast"


def why_not(match: Match) -> str | None:
    result = value_of(match.root)
    device = facts_of(result.device)
    if not device.is_hopper:
        return "our kernels are known to be faster only on Hopper GPUs"
    if result.requires_grad:
        return "it needs gradients, and our backward pass recomputes: use torch.no_grad() for inference"
    computes_in = match.product.dtype if isinstance(match, LinearMatch) else result.dtype
    if computes_in.itemsize != 2:
        return "our kernels are faster only in 16 bits"
    if isinstance(match, (LinearMatch, GatedMatch)) and (missing := missing_compiler()):
        return f"our GEMM cannot be built: {missing.message}"
    match match:
        case LinearMatch():
            return _why_not_linear(match)
        case GatedMatch():
            return _why_not_product(match.gate.product)
        case NormMatch():
            return _why_not_norm(match)
        case AttentionMatch():
            return _why_not_attention(match)
        case ExpertsMatch():
            return "our expert kernels are not known to be faster than torch's"
        case PatchMatch() if _is_aligned(value_of(match.x).shape[1]):
            return "cuDNN is slow only where it must pad the channels"
    return None
