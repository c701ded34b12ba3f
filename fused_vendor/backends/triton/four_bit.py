"""What the Triton kernels on 4-bit weights share. Their tiles are reasoned, and not fitted to timings."""

from collections.abc import Sequence
from typing import Any

from fused_vendor.backends.triton.calls import Pointer, stride_arguments
from fused_vendor.backends.triton.gemm import BAND_ROWS, Config, largest_that_fills
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.formats.four_bit import CHUNK
from fused_vendor.core.layouts import Layout, dense_layout
from fused_vendor.core.problems.gemm import GemmProblem

LONGEST_STEP = 128
# Of a missing part. Triton 3.6 loses constants from a tuple that holds both tuples and other things.
NO_STRIDES = (0, 0, 0)


class FourBitConfig(Config):
    """`block_n` counts the rows of one weight. A small group divides `block_k` into several steps."""

    @property
    def shared_bytes(self) -> int:
        """With room for two weights, each with its x, and for widened ones on their way to a product."""
        return (self.stages * (4 * self.block_m + self.block_n) + 2 * self.block_n) * self.block_k

    def suits(self, problem: GemmProblem) -> bool:
        """A larger tile would spill."""
        most = 1024 if problem.dtype.itemsize == 4 else 128 * 128 // len(problem.weights)
        return self.fits(problem.device) and self.block_m * self.block_n <= most

    def loop(self, *problems: GemmProblem) -> dict[str, Any]:
        """The constants of products that run in one kernel."""
        first = problems[0]
        assert first.format
        depth = self.block_k if first.dtype.itemsize == 2 else CHUNK
        step = min(depth, *map(group_of, problems))
        return {
            "FORMAT": first.format.name,
            "K": first.k,
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": step,
            "STEPS": depth // step,
            "BAND": BAND_ROWS // self.block_m,
        }


# A warp takes 16 of the weight's rows, as wgmma needs. A step's own sums double a tile's registers.
CONFIGS = {
    config.name: config
    for config in (
        FourBitConfig("packed", 128, 128, 64, 8, 3),
        FourBitConfig("packed", 64, 128, 64, 8, 3),
        FourBitConfig("packed", 64, 64, 64, 4, 3),
        FourBitConfig("packed", 32, 64, 128, 4, 3),
        FourBitConfig("packed", 16, 64, 128, 4, 5),
        FourBitConfig("packed", 16, 64, 64, 4, 3),
    )
}
SMALLEST = [*CONFIGS][-1]


def group_of(problem: GemmProblem) -> int:
    """A row's one scale has a stride of 0, so it serves groups of any size."""
    return problem.group_size or LONGEST_STEP


def default_among(configs: Sequence[Config], m: int, n: int, device: DeviceFacts) -> Config:
    """The last is only for a GPU with little shared memory."""
    return largest_that_fills([each for each in configs if each.name != SMALLEST] or configs, m, n, device)


def x_for(problem: GemmProblem, weight: str) -> Layout:
    return dense_layout(problem.dtype, problem.k) if getattr(problem, f"{weight}_order") else problem.x


def _parts(problem: GemmProblem, weight: str) -> list[Layout | None]:
    return [getattr(problem, name) for name in (weight, f"{weight}_scale", f"{weight}_zeros")]


def pointers_of(problem: GemmProblem, weight: str) -> list[Pointer | None]:
    """Of its x, data, scale and zero points."""
    return [*map(Pointer.to, (x_for(problem, weight), *_parts(problem, weight)))]


def strides_of(problem: GemmProblem, weight: str) -> tuple[Any, ...]:
    """As `add_four_bit_step` takes them."""
    return tuple(
        (0, *stride_arguments(each.row_stride, each.col_stride)) if each else NO_STRIDES
        for each in _parts(problem, weight)
    )


def operands_of(x: Any, weights: Sequence[Any], parts: Sequence[Any]) -> list[Any]:
    """The tensors for each weight's `pointers_of`. Weights that share one order share one copy of x."""
    count, last, ordered = len(parts) // len(weights), None, x
    found: list[Any] = []
    for at, weight in enumerate(weights):
        scale, zeros, order, *_ = *parts[at * count : (at + 1) * count], None, None
        if order is not last:
            last, ordered = order, x if order is None else x.reshape(-1, x.shape[-1]).index_select(1, order)
        found += ordered, weight, scale, zeros
    return found
