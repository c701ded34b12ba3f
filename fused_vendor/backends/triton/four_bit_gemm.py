"""`linear` and `gated_linear` on 4-bit weights as one Triton kernel, for any shape and strides."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fused_vendor.backends.triton import four_bit
from fused_vendor.backends.triton.calls import Integer, KernelCall, Pointer, entries_in, extent
from fused_vendor.backends.triton.gemm import TritonGemm, matrix_strides
from fused_vendor.backends.triton.launch import Run, activation_constants
from fused_vendor.core.layouts import Output
from fused_vendor.core.op import Launch, Resize
from fused_vendor.core.problems.gemm import ORDER_OPERANDS, ZERO_OPERANDS, GemmProblem


def _orders(problem: GemmProblem) -> int:
    return sum(name in problem.operands for name in ORDER_OPERANDS)


class TritonFourBitGemm(TritonGemm):
    operands = (*TritonGemm.operands, "weight_scale", "up_weight_scale", *ZERO_OPERANDS, *ORDER_OPERANDS)
    table = four_bit.CONFIGS

    def __init__(self, format: str, kernel: str) -> None:
        self.format, self.kernel = format, kernel
        self.entries = entries_in("four_bit_gemm", kernel)

    def default_config(self, problem: GemmProblem) -> str:
        configs = [self.table[name] for name in self.configs(problem)]
        return four_bit.default_among(configs, problem.m, problem.n, problem.device).name

    def kernel_calls(self, problem: GemmProblem, config: str) -> Sequence[KernelCall]:
        chosen, weights = four_bit.CONFIGS[config], ("weight", "up_weight")[: len(problem.weights)]
        epilogue = [getattr(problem, name) for name in (*problem.inputs[1 + len(weights) : 5], "out")]
        # Where a linear layer has no second x, `finish` expects its weight's strides.
        xs = four_bit.x_for(problem, weights[0]), four_bit.x_for(problem, weights[-1])
        scalars = {
            "strides": tuple(map(matrix_strides, (*xs, *epilogue))),
            "weight_strides": tuple(four_bit.strides_of(problem, each) for each in weights),
            "m": Integer(problem.m, bits=32),
            "n": extent(problem.n),
            **activation_constants(problem.activation, problem.dtype, problem.device),
            "GROUP": four_bit.group_of(problem),
            "SHARES_X": not _orders(problem),
            **chosen.loop(problem),
        }
        tensors = [each for weight in weights for each in four_bit.pointers_of(problem, weight)]
        tensors += map(Pointer.to, epilogue)
        programs = chosen.tiles(problem.m, problem.n)
        outputs, varying = [Output(problem.out_shape, problem.out.dtype)], ("m", "strides")
        return [
            KernelCall(
                "four_bit_gemm", self.kernel, programs, tensors, outputs, scalars, chosen.options, varying
            )
        ]

    def join(self, problem: GemmProblem, config: str, runs: Sequence[Run]) -> Run:
        (multiply,), rest, end = runs, 1 + len(problem.weights), len(problem.inputs)

        def run(*given: Any) -> Any:
            operands = four_bit.operands_of(given[0], given[1:rest], given[5:end])
            return multiply(*operands, *given[rest:5], *given[end:])

        return run

    def resizer(self, problem: GemmProblem, config: str, runs: Sequence[partial[Any]]) -> Resize:
        # With no up weight, a tile is counted as these configurations do.
        product = super().resizer(replace(problem, up_weight=None), config, runs)
        return lambda sizes, tensors: self.join(problem, config, [product(sizes, tensors)])

    def prepare(self, problem: GemmProblem, config: str) -> Launch:
        launch = super().prepare(problem, config)
        if not _orders(problem):
            return launch
        return replace(launch, launches=1 + _orders(problem), note="x is first put in the weight's order")
