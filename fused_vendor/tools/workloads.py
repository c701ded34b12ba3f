"""GEMM calls described by numbers, for commands that make their own inputs."""

from dataclasses import dataclass
from typing import Any

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.op import MakeTensor, Op, Sample
from fused_vendor.core.quantized import DEFAULT_FORMAT, quantize
from fused_vendor.ops.gated_linear import GATED_LINEAR
from fused_vendor.ops.linear import LINEAR
from fused_vendor.runtime.dispatch import bind


def tensor_maker(dtype: torch.dtype, device: torch.device | str) -> MakeTensor:
    def make(*shape: int, scale: float = 1.0) -> torch.Tensor:
        empty = torch.empty(shape, dtype=dtype, device=device)
        return empty if empty.is_meta else empty.normal_(std=scale)

    return make


def problem_of(op: Op[Any], sample: Sample, device: DeviceFacts) -> Any:
    """The sample's tensors may be on the meta device."""
    return op.describe(device, *bind(op, *sample.args, **sample.kwargs))


@dataclass(frozen=True)
class GemmWorkload:
    m: int
    n: int
    k: int
    activation: str | None = None
    bias: bool = True
    residual: bool = False
    transposed_weight: bool = False
    gated: bool = False
    output_scale: bool = False
    fp32_residual: bool = False
    scheme: str | None = None  # of the weights, if they are quantised
    format: str = DEFAULT_FORMAT
    group_size: int | None = None
    symmetric: bool = True

    @property
    def op(self) -> Op[Any]:
        op = GATED_LINEAR if self.gated else LINEAR
        return op.in_format[self.format] if self.scheme else op

    @property
    def shape(self) -> str:
        return f"{self.m}×{self.n}×{self.k}"

    @property
    def epilogue(self) -> str:
        parts = {
            "gated": self.gated,
            "bias": self.bias,
            str(self.activation): self.activation,
            "output_scale": self.output_scale,
            "fp32 residual" if self.fp32_residual else "residual": self.residual or self.fp32_residual,
            "[K, N] weight": self.transposed_weight,
            f"{self.format.upper()} by {self.scheme}": self.scheme,
            f"groups of {self.group_size}": self.group_size,
            "zero points": not self.symmetric,
        }
        return ", ".join(filter(parts.get, parts)) or "none"

    def weight(self, make: MakeTensor) -> torch.Tensor:
        """When gated, the gate's rows and then the up weight's."""
        rows, k, scale = self.n * (1 + self.gated), self.k, max(1, self.k) ** -0.5
        return make(k, rows, scale=scale).T if self.transposed_weight else make(rows, k, scale=scale)

    def sample(self, make: MakeTensor, weight: torch.Tensor | None = None) -> Sample:
        parts = (self.weight(make) if weight is None else weight).chunk(1 + self.gated)
        how: Any = {"format": self.format, "group_size": self.group_size} | (
            {} if self.symmetric else {"symmetric": False}
        )
        weights = [quantize(each, self.scheme, **how) if self.scheme else each for each in parts]
        biases = [make(self.n) for _ in weights if self.bias]
        options: dict[str, Any] = {"activation": self.activation}
        if self.output_scale:
            options["output_scale"] = make(self.n)
        if self.residual or self.fp32_residual:
            residual = make(self.m, self.n)
            options["residual"] = residual.float() if self.fp32_residual else residual
        return Sample(self.shape, (make(self.m, self.k), *weights, *biases), options)

    def problem(self, dtype: torch.dtype, device: DeviceFacts) -> Any:
        return problem_of(self.op, self.sample(tensor_maker(dtype, "meta")), device)
