"""How products of queries and keys become weights: the options that all three attention ops share."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core import checks
from fused_vendor.core.layouts import Strided
from fused_vendor.core.op import Options
from fused_vendor.core.problems import MAX_EXTENT
from fused_vendor.core.problems.gemm import tf32_is_allowed
from fused_vendor.ops.arguments import flag, integer, number
from fused_vendor.ops.softmax import MASKED_SOFTMAX

Window = tuple[int | None, int | None]
SCHEMA = ("bool causal", "float? scale", "int? window_left", "int? window_right", "float? softcap")
# A cap and its inverse must both be normal numbers in float32.
LEAST_SOFTCAP, MOST_SOFTCAP = 1e-30, 1e30


def _side(size: Any) -> int | None:
    if size is None:
        return None
    size = integer("window", size)
    return size if size < MAX_EXTENT else None


def scoring_options(causal: Any, scale: Any, window: Any, softcap: Any) -> Options:
    """A caller's arguments, as SCHEMA lists them."""
    left = right = None
    if window is not None:
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise TypeError(f"window must be a pair (left, right), got {window!r}")
        left, right = _side(window[0]), _side(window[1])
    return (
        flag("causal", causal),
        None if scale is None else number("scale", scale),
        left,
        right,
        None if softcap is None else number("softcap", softcap),
    )


def check_sinks(sinks: Any, q: Tensor, heads: int) -> None:
    checks.check_vector("sinks", sinks, q, heads, torch.float32)


@dataclass(frozen=True)
class Scoring:
    causal: bool
    scale: float | None
    left: int | None = None
    right: int | None = None
    softcap: float | None = None

    @property
    def has_window(self) -> bool:
        return self.left is not None or self.right is not None

    @property
    def is_banded(self) -> bool:
        return self.causal or self.has_window

    def check(self) -> None:
        if self.scale is not None:
            checks.check_number("scale", self.scale)
            if abs(self.scale) > torch.finfo(torch.float32).max:
                raise ValueError(f"scale must be finite in float32, got {self.scale}")
        for side in (self.left, self.right):
            if side is not None and side < 0:
                raise ValueError(f"window must be at least 0 on each side, or None for no limit, got {side}")
        if self.softcap is not None and not LEAST_SOFTCAP <= self.softcap <= MOST_SOFTCAP:
            raise ValueError(
                f"softcap must be None, or from {LEAST_SOFTCAP} to {MOST_SOFTCAP}, got {self.softcap}"
            )

    def scale_for(self, width: int) -> float:
        return torch.sym_max(1, width) ** -0.5 if self.scale is None else self.scale

    def fields(self, q: Tensor, sinks: Tensor | None) -> dict[str, Any]:
        """Those of a problem."""
        return {
            "sinks": None if sinks is None else Strided.of(sinks),
            "causal": self.causal,
            "scale": float(self.scale_for(q.shape[-1])),
            "window": (self.left, self.right),
            "softcap": self.softcap,
            "tf32": tf32_is_allowed(q.dtype),
        }

    def band(self, own: Tensor, keys: Tensor) -> Tensor:
        """Which keys each query may see. `own` is the position of the key that it lines up with."""
        right = 0 if self.causal else MAX_EXTENT if self.right is None else self.right
        band = keys <= own + right
        return band if self.left is None else band & (keys >= own - self.left)

    def logits(self, products: Tensor, width: int) -> Tensor:
        logits = products * self.scale_for(width)
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    @staticmethod
    def weights(logits: Tensor, mask: Tensor | None, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Those of the keys, and the sink's. `sinks` broadcasts to one column of the logits."""
        if sinks is None:
            return MASKED_SOFTMAX.reference(logits, mask, 1.0), None
        if mask is not None:
            logits = torch.where(mask, logits, -math.inf) if mask.dtype == torch.bool else logits + mask
        column = sinks.to(logits.dtype).clamp(max=torch.finfo(logits.dtype).max).expand(*logits.shape[:-1], 1)
        weights = MASKED_SOFTMAX.reference(torch.cat([logits, column], -1), None, 1.0)
        return weights[..., :-1], weights[..., -1:]
