"""`rnn_cell` and `lstm_cell`, each as one launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fused_vendor.backends import decline_extents
from fused_vendor.backends.triton.calls import Integer, KernelCall, stride_arguments
from fused_vendor.backends.triton.gemm import Config, largest_that_fills, matrix_strides
from fused_vendor.backends.triton.tensors import TritonTensors, pointers
from fused_vendor.problems.tensors import TensorProblem
from fused_vendor.registry import Decline

CONFIGS = {
    config.name: config
    for config in (
        Config("pointer", 128, 256, 64, 8, 3),
        Config("pointer", 128, 128, 64, 4, 3),
        Config("pointer", 64, 64, 128, 4, 4),
        Config("pointer", 64, 32, 128, 4, 4),
        Config("pointer", 64, 16, 128, 4, 6),
        Config("pointer", 16, 32, 256, 4, 4),
        Config("pointer", 16, 32, 64, 4, 2),
    )
}


class TritonCell(TritonTensors):
    def __init__(self, kernel: str, gates: int) -> None:
        self.kernel, self.gates = kernel, gates
        self.entries = (("triton_kernels/cells.py", kernel),)

    def _matrix_shape(self, problem: TensorProblem) -> tuple[int, int]:
        return math.prod(problem.first.shape[:-1]), problem.operands["w_hh"].shape[0]

    def decline(self, problem: TensorProblem) -> Decline | None:
        return decline_extents(*self._matrix_shape(problem), problem.first.shape[-1])

    def configs(self, problem: TensorProblem) -> Sequence[str]:
        return [name for name, config in CONFIGS.items() if config.suits_dtype(problem.dtype, problem.device)]

    def default_config(self, problem: TensorProblem) -> str:
        configs = [CONFIGS[name] for name in self.configs(problem)]
        return largest_that_fills(configs[:-1] or configs, *self._matrix_shape(problem), problem.device).name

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
        call = self.call(
            self.kernel,
            chosen.tiles(m, n),
            pointers(problem, "input", "hx", *parameters, *cell),
            problem.results,
            chosen.options,
            strides=(x, h, *[self._interleaved(problem, name) for name in parameters], *c),
            m=Integer(m, bits=32),
            k=Integer.aligned(problem.first.shape[-1], bits=32),
            hidden=Integer.aligned(n // self.gates, bits=32),
            RELU=problem.options.get("nonlinearity") == "relu",
            **chosen.constants(problem.dtype, problem.tf32, problem.device),
        )
        return [call]
