"""`matmul`, `bmm` and `einsum` as one launch of the batched GEMM."""

from collections.abc import Sequence
from typing import Any

from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.triton import gemm
from fused_vendor.backends.triton.calls import Integer, KernelCall, caller, extent
from fused_vendor.backends.triton.launch import TritonImplementation
from fused_vendor.core.problems.contraction import ContractionProblem, Dim
from fused_vendor.core.reasons import Decline

KERNEL = "batched_gemm"
CONFIGS = {name: config for name, config in gemm.CONFIGS.items() if config.loads != "tma"}


def _levels(dims: Sequence[Dim]) -> tuple[Any, ...]:
    return tuple((Integer(dim.size, bits=32), *map(Integer.aligned, dim[1:])) for dim in dims)


class TritonContraction(TritonImplementation[ContractionProblem]):
    entries = ((f"triton_kernels/{KERNEL}.py", KERNEL),)

    def decline(self, problem: ContractionProblem) -> Decline | None:
        sizes = (problem.m.size, problem.n.size)
        programs = problem.batch * max(config.tiles(*sizes) for config in CONFIGS.values())
        return decline_extents(*sizes, problem.k.size, problem.depth, programs)

    def configs(self, problem: ContractionProblem) -> Sequence[str]:
        return [name for name, config in CONFIGS.items() if config.fits(problem.device)]

    def default_config(self, problem: ContractionProblem) -> str:
        configs = [CONFIGS[name] for name in self.configs(problem)]
        sizes = problem.m.size, problem.n.size
        return gemm.largest_that_fills(configs, *sizes, problem.device, problem.batch).name

    def kernel_calls(self, problem: ContractionProblem, config: str) -> Sequence[KernelCall]:
        chosen, (a, b, out) = CONFIGS[config], problem.layouts()
        m, n, k = problem.m.size, problem.n.size, problem.k.size
        scalars = {
            "strides": tuple(map(gemm.matrix_strides, (a, b, out))),
            "batches": _levels(problem.batches),
            "depths": _levels(problem.depths),
            "depth_count": Integer(problem.depth, bits=32) if problem.depths else 1,
            "m": (Integer.aligned if 1 in (a.row_stride, out.row_stride) else Integer)(m, bits=32),
            "n": extent(n),
            "k": extent(k),
            "TRANSPOSED": b.row_stride == 1 and b.col_stride != 1,
            **chosen.constants(problem.dtype, problem.tf32, problem.device),
        }
        call = caller(KERNEL, KERNEL, problem.batch * chosen.tiles(m, n), problem.device, **chosen.options)
        return [call(a, b, outputs=[problem.out], **scalars)]
