"""`linear` and `gated_linear` as one Triton kernel, for any shape, strides and dtype."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, ClassVar

import torch

from fused_vendor.backends.gemm import GemmImplementation
from fused_vendor.backends.triton.calls import (
    Descriptor,
    Integer,
    KernelCall,
    Pointer,
    extent,
    stride_arguments,
)
from fused_vendor.backends.triton.launch import Run, TritonImplementation, activation_constants, decline_erf
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Layout, Output, dense_strides
from fused_vendor.core.op import Resize, Sizes, Tensors, Variant
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.reasons import Decline

BAND_ROWS = 2048


@dataclass(frozen=True)
class Config:
    """`block_n` counts gate and up columns together, and `block_k` 16-bit elements: fp32 takes half."""

    loads: str  # "tma", or any other name for loads through pointers
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int

    @property
    def name(self) -> str:
        return f"{self.loads}_{self.block_m}x{self.block_n}x{self.block_k}_s{self.stages}"

    def suits(self, problem: GemmProblem) -> bool:
        if self.loads == "tma":
            residual = problem.residual is None or problem.residual.is_aligned_row_major(problem.n)
            aligned = problem.has_aligned_inputs and problem.has_aligned_output and residual
            return problem.device.is_hopper and problem.out.dtype.itemsize == 2 and problem.k > 0 and aligned
        return self.fits(problem.device)

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.block_m + self.block_n) * self.block_k * 2

    def fits(self, device: DeviceFacts) -> bool:
        return device.kind == "cpu" or self.shared_bytes < device.shared_bytes

    def suits_dtype(self, dtype: torch.dtype, device: DeviceFacts) -> bool:
        """Without tensor cores, a wide tile spills."""
        return self.fits(device) and (dtype.itemsize == 2 or self.block_n <= 64)

    def tiles(self, m: int, n: int) -> int:
        return math.ceil(m / self.block_m) * math.ceil(n / self.block_n)

    def constants(self, dtype: torch.dtype, tf32: bool, device: DeviceFacts) -> dict[str, Any]:
        return {
            "PRECISION": dot_precision(tf32, device),
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k * 2 // dtype.itemsize,
            "BAND": BAND_ROWS // self.block_m,
        }

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages}


CONFIGS = {
    config.name: config
    for config in (
        Config("tma", 128, 256, 64, 8, 3),
        Config("pointer", 128, 128, 64, 8, 3),
        Config("pointer", 128, 128, 32, 8, 3),
        Config("pointer", 64, 64, 64, 4, 3),
        Config("pointer", 16, 32, 256, 4, 3),
    )
}


def matrix_strides(layout: Layout | None) -> tuple[Any, ...]:
    """As `locate` in triton_kernels/gemm.py takes them."""
    if layout is None:
        return 0, 0
    strides = stride_arguments(layout.row_stride, layout.col_stride)
    if not layout.batch_rows:
        return strides
    # A vector can run down a column only if no batch ends inside it.
    rows = (Integer.aligned if layout.row_stride == 1 else Integer)(layout.batch_rows, bits=32)
    return *strides, rows, Integer.aligned(layout.batch_stride)


def dot_precision(tf32: bool, device: DeviceFacts) -> str:
    return "tf32" if tf32 and device.kind == "cuda" else "ieee"


def largest_that_fills(
    configs: Sequence[Config], m: int, n: int, device: DeviceFacts, batch: int = 1
) -> Config:
    """The first tile that is not mostly empty and still gives most SMs one, or else the last."""
    for config in configs:
        is_full = m > config.block_m // 2 and (n > config.block_n // 2 or config.block_n <= 64)
        if is_full and batch * config.tiles(m, n) >= 0.7 * device.sm_count:
            return config
    return configs[-1]


class TritonGemm(TritonImplementation[GemmProblem], GemmImplementation):
    operands: ClassVar[Any] = ("x", "weight", "out", "bias", "up_weight", "up_bias", "scale", "residual")
    table: ClassVar[Mapping[str, Config]] = CONFIGS
    takes_empty_k = True

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.entries = (("triton_kernels/gemm.py", kernel),)

    def decline_known(self, problem: GemmProblem) -> Decline | None:
        return decline_erf(problem.activation, problem.dtype)

    def configs(self, problem: GemmProblem) -> Sequence[str]:
        return [name for name, config in self.table.items() if config.suits(problem)]

    def default_config(self, problem: GemmProblem) -> str:
        configs = [CONFIGS[name] for name in self.configs(problem)]
        return largest_that_fills(configs, problem.m, problem.n * len(problem.weights), problem.device).name

    def variant_of(self, problem: GemmProblem, config: str | None) -> Variant | None:
        # The default changes only after a multiple of 8 rows, where a tile is half full or a new one starts.
        default = lru_cache(2048)(lambda m: self.default_config(replace(problem, out_shape=(m, problem.n))))
        return None if config is None else lambda sizes: (default(-(-sizes[1] // 8) * 8), sizes[3])

    def kernel_calls(self, problem: GemmProblem, config: str) -> Sequence[KernelCall]:
        chosen = CONFIGS[config]
        constants = chosen.constants(problem.dtype, problem.tf32, problem.device)
        # A whole tile of residual and result would crowd out a stage.
        constants["HALVES"] = chosen.block_n // len(problem.weights) > 128
        constants["TRANSPOSED"] = problem.weight_format.transposed
        return [self.product_call("gemm", problem, chosen, constants["BLOCK_K"], constants)]

    def product_call(
        self, module: str, problem: GemmProblem, chosen: Config, block_k: int, constants: Any
    ) -> KernelCall:
        """For any format. `constants` are those that only this module's kernels have."""
        m, n, k, tma = problem.m, problem.n, problem.k, chosen.loads == "tma"
        block_m, block_n = chosen.block_m, chosen.block_n // len(problem.weights)
        # The shape and the block of each operand that TMA may move.
        matrices = {
            "x": ((m, k), (block_m, block_k)),
            **dict.fromkeys(("weight", "up_weight"), ((n, k), (block_n, block_k))),
            **dict.fromkeys(("residual", "out"), ((m, n), (block_m, block_n >> constants.get("HALVES", 0)))),
        }

        def tensor(name: str) -> Pointer | Descriptor | None:
            layout = getattr(problem, name)
            if not (layout and tma and name in matrices):
                return Pointer.to(layout, problem.device)
            shape, block = matrices[name]
            if name.endswith("weight") and problem.weight_format.transposed:
                return Descriptor(layout.dtype, shape[::-1], (layout.col_stride, 1), block[::-1])
            return Descriptor(layout.dtype, shape, (layout.row_stride, 1), block)

        unscaled, scales = problem.inputs[:5], problem.inputs[5:]
        scalars = {
            "strides": tuple(matrix_strides(getattr(problem, name)) for name in (*unscaled, "out", *scales)),
            "m": Integer(m, bits=32),
            "n": extent(n),
            "k": extent(k),
            **activation_constants(problem.activation, problem.dtype, problem.device),
            **constants,
            **{"BLOCK_M": block_m, "BLOCK_N": block_n, "BAND": BAND_ROWS // block_m},
        }
        tiles = chosen.tiles(m, n * len(problem.weights))
        programs = min(tiles, problem.device.sm_count) if tma else tiles
        tensors, out = [*map(tensor, (*problem.inputs, "out"))], Output(problem.out_shape, problem.out.dtype)
        varying = "m", "strides"
        return KernelCall(module, self.kernel, programs, tensors, [out], scalars, chosen.options, varying)

    def resizer(self, problem: GemmProblem, config: str, runs: Sequence[partial[Any]]) -> Resize:
        chosen, n, columns = self.table[config], problem.n, problem.n * len(problem.weights)
        most = problem.device.sm_count if chosen.loads == "tma" else math.inf
        _, (_, strides), extents, _ = runs[0].args
        weights = range(1, 1 + len(problem.weights))

        def resized(sizes: Sizes, tensors: Tensors) -> Run:
            _, m, leading, _ = sizes
            batched = tuple([(*each[:2], leading[-1], each[3]) if each[2:] else each for each in strides])
            matrices = [
                (shape if i in weights else (m, shape[1]), steps) for i, (shape, steps) in enumerate(extents)
            ]
            out = ((*leading, n), dense_strides((*leading, n)), problem.out.dtype)
            return partial(runs[0].func, min(most, chosen.tiles(m, columns)), (m, batched), matrices, [out])

        return resized
