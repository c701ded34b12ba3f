"""A mixture's router. See router.cu and top_experts.cuh in cpp/native_fused/moe/."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from fused_vendor import build
from fused_vendor.backends.abi import defines, fields
from fused_vendor.backends.backend import decline_extents
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.op import Implementation, Launch
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.router import RouterProblem, TopExpertsProblem
from fused_vendor.core.reasons import Decline

MOST_EXPERTS, MOST_CHOICES = 512, 32
# Each token's cluster reads the whole weight. For more, a GEMM reads it once.
MOST_TOKENS = 32
MOST_EXPERTS_AT_ONCE = 16  # what a thread's registers hold
CLUSTERS = {f"cluster{blocks}": blocks for blocks in (8, 4, 2)}


class Choices(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "weights", "ids"),
        *fields(ctypes.c_int32, "experts", "top_k", "is_sigmoid", "renormalises", "fp32_weights", "tokens"),
    )

    @classmethod
    def of(cls, problem: TopExpertsProblem) -> "Choices":
        kinds = problem.scoring == "sigmoid", problem.renormalizes, problem.weights_dtype == torch.float32
        return cls(None, None, problem.experts, problem.top_k, *kinds)


class TopExpertsParams(ctypes.Structure):
    _fields_ = (
        ("choices", Choices),
        ("logits", ctypes.c_void_p),
        *fields(ctypes.c_int64, "row_stride", "col_stride"),
    )


class RouterParams(ctypes.Structure):
    _fields_ = (
        ("choices", Choices),
        ("norm_weight", ctypes.c_void_p),
        *fields(ctypes.c_float, "eps", "offset"),
        *fields(ctypes.c_void_p, "x", "weight", "bias", "normed"),
        *fields(ctypes.c_int64, "x_stride", "weight_stride", "bias_stride"),
        *fields(ctypes.c_int32, "k", "blocks"),
    )


def _spec(source: str, problem: TopExpertsProblem, **values: Any) -> build.BuildSpec:
    per_lane = power_of_two_at_least(-(-problem.experts // 32))
    macros = defines(dtype=problem.dtype, experts_per_lane=per_lane, **values)
    name = "_".join(["native", source, *[text for _, text in macros]])
    return build.BuildSpec(name, f"native_fused/moe/{source}.cu", "sm_90a", macros)


def _outputs(problem: TopExpertsProblem) -> dict[str, Any]:
    shape = (..., problem.top_k)
    return {"choices.weights": (shape, problem.weights_dtype), "choices.ids": (shape, torch.int64)}


class NativeTopExperts(Implementation[TopExpertsProblem]):
    backend = "native"
    entries = (("cpp/native_fused/moe/top_experts.cu", "top_experts"),)

    def decline(self, problem: TopExpertsProblem) -> Decline | None:
        if problem.dtype.itemsize != 2:
            return Decline(
                "unsupported_dtype", f"the logits must have 16 bits, got {dtype_name(problem.dtype)}"
            )
        if problem.experts > MOST_EXPERTS or problem.top_k > MOST_CHOICES:
            return Decline("too_wide", f"it chooses at most {MOST_CHOICES} of {MOST_EXPERTS} experts")
        return decline_extents(problem.tokens)

    def configs(self, problem: TopExpertsProblem) -> Sequence[str]:
        return ["warps"]

    def builds(self, problem: TopExpertsProblem, config: str) -> Sequence[build.BuildSpec]:
        return [_spec("top_experts", problem)]

    def prepare(self, problem: TopExpertsProblem, config: str) -> Launch:
        logits = problem.logits
        run = build.launcher(
            self.builds(problem, config)[0],
            TopExpertsParams(Choices.of(problem), None, logits.row_stride, logits.col_stride),
            inputs=["logits"],
            outputs=_outputs(problem),
            rows="choices.tokens",
            row_stride="row_stride",
            device_index=problem.device.index,
        )
        return Launch(run, "top_experts").at_any_size()


class NativeRouter(Implementation[RouterProblem]):
    backend = "native"
    entries = (("cpp/native_fused/moe/router.cu", "route"),)

    def decline(self, problem: RouterProblem) -> Decline | None:
        product = problem.product
        if product.m > MOST_TOKENS:
            return Decline("unsupported_shape", f"it takes at most {MOST_TOKENS} tokens")
        if product.k == 0:
            return Decline("empty_reduction", "K must be at least 1")
        operands = filter(None, (problem.x, problem.norm_weight, product.weight))
        if product.k % 8 or not all(each.has_aligned_rows() for each in operands):
            return Decline("unaligned", "the rows of x and of both weights must start and end on 16 bytes")
        return NativeTopExperts().decline(problem.choice) or decline_extents(product.k * product.n)

    def configs(self, problem: RouterProblem) -> Sequence[str]:
        return [*CLUSTERS]

    def builds(self, problem: RouterProblem, config: str) -> Sequence[build.BuildSpec]:
        per_block = -(-problem.choice.experts // CLUSTERS[config])
        at_once = min(MOST_EXPERTS_AT_ONCE, power_of_two_at_least(per_block))
        norm_dtype = (problem.norm_weight or problem.x).dtype
        return [_spec("router", problem.choice, experts_at_once=at_once, x_norm_dtype=norm_dtype)]

    def prepare(self, problem: RouterProblem, config: str) -> Launch:
        product = problem.product
        params = RouterParams(
            Choices.of(problem.choice),
            eps=problem.norm.eps,
            offset=problem.offset,
            x_stride=problem.x.row_stride,
            weight_stride=product.weight.row_stride,
            bias_stride=product.bias.col_stride if product.bias else 0,
            k=product.k,
            blocks=CLUSTERS[config],
        )
        run = build.launcher(
            self.builds(problem, config)[0],
            params,
            inputs=["x", "norm_weight", "weight", "bias"],
            outputs={"normed": ((..., product.k), problem.dtype), **_outputs(problem.choice)},
            rows="choices.tokens",
            row_stride="x_stride",
            device_index=problem.device.index,
        )
        return Launch(run, "route").at_any_size()
