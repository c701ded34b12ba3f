"""A mixture's router: the RMSNorm before it, its logits, and each token's experts with their weights.

The experts are those with the largest logits, largest first. Among equal ones the choice is free, as it is
for `torch.topk`. Only the patterns call these ops, so their names and arguments may change.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.native.router import NativeRouter, NativeTopExperts
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import FamiliesByRows
from fused_vendor.core.layouts import Output, layout_of, vector_layout
from fused_vendor.core.op import MakeTensor, Op, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.router import RouterProblem, TopExpertsProblem
from fused_vendor.core.traits import ChainedOp, CopiesOperands, DeclaresResults
from fused_vendor.ops.after_norm import check_norm, describe_norm, runs_natively, whole_weight
from fused_vendor.ops.common import PrivateOp, dense_copies, widened
from fused_vendor.ops.linear import LINEAR
from fused_vendor.ops.norm import RMS_NORM

SCORINGS = ("softmax", "sigmoid")


def _check_choice(x: Tensor, experts: Any, top_k: Any, scoring: Any, _: Any, dtype: Any) -> None:
    if not isinstance(top_k, int) or not 1 <= top_k <= experts:
        raise ValueError(f"top_k must be from 1 to the number of experts, {experts}, got {top_k!r}")
    checks.check_choice("scoring", scoring, SCORINGS)
    if dtype not in (x.dtype, torch.float32):
        raise TypeError(f"dtype must be float32 or the input's, got {dtype}")


def _chosen(leading: Sequence[int], top_k: int, dtype: torch.dtype) -> list[Output]:
    return [Output((*leading, top_k), each) for each in (dtype, torch.int64)]


class TopExperts(PrivateOp[TopExpertsProblem], CopiesOperands, DeclaresResults, FamiliesByRows):
    """Gives the weights in `dtype`, and the ids. `renormalize` makes a token's weights add up to 1."""

    name = "_top_experts"
    tensor_names = ("logits",)
    option_schema = ("int top_k", "str scoring", "bool renormalize", "ScalarType dtype")
    outputs = 2
    constant_outputs = (1,)
    implementations = (NativeTopExperts(),)

    def check(self, logits: Any, *options: Any) -> None:
        checks.check_input(logits)
        _check_choice(logits, logits.shape[-1], *options)

    def reference(self, logits: Tensor, top_k: int, scoring: str, renormalize: bool, dtype: Any) -> Any:
        scores = widened(logits).softmax(-1) if scoring == "softmax" else widened(logits).sigmoid()
        ids = logits.topk(top_k).indices.contiguous()
        weights = scores.gather(-1, ids)
        weights = weights / weights.sum(-1, keepdim=True) if renormalize else weights
        return weights if logits.dtype == torch.float64 else weights.to(dtype), ids

    def results(self, logits: Tensor, top_k: int, *options: Any) -> Sequence[Output]:
        return _chosen(logits.shape[:-1], top_k, options[-1])

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        return dense_copies(tensors, {0: (tensors[0].shape, 1)})

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> TopExpertsProblem:
        return TopExpertsProblem(device, (*tensors[0].shape,), layout_of(tensors[0]), *options)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        logits = make(3, 7, 40)
        yield Sample("softmax", (logits, 4, "softmax", False, torch.float32))
        yield Sample("sigmoid", (logits[..., ::2], 2, "sigmoid", True, logits.dtype))


TOP_EXPERTS = TopExperts()


class Router(
    PrivateOp[RouterProblem], ChainedOp[RouterProblem], CopiesOperands, DeclaresResults, FamiliesByRows
):
    """Gives the normalised x, and then what `_top_experts` makes of its product with the weight.

    Few tokens take one launch, and more take one for each of the three steps.
    """

    name = "_rms_router"
    tensor_names = ("x", "norm_weight", "weight", "bias")
    option_schema = ("float norm_eps", "float norm_offset", *TOP_EXPERTS.option_schema)
    outputs = 3
    constant_outputs = (2,)
    implementations = (NativeRouter(),)

    def check(self, x: Any, norm_weight: Any, weight: Any, bias: Any, *options: Any) -> None:
        check_norm(x, norm_weight, *options[:2])
        LINEAR.check(x, weight, bias, None, None, None)
        _check_choice(x, weight.shape[0], *options[2:])

    def reference(self, x: Tensor, norm_weight: Any, weight: Tensor, bias: Any, *options: Any) -> Any:
        normed = RMS_NORM.reference(x, whole_weight(norm_weight, options[1]), options[0]).contiguous()
        logits = LINEAR.compute(normed, weight, bias, None, None, None)
        return normed, *TOP_EXPERTS.reference(logits, *options[2:])

    def results(self, x: Tensor, *others: Any) -> Sequence[Output]:
        top_k, _, _, dtype = others[-4:]
        return [Output(x.shape, x.dtype), *_chosen(x.shape[:-1], top_k, dtype)]

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        return dense_copies(tensors, {0: (tensors[0].shape, 1)})

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> RouterProblem:
        (x, norm_weight, weight, bias), (eps, offset, *choice) = tensors, options
        normed, logits = [
            torch.empty(*x.shape[:-1], width, dtype=x.dtype, device="meta") for width in weight.shape[::-1]
        ]
        return RouterProblem(
            device,
            x.dtype,
            layout_of(x),
            vector_layout(norm_weight),
            offset,
            describe_norm(device, x, norm_weight, eps, offset),
            LINEAR.describe(device, (normed, weight, bias, None, None), (None,)),
            TOP_EXPERTS.describe(device, (logits,), (*choice,)),
        )

    def stages(self, problem: RouterProblem) -> Sequence[tuple[Op[Any], Any]]:
        if runs_natively(self, problem):
            return [(self, problem)]
        return [(RMS_NORM, problem.norm), (LINEAR, problem.product), (TOP_EXPERTS, problem.choice)]

    def chain(self, runs: Sequence[Callable[..., Any]], problem: RouterProblem) -> Callable[..., Any]:
        if len(runs) == 1:
            return runs[0]
        normalise, multiply, choose = runs

        def apart(x: Tensor, norm_weight: Any, weight: Tensor, bias: Any) -> Any:
            normed = normalise(x, whole_weight(norm_weight, problem.offset))
            return normed, *choose(multiply(normed, weight, bias, None, None))

        return apart

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        x, weight = make(5, 136), make(40, 136, scale=0.1)
        yield Sample("qwen3", (x, make(136), weight, None, 1e-6, 0.0, 8, "softmax", True, x.dtype))
        x = make(3, 20, 136)
        yield Sample("many", (x, make(136), weight, make(40), 1e-6, 1.0, 2, "sigmoid", False, torch.float32))


ROUTER = Router()
