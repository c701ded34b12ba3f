"""The accuracy contract, as a check against fp64 that tests, benchmarks and the tuner share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fused_vendor.core.formats import FORMATS

NORM_FACTOR_16_BIT = 1.05
FACTOR_FP32 = 4.0
FP32_EPS = 2**-23
ABSOLUTE_SLACK = 5e-5
# With fewer elements than this, one unlucky rounding can decide the norm.
NORM_NEEDS_ELEMENTS = 256


def as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    info = torch.finfo(dtype)
    return torch.exp2(values.abs().clamp(min=info.smallest_normal).log2().floor()) * info.eps


def in_fp64(reference: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    def widen(value: Any) -> Any:
        return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    return reference(*map(widen, arguments))


@dataclass(frozen=True)
class Errors:
    norm: float  # relative to the norm of the exact result
    worst: float


class Yardstick:
    """What a result is judged by: the exact one, and eager torch's errors. `dtype` is the operands'."""

    def __init__(self, exact: torch.Tensor, eager: torch.Tensor, dtype: torch.dtype) -> None:
        self.exact = exact.double()
        self.result_dtype = eager.dtype
        self.dtype = dtype
        self.eager = self.errors(eager)

    def _gaps(self, result: torch.Tensor) -> torch.Tensor:
        """Infinite where only one side is NaN, or they differ in an infinity."""
        result = result.double()
        same = (result == self.exact) | (result.isnan() & self.exact.isnan())
        return (result - self.exact).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)

    def errors(self, result: torch.Tensor) -> Errors:
        if result.numel() == 0:
            return Errors(0.0, 0.0)
        gaps = self._gaps(result)
        size = float(self.exact.nan_to_num(0, 0, 0).norm())
        return Errors(float(gaps.norm()) / (size or 1.0), float(gaps.max()))

    def violation(self, result: torch.Tensor, slack: float = 1) -> str | None:
        """How `result` breaks the contract, if it does. `slack` multiplies the limits."""
        if result.shape != self.exact.shape or result.dtype != self.result_dtype:
            expected = f"{self.result_dtype} {list(self.exact.shape)}"
            return f"the result is {result.dtype} {list(result.shape)}, not {expected}"
        if result.numel() == 0:
            return None
        errors = self.errors(result)
        if not result.is_floating_point():
            return f"an integer is off by {errors.worst:.0f}" if errors.worst else None
        largest = self.exact.nan_to_num(0, 0, 0).abs().max()
        one_ulp = float(ulp(largest, self.dtype))
        if self.dtype == torch.float32:
            norm_limit = FACTOR_FP32 * max(self.eager.norm, FP32_EPS)
            worst_limit = FACTOR_FP32 * (self.eager.worst + one_ulp)
        else:
            norm_limit = NORM_FACTOR_16_BIT * self.eager.norm
            if result.dtype == torch.float32:  # such as statistics, where the order of a sum shows
                norm_limit = max(norm_limit, FACTOR_FP32 * FP32_EPS)
            worst_limit = self.eager.worst + max(one_ulp, ABSOLUTE_SLACK)
        norm_limit, worst_limit = slack * norm_limit, slack * worst_limit
        if errors.worst > worst_limit or errors.worst == torch.inf:
            return f"its worst element is off by {errors.worst:.3g}, and the limit is {worst_limit:.3g}"
        if errors.norm > norm_limit and result.numel() >= NORM_NEEDS_ELEMENTS:
            return f"its norm-wise error is {errors.norm:.3g}, and the limit is {norm_limit:.3g}"
        return None


def operand_dtype(arguments: Sequence[Any]) -> torch.dtype:
    """x's. A quantised x counts as the dtype that is its op's last option."""
    is_quantized = any(each.quantizes_x and each.storage == arguments[0].dtype for each in FORMATS.values())
    return arguments[-1] if is_quantized else arguments[0].dtype


def yardsticks(reference: Callable[..., Any], arguments: Sequence[Any]) -> list[Yardstick]:
    """One for each result of `reference(*arguments)`."""
    exact, eager = as_tuple(in_fp64(reference, arguments)), as_tuple(reference(*arguments))
    dtype = operand_dtype(arguments)
    return [Yardstick(*pair, dtype) for pair in zip(exact, eager, strict=True)]
