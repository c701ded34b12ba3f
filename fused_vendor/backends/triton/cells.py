"""`rnn_cell` and `lstm_cell`, each as one launch."""

import math
from collections.abc import Sequence
from typing import Any

from fused_vendor.backends.triton.block_cost import BlockCost
from fused_vendor.backends.triton.calls import Integer, KernelCall, entries_in, extent, stride_arguments
from fused_vendor.backends.triton.gemm import Config, matrix_strides
from fused_vendor.backends.triton.tensors import TritonTensors
from fused_vendor.core.problems.tensors import TensorProblem

# Fitted on 46 cells.
COSTS = {
    Config("pointer", 128, 256, 64, 8, 3): BlockCost(0.80, 0.0, 9.0),
    Config("pointer", 128, 128, 64, 4, 3): BlockCost(0.67, 0.43, 5.2),
    Config("pointer", 64, 128, 64, 4, 4): BlockCost(0.42, 0.28, 2.1),
    Config("pointer", 64, 64, 128, 4, 4): BlockCost(0.42, 0.0, 3.1),
    Config("pointer", 64, 32, 128, 4, 4): BlockCost(0.34, 0.25, 1.7),
    Config("pointer", 64, 16, 128, 4, 6): BlockCost(0.21, 0.22, 2.5),
    Config("pointer", 16, 32, 256, 4, 4): BlockCost(0.51, 0.35, 1.2),
}
# For GPUs with too little shared memory for the others.
SMALLEST = Config("pointer", 16, 32, 64, 4, 2)
CONFIGS = {config.name: config for config in (*COSTS, SMALLEST)}


class TritonCell(TritonTensors):
    def __init__(self, kernel: str, gates: int) -> None:
        self.kernel, self.gates = kernel, gates
        self.entries = entries_in("cells", kernel)

    def _matrix_shape(self, problem: TensorProblem) -> tuple[int, int]:
        return math.prod(problem.first.shape[:-1]), problem.operands["w_hh"].shape[0]

    def counts(self, problem: TensorProblem) -> Sequence[int]:
        return *self._matrix_shape(problem), problem.first.shape[-1]

    def configs(self, problem: TensorProblem) -> Sequence[str]:
        return [name for name, config in CONFIGS.items() if config.suits_dtype(problem.dtype, problem.device)]

    def default_config(self, problem: TensorProblem) -> str:
        return min(self.configs(problem), key=lambda name: self.microseconds(problem, name))

    def microseconds(self, problem: TensorProblem, config: str) -> float:
        chosen, k = CONFIGS[config], problem.first.shape[-1] + problem.operands["hx"].shape[-1]
        if chosen is SMALLEST:
            return math.inf
        return COSTS[chosen].total(chosen, chosen.tiles(*self._matrix_shape(problem)), k, problem.device)

    def _interleaved(self, problem: TensorProblem, name: str) -> tuple[Any, ...] | None:
        """Row `gates * unit + gate` of what the kernel sees is row `hidden * gate + unit` of the tensor."""
        if (tensor := problem.operands.get(name)) is None:
            return None
        row, col = (*tensor.strides, 1)[:2]
        if self.gates == 1:
            return stride_arguments(row, col)
        gate_stride = tensor.shape[0] // self.gates * row
        return *stride_arguments(gate_stride, col), self.gates, *stride_arguments(row)

    def kernel_calls(self, problem: TensorProblem, config: str) -> Sequence[KernelCall]:
        chosen, (m, n) = CONFIGS[config], self._matrix_shape(problem)
        parameters, cell = ("w_ih", "w_hh", "b_ih", "b_hh"), ["cx"] * (self.gates > 1)
        x, h, *c = [matrix_strides(problem.operands[name].matrix()) for name in ("input", "hx", *cell)]
        inputs = "input", "hx", *parameters, *cell
        call = self.launch(problem, self.kernel, chosen.tiles(m, n), chosen.options)(
            *inputs,
            strides=(x, h, *[self._interleaved(problem, name) for name in parameters], *c),
            m=Integer(m, bits=32),
            k=extent(problem.first.shape[-1]),
            hidden=extent(n // self.gates),
            RELU=problem.options.get("nonlinearity") == "relu",
            **chosen.constants(problem.dtype, problem.tf32, problem.device),
        )
        return [call]
