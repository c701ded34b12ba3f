"""Which back ends `auto` tries, and in what order. docs/backends.md has this as a table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fused_vendor.backends import KERNEL_BACKENDS
from fused_vendor.backends.triton.block_cost import BYTES_PER_MICROSECOND
from fused_vendor.core.device import KNOWN_GPUS
from fused_vendor.core.op import Op
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.attention import MAX_SDPA_GRID, AttentionProblem, is_regular
from fused_vendor.core.problems.contraction import ContractionProblem
from fused_vendor.core.problems.convolution import Convolution
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.problems.rows import RowProblem
from fused_vendor.core.problems.tensors import TensorProblem

# A wider row crowds a Triton program's registers, and the cluster kernels win.
WIDEST_FOR_TRITON, WIDEST_WITH_A_MASK = 24576, 8192
# Up to this many multiply-adds in q @ k.mT, cuDNN's longer start outweighs its faster loop.
SMALL_PRODUCT = 2**30


def _as_listed(op: Op[Any], problem: Any) -> Sequence[str]:
    """Two are asked even if they have no kernel for a format, so that `explain` gives the reason."""
    listed = [each.backend for each in op.implementations]
    return [*dict.fromkeys(("native", *listed, "triton"))] if op.format else listed


def _linear(op: Op[Any], problem: GemmProblem) -> Sequence[str]:
    if problem.dtype == torch.float32:
        return ("cublaslt", "triton")
    if problem.device.kind == "hip":
        return ("triton",)
    if problem.device.kind == "cuda" and problem.device.capability > (9, 0):
        return ("cublaslt", "triton")  # only cuBLASLt uses these GPUs' newer tensor cores
    if problem.device.kind == "cuda" and not problem.device.is_hopper:
        # The SM80 kernel has no split-K, so with few rows it would leave most SMs idle.
        is_tall = problem.batch_rows > 256
        return ("cutlass", "cublaslt", "triton") if is_tall else ("cublaslt", "cutlass", "triton")
    return ("native", "triton", "cublaslt") if problem.is_unaligned_decode else _as_listed(op, problem)


def _gated_linear(op: Op[Any], problem: GemmProblem) -> Sequence[str]:
    if problem.dtype == torch.float32 and problem.device.kind == "cuda":
        return ()  # in fp32, cuBLAS's two products take less time than Triton's fused one
    if problem.device.kind == "cuda" and not problem.has_aligned_inputs:
        return ("native", "triton") if problem.is_unaligned_decode or problem.k <= 256 else ("native",)
    return _as_listed(op, problem)


def _rows(op: Op[Any], problem: RowProblem) -> Sequence[str]:
    if not problem.device.is_hopper:
        return ("triton",)
    widest = WIDEST_WITH_A_MASK if op.name == "masked_softmax" and problem.other else WIDEST_FOR_TRITON
    return ("native", "triton") if problem.width > widest else ("triton", "native")


def _is_slow_in_cudnn(problem: AttentionProblem) -> bool:
    """SDPA takes it on Hopper and Blackwell. On Hopper its blocks are large."""
    (batch, _, queries, _), keys = problem.q.shape, problem.k.shape[2]
    if problem.device.capability[0] not in (9, 10) or problem.dtype.itemsize != 2:
        return False
    if not is_regular(batch, queries, keys):
        return True
    blocks = problem.blocks(64)
    is_small = 64 * blocks * keys * power_of_two_at_least(problem.widest) <= SMALL_PRODUCT
    leaves_sms_idle = not problem.causal and blocks <= problem.device.sm_count
    return problem.device.is_hopper and (is_small or leaves_sms_idle)


def _attention(op: Op[Any], problem: AttentionProblem) -> Sequence[str]:
    """With no mask SDPA beats Triton, by cuDNN's kernels, or in fp32 by three products in TF32 for each."""
    sdpa_is_faster = (
        problem.device.kind == "cuda"
        and problem.mask is None
        and problem.is_sdpa
        and not _is_slow_in_cudnn(problem)
        and problem.has_aligned_inputs
        and not any(each.is_scattered for each in (problem.q, problem.k, problem.v))
        and problem.scale > 0
        and problem.q.shape[3] == problem.v.shape[3]
        and problem.widest % 8 == 0
        and max(problem.q.shape[:2]) <= MAX_SDPA_GRID
        and (problem.dtype.itemsize == 2 or (problem.tf32 and problem.q.shape[1] == problem.k.shape[1]))
    )
    return (*["native"] * problem.device.is_hopper, *["triton"] * (not sdpa_is_faster))


def _summarized_attention(op: Op[Any], problem: AttentionProblem) -> Sequence[str]:
    """The summary takes the form that the first of these reads, so none may be listed that cannot run."""
    return [each for each in _attention(op, problem) if not KERNEL_BACKENDS[each].missing_tool()]


def _triton_unless(torch_wins: Callable[[Any, Any], bool], op: Op[Any], problem: Any) -> Sequence[str]:
    """`torch_wins` is asked about an H100, whose answer stands for every NVIDIA GPU."""
    on_h100 = replace(problem, device=KNOWN_GPUS["sm_90"])
    is_slower = problem.device.kind == "cuda" and torch_wins(op.implementation("triton"), on_h100)
    return () if is_slower else ("triton",)


def _torch_wins_product(triton: Any, problem: ContractionProblem) -> bool:
    """cuBLAS wins, unless no one stride walks the batch. Then torch first copies the operands."""
    a, b, _ = problem.layouts()
    loads_vectors = all(x.has_aligned_rows() or x.transposed().has_aligned_rows() for x in (a, b))
    sizes = (problem.m.size, problem.n.size)
    is_a_product = problem.k.a and problem.k.b and min(*sizes, problem.k.size) >= 16
    copies_matter = len(problem.batches) > 1 and min(sizes) <= 2048
    return not (problem.dtype.itemsize == 2 and copies_matter and loads_vectors and is_a_product)


def _contraction(op: Op[Any], problem: ContractionProblem) -> Sequence[str]:
    native = op.implementation("native")
    takes_native = native is not None and problem.device.is_hopper and not native.decline(problem)
    return (*["native"] * takes_native, *_triton_unless(_torch_wins_product, op, problem))


def _torch_wins_cell(triton: Any, problem: TensorProblem) -> bool:
    """cuBLAS wins in fp32, on unaligned rows, and where the gates are a small part of the work."""
    x, _, w_ih, w_hh = matrices = [problem.operands[name] for name in ("input", "hx", "w_ih", "w_hh")]
    if problem.dtype == torch.float32 or not all(each.has_aligned_rows() for each in matrices):
        return True
    rows, weights = math.prod(x.shape[:-1]), math.prod(w_ih.shape) + math.prod(w_hh.shape)
    # Two products and a pass over their sums, in microseconds, fitted as Triton's estimate is.
    products = max(rows * weights / 3.7e8, 2 * weights / BYTES_PER_MICROSECOND)
    ours = triton.microseconds(problem, triton.default_config(problem))
    return ours > 9.5 + products + rows * w_hh.shape[0] / 3.5e5


def _conv_microseconds_in_torch(problem: TensorProblem, conv: Convolution) -> float:
    """cuDNN, its transposes, and a pass for each step of the epilogue. Fitted as Triton's estimate is."""
    results = math.prod(conv.out_shape)
    elements = results + math.prod(conv.x.shape) + math.prod(conv.weight.shape)
    # Thin groups leave its tiles partly empty.
    products = conv.m * conv.groups * max(conv.filters, 128) * conv.k
    slowness = 2.4 if conv.groups > 1 else 1.6 if min(conv.weight.shape[2:]) > 3 else 1.0
    total = 7.7 + max(slowness * products / 3.4e8, 2 * elements / BYTES_PER_MICROSECOND)
    if conv.x.strides[1] != 1 and not conv.is_pointwise:
        total += 5.3 + elements / 3.8e5
    broadcasts = len({"bias", "output_scale"} & problem.operands.keys())
    passes = ("residual" in problem.operands) + bool(problem.options["activation"])
    return total + broadcasts * (2.4 + results / 4e5) + passes * (2.4 + results / 1.5e6)


def _torch_wins_conv(triton: Any, problem: TensorProblem) -> bool:
    """torch wins in fp32, on thin or odd groups, and on a bare matmul."""
    conv = Convolution(problem)
    is_bare = len(problem.operands) == 2 and not problem.options["activation"]
    if (
        problem.dtype == torch.float32
        or conv.filters < 16
        or (conv.channels % 8 != 0 and conv.channels > 4)
        or (conv.k % 8 != 0 and conv.filters > 128)
        or (is_bare and conv.k == conv.channels)
    ):
        return True
    if conv.channels <= 4:  # cuDNN is slow on these, unless it gains by splitting a long sum
        return conv.k > 1536 and conv.m * conv.out_shape[1] < 2048 * problem.device.sm_count
    ours, _ = triton.fastest(problem)
    return ours > _conv_microseconds_in_torch(problem, conv)


# By the operator's name. Any other tries its implementations in the order in which it lists them.
RULES: dict[str, Callable[[Op[Any], Any], Sequence[str]]] = {
    "linear": _linear,
    "gated_linear": _gated_linear,
    "attention": _attention,
    "_summarized_attention": _summarized_attention,
    **dict.fromkeys(("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"), _rows),
    **dict.fromkeys(("masked_softmax", "log_softmax"), _rows),
    **dict.fromkeys(("matmul", "bmm", "einsum"), _contraction),
    **dict.fromkeys(("rnn_cell", "lstm_cell"), partial(_triton_unless, _torch_wins_cell)),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "_conv1d"), partial(_triton_unless, _torch_wins_conv)),
}


def preferred(op: Op[Any], problem: Any) -> Sequence[str]:
    """The back ends that are faster than torch, fastest first."""
    return RULES.get(op.name, _as_listed)(op, problem)
