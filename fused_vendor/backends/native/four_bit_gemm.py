"""`linear` and `gated_linear` on 4-bit weights, on our own Hopper kernels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fused_vendor.backends.abi import gemm_launcher
from fused_vendor.backends.gemm import GemmImplementation
from fused_vendor.backends.native import four_bit_configs
from fused_vendor.backends.native.four_bit_configs import CONFIGS, FourBitParams, Layer
from fused_vendor.backends.native.gemm import CANDIDATES, NativeGemm
from fused_vendor.build import BuildSpec
from fused_vendor.core.layouts import dense_layout
from fused_vendor.core.op import Launch, Variant
from fused_vendor.core.problems.gemm import ORDER_OPERANDS, ZERO_OPERANDS, GemmProblem
from fused_vendor.core.reasons import Decline

ENTRIES = ("packed_tiled_gemm", "packed_streaming_gemm")


def has_order(problem: GemmProblem) -> bool:
    return bool(problem.weight_order or problem.up_weight_order)


def as_multiplied(problem: GemmProblem, is_ordered: bool) -> GemmProblem:
    """If `is_ordered`, each weight has a dense copy of x, with the columns in its order."""
    if not is_ordered:
        return problem
    return replace(problem, x=dense_layout(problem.dtype, problem.k), weight_order=None, up_weight_order=None)


def _has_plain_parts(problem: GemmProblem, weight: str) -> bool:
    """The kernels find a scale and its zero point by one offset of 32 bits."""
    scale, zeros = getattr(problem, f"{weight}_scale"), getattr(problem, f"{weight}_zeros")
    strides = {(each.row_stride, each.col_stride) for each in (scale, zeros) if each}
    return len(strides) < 2 and all(problem.n * row + problem.k * col < 2**32 for row, col in strides)


def decline_products(products: Sequence[GemmProblem]) -> Decline | None:
    """For those that run in one kernel."""
    if products[0].dtype.itemsize != 2:
        return Decline("unsupported_dtype", "it multiplies float16 and bfloat16 only")
    kinds = {
        (scale.dtype, each.group_size, bool(each.weight_zeros))
        for each in products
        for scale in filter(None, (each.weight_scale, each.up_weight_scale))
    }
    if len(kinds) > 1:
        return Decline(
            "unsupported_operand", "the weights differ in their groups, scales' dtype or zero points"
        )
    if not all(_has_plain_parts(each, weight) for each in products for weight in ("weight", "up_weight")):
        return Decline("unsupported_strides", "scales and zero points must lie alike, within 2**32 elements")
    multiplied = [as_multiplied(each, any(map(has_order, products))) for each in products]
    if any(each.weight_format.transposed or not each.has_aligned_inputs for each in multiplied):
        return Decline("unaligned", "rows of x and of the weights must be contiguous and 16-byte aligned")
    return None


def after_ordering(launch: Launch, places: Sequence[int]) -> Launch:
    """The op's tensors at `places` are the weights' orders. `launch` takes each weight's own x there."""
    multiply = launch.run

    def run(*tensors: Any) -> Any:
        given, copies = [*tensors], {}
        for place in places:
            order = tensors[place]
            if id(order) not in copies:  # weights that share an order share a copy
                x = tensors[0]
                copy = (
                    x.clone(memory_format=torch.contiguous_format)
                    if order is None
                    else x.index_select(-1, order)
                )
                copies[id(order)] = copy.contiguous()
            given[place] = copies[id(order)]
        return multiply(given[places[0]], *given[1:])

    return Launch(run, launch.kernel, 1 + len(places), "x is first put in the weight's order")


class NativeFourBitGemm(GemmImplementation):
    backend = "native"
    operands = (*NativeGemm.operands, "weight_scale", "up_weight_scale", *ZERO_OPERANDS, *ORDER_OPERANDS)
    entries = tuple(("cpp/native_fused/packed/linear.cu", name) for name in ENTRIES)

    def __init__(self, format: str) -> None:
        self.format = format

    def _layer(self, problem: GemmProblem) -> Layer:
        return Layer.of(problem, problem.gated and has_order(problem))

    def decline_known(self, problem: GemmProblem) -> Decline | None:
        return decline_products([problem])

    def configs(self, problem: GemmProblem) -> Sequence[str]:
        return [name for name, config in CONFIGS.items() if config.suits(self._layer(problem))]

    def default_config(self, problem: GemmProblem) -> str:
        return self.candidates(problem)[0]

    def candidates(self, problem: GemmProblem) -> Sequence[str]:
        return four_bit_configs.ranked(self._layer(problem), problem.m)[:CANDIDATES]

    def builds(self, problem: GemmProblem, config: str) -> Sequence[BuildSpec]:
        return [CONFIGS[config].spec(problem, self._layer(problem).has_x_per_weight)]

    def variant_of(self, problem: GemmProblem, config: str | None) -> Variant | None:
        return None if config is None else four_bit_configs.by_rows(self._layer(problem))

    def prepare(self, problem: GemmProblem, config: str) -> Launch:
        (spec,), product = self.builds(problem, config), as_multiplied(problem, has_order(problem))
        x_fields = dict(zip(ORDER_OPERANDS, ("x", "up_x"), strict=True))
        inputs = [x_fields.get(name, name) for name in problem.inputs]
        params = CONFIGS[config].params(FourBitParams, product)
        launch = Launch(
            gemm_launcher(spec, params, product, any_rows=True, inputs=inputs), CONFIGS[config].kernel
        )
        if has_order(problem):
            places = [at for at, name in enumerate(problem.inputs) if name in x_fields]
            launch = after_ordering(launch, places)
        return launch.at_any_size()
