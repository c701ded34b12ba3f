"""`linear`, `matmul` and `bmm`, which share one kernel."""

from collections.abc import Sequence
from typing import cast

import torch

from fused_vendor.backends.gemm import GemmImplementation
from fused_vendor.backends.opencl.calls import BoundKernel, KernelCall, OpenCLImplementation, entry
from fused_vendor.backends.opencl.driver import Limits
from fused_vendor.backends.opencl.operands import Operand
from fused_vendor.backends.opencl.tiles import TILES, ranked_tiles
from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.core.layouts import Output
from fused_vendor.core.problems.contraction import ContractionProblem, Dim
from fused_vendor.core.problems.gemm import GemmProblem

GEMM = entry("gemm", "gemm")
LINEAR_INPUTS = ("x", "weight", "bias", "scale", "residual")  # in the kernel's order


def _gemm_call(
    config: str,
    sizes: tuple[int, int, int, int],
    inputs: Sequence[Operand | None],
    out: Operand,
    result: Output,
    activation: str | None,
) -> KernelCall:
    (batch, m, n, k), tile = sizes, TILES[config]
    a, b = cast(Sequence[Operand], inputs[:2])
    defines = tile.defines() | {
        "IS_HALF": int(a.dtype == torch.float16),
        "A_ALONG_K": int(a.strides[-2] != 1 or k == 1),
        "B_ALONG_K": int(b.strides[-2] != 1 or k == 1),
    }
    scalars = (ACTIVATIONS.index(activation), m, n, k)
    return KernelCall(GEMM, defines, tile.groups(batch, m, n), tile.items, inputs, out, result, scalars)


class OpenCLLinear(GemmImplementation, OpenCLImplementation[GemmProblem]):
    entries = (GEMM,)
    operands = (*LINEAR_INPUTS, "out")
    takes_empty_k = True
    decline_known = OpenCLImplementation.decline

    def configs_on(self, problem: GemmProblem, limits: Limits) -> Sequence[str]:
        return ranked_tiles(1, problem.m, problem.n, limits)

    def kernel_call(self, problem: GemmProblem, config: str) -> KernelCall:
        m, n, k = problem.m, problem.n, problem.k
        shapes = {"x": (m, k), "weight": (n, k)}
        *inputs, out = [
            Operand.matrix(getattr(problem, name), *shapes.get(name, (m, n)))
            for name in (*LINEAR_INPUTS, "out")
        ]
        result = Output(problem.out_shape, problem.out.dtype)
        return _gemm_call(config, (1, m, n, k), inputs, cast(Operand, out), result, problem.activation)

    def bind(self, problem: GemmProblem, config: str) -> BoundKernel:
        positions = [problem.inputs.index(name) for name in LINEAR_INPUTS]
        return BoundKernel(self.kernel_call(problem, config), positions, len(problem.inputs))


class OpenCLMatmul(OpenCLImplementation[ContractionProblem]):
    entries = (GEMM,)

    def configs_on(self, problem: ContractionProblem, limits: Limits) -> Sequence[str]:
        return ranked_tiles(problem.batch, problem.m.size, problem.n.size, limits)

    def kernel_call(self, problem: ContractionProblem, config: str) -> KernelCall:
        def operand(name: str, rows: Dim, cols: Dim) -> Operand:
            dims = (*reversed(problem.batches), rows, cols)
            return Operand.of(problem.dtype, [(dim.size, getattr(dim, name)) for dim in dims])

        m, n, k = problem.m, problem.n, problem.k
        inputs = [operand("a", m, k), operand("b", n, k), None, None, None]
        sizes = (problem.batch, m.size, n.size, k.size)
        return _gemm_call(config, sizes, inputs, operand("out", m, n), problem.out, None)
