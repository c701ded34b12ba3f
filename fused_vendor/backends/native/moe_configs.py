"""The tiles that the native `moe` is built with, and the rule that picks among them."""

from dataclasses import dataclass

from fused_vendor.backends.abi import gemm_defines
from fused_vendor.build import BuildSpec
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.layouts import Strided
from fused_vendor.core.problems.moe import MoeProblem

# With experts this wide, a copy of the tokens in their order costs less than gathering them in each tile.
COPIES_FROM_INNER = 2560
WEIGHTS = ("gate_up", "down")


def is_transposed(weight: Strided) -> bool:
    """Whether each expert's matrix is stored as [K, N]."""
    return weight.strides[2] != 1


def _decoding(problem: MoeProblem) -> tuple[list[str], dict[str, object]]:
    """The words in a build's name, and its macros, that say how 4-bit weights are widened."""
    if not (problem.format and problem.is_four_bit):
        return [], {}
    words: list[str] = []
    macros: dict[str, object] = {"decoder": problem.format.name.capitalize()}
    for name in WEIGHTS:
        scale, has_zeros = getattr(problem, f"{name}_scale").dtype, bool(getattr(problem, f"{name}_zeros"))
        words.append(dtype_name(scale) + "_zeros" * has_zeros)
        macros |= {f"{name}_scale": scale, f"{name}_zeros": has_zeros}
    return [*dict.fromkeys(words)], macros


@dataclass(frozen=True)
class Config:
    """A tile has `weight_rows` of one expert, gate and up together, and at most `rows` of its pairs."""

    weight_rows: int
    rows: int
    loads_rows_by_tma: bool = False  # wherever they lie in order

    @property
    def streams(self) -> bool:
        """Whether it is of the kernel for few rows in 4 bits, whose tiles are too low for a warpgroup."""
        return self.weight_rows < 128

    @property
    def name(self) -> str:
        return f"{'streaming' if self.streams else 'grouped'}_{self.weight_rows}x{self.rows}"

    def copies_rows(self, problem: MoeProblem) -> bool:
        return self.loads_rows_by_tma and problem.inner >= COPIES_FROM_INNER

    def spec(self, problem: MoeProblem) -> BuildSpec:
        transposed = {name: is_transposed(getattr(problem, name)) for name in WEIGHTS}
        stored_as = [problem.format.name] if problem.format else []
        parts, decoding = _decoding(problem)
        # The options cost next to nothing, so 4-bit weights have no build without them.
        is_extended = problem.is_extended or problem.is_four_bit
        words = ["native_moe", self.name, dtype_name(problem.dtype), *stored_as, *parts]
        words += [f"{name}_kn" for name in transposed if transposed[name]]
        words += ["extended"] * is_extended + ["interleaved"] * problem.interleaved
        macros = gemm_defines(
            dtype=problem.dtype,
            input_dtype=problem.dtype if problem.is_four_bit else problem.down.dtype,
            mma_n=self.rows,
            warpgroups=self.weight_rows // 128,
            loads_rows_by_tma=self.loads_rows_by_tma,
            extended=is_extended,
            interleaved=problem.interleaved,
            four_bit=problem.is_four_bit,
            **{f"transposed_{name}": value for name, value in transposed.items()},
            **decoding,
        )
        source = "streaming.cu" if self.streams else "moe.cu"
        return BuildSpec("_".join(words), f"native_fused/moe/{source}", "sm_90a", macros)


FEW_ROWS = Config(128, 32)
MANY_ROWS = Config(256, 192, loads_rows_by_tma=True)
MANY_QUANTIZED_ROWS = Config(256, 128)
# Each with the most pairs that an average expert may have, for it to be the default. A streaming tile that an
# expert outgrows widens its weights twice, so those have room to spare.
FOUR_BIT = {
    Config(16, 8): 3,
    Config(16, 16): 6,
    Config(384, 64): 48,
    Config(256, 160, loads_rows_by_tma=True): None,
}


def configs_of(problem: MoeProblem) -> dict[str, Config]:
    large = MANY_QUANTIZED_ROWS if problem.format else MANY_ROWS
    return {each.name: each for each in (FOUR_BIT if problem.is_four_bit else (FEW_ROWS, large))}


def default_config(problem: MoeProblem, tokens: int) -> Config:
    pairs = tokens * problem.top_k
    if not problem.is_four_bit:
        return [*configs_of(problem).values()][pairs > 16 * problem.experts]
    return next(
        each
        for each, most in FOUR_BIT.items()
        if most is None or pairs <= most * problem.experts or tokens <= each.rows
    )
