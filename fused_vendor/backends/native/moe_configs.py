"""The tiles that the native `moe` is built with, and the rule that picks among them."""

from dataclasses import dataclass

from fused_vendor.backends.abi import gemm_defines
from fused_vendor.build import BuildSpec
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.layouts import Strided
from fused_vendor.core.problems.moe import MoeProblem

# With experts this wide, a copy of the tokens in their order costs less than gathering them in each tile.
COPIES_FROM_INNER = 2560


def is_transposed(weight: Strided) -> bool:
    """Whether each expert's matrix is stored as [K, N]."""
    return weight.strides[2] != 1


@dataclass(frozen=True)
class Config:
    """A tile has `weight_rows` of one expert, gate and up together, and at most `rows` of its pairs."""

    weight_rows: int
    rows: int
    loads_rows_by_tma: bool = False  # wherever they lie in order

    @property
    def name(self) -> str:
        return f"grouped_{self.weight_rows}x{self.rows}"

    def copies_rows(self, problem: MoeProblem) -> bool:
        return self.loads_rows_by_tma and problem.inner >= COPIES_FROM_INNER

    def spec(self, problem: MoeProblem) -> BuildSpec:
        transposed = {name: is_transposed(getattr(problem, name)) for name in ("gate_up", "down")}
        stored_as = [problem.format.name] if problem.format else []
        words = ["native_moe", self.name, dtype_name(problem.dtype), *stored_as]
        words += [f"{name}_kn" for name in transposed if transposed[name]]
        macros = gemm_defines(
            dtype=problem.dtype,
            input_dtype=problem.down.dtype,
            mma_n=self.rows,
            warpgroups=self.weight_rows // 128,
            loads_rows_by_tma=self.loads_rows_by_tma,
            **{f"transposed_{name}": value for name, value in transposed.items()},
        )
        return BuildSpec("_".join(words), "native_fused/moe/moe.cu", "sm_90a", macros)


FEW_ROWS = Config(128, 32)
MANY_ROWS = Config(256, 192, loads_rows_by_tma=True)
MANY_QUANTIZED_ROWS = Config(256, 128)
CONFIGS = {config.name: config for config in (FEW_ROWS, MANY_ROWS, MANY_QUANTIZED_ROWS)}


def configs_of(problem: MoeProblem) -> tuple[Config, Config]:
    return FEW_ROWS, MANY_QUANTIZED_ROWS if problem.format else MANY_ROWS


def default_config(problem: MoeProblem, tokens: int) -> Config:
    return configs_of(problem)[tokens * problem.top_k > 16 * problem.experts]
