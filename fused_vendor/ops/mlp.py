"""Linear, activation, Linear, as two chained fused GEMMs: the hidden rows are too wide to stay on chip."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import FamiliesByRows
from fused_vendor.core.op import MakeTensor, Op, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.gemm import MlpProblem
from fused_vendor.core.quantized import Quantized
from fused_vendor.core.traits import ChainedOp, CopiesOperands
from fused_vendor.ops.arguments import bias_vector
from fused_vendor.ops.common import dense_copies, residual_rewrite
from fused_vendor.ops.fp8 import Fp8Mlp
from fused_vendor.ops.linear import FP8_LINEAR, LINEAR
from fused_vendor.runtime import dispatch


class Mlp(ChainedOp[MlpProblem], CopiesOperands, FamiliesByRows):
    name = "mlp"
    tensor_names = ("x", "w1", "w2", "b1", "b2", "residual")
    option_schema = ("str? activation",)
    autocast_names = tensor_names[:-1]
    row_tensors = (0, 5)
    takes_any_spacing = True
    implementations: Sequence[Any] = LINEAR.implementations

    def check(self, *arguments: Any) -> None:
        x, w1, w2, b1, b2, residual, activation = arguments
        checks.check_input(x)
        checks.check_weight("w1", w1, x, x.shape[-1])
        checks.check_weight("w2", w2, x, w1.shape[0])
        checks.check_vector("b1", b1, x, w1.shape[0])
        checks.check_vector("b2", b2, x, w2.shape[0])
        checks.check_broadcast("residual", residual, x, self.result_shape(x, w1, w2), torch.float32)
        checks.check_activation(activation)

    def reference(
        self,
        x: Tensor,
        w1: Tensor,
        w2: Tensor,
        b1: Tensor | None,
        b2: Tensor | None,
        residual: Tensor | None,
        activation: str | None,
    ) -> Tensor:
        hidden = LINEAR.reference(x, w1, b1, None, None, activation)
        return LINEAR.reference(hidden, w2, b2, None, residual, None)

    def result_shape(self, x: Tensor, w1: Tensor, w2: Tensor, *_: Any) -> tuple[int, ...]:
        return LINEAR.result_shape(x, w2)

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        limits = {0: (tensors[0].shape, 1), 5: (self.result_shape(*tensors), 2)}
        return dense_copies(tensors, limits) | residual_rewrite(tensors, 5)

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> MlpProblem:
        x, w1, w2, b1, b2, residual = tensors
        up = LINEAR.describe(device, (x, w1, b1, None, None), options)
        hidden = torch.empty(up.out_shape, dtype=x.dtype, device="meta")
        down = LINEAR.describe(device, (hidden, w2, b2, None, residual), (None,))
        return MlpProblem(device, x.dtype, up, down)

    def stages(self, problem: MlpProblem) -> Sequence[tuple[Op[Any], Any]]:
        return (LINEAR, problem.up), (LINEAR, problem.down)

    def chain(self, runs: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
        up, down = runs
        return lambda x, w1, w2, b1, b2, residual: down(up(x, w1, b1, None, None), w2, b2, None, residual)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        def inputs(*rows: int) -> tuple[Tensor, ...]:
            return make(*rows, 72), make(136, 72, scale=0.2), make(40, 136, scale=0.15), make(136), make(40)

        yield Sample("plain", inputs(20)[:3])
        yield Sample("block", inputs(3, 50), {"activation": "gelu", "residual": make(3, 50, 40)})
        yield Sample("fp32_residual", inputs(70), {"activation": "relu", "residual": make(70, 40).float()})


MLP = Mlp()
FP8_MLP = Fp8Mlp(MLP, FP8_LINEAR)


@FP8_MLP.register
@dispatch.register(MLP)
def mlp(
    x: Tensor | Quantized,
    w1: Tensor | Quantized,
    w2: Tensor | Quantized,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    *,
    activation: str | None = "silu",
    residual: Tensor | None = None,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """residual + activation(x @ w1.T + b1) @ w2.T + b2

    `config` is one name for both products, or two joined by "+". Both weights may be `Quantized`, and then x
    may be too.
    """
    if type(w1) is Quantized:
        x, weights, scales, dtype = FP8_MLP.unpack(x, (w1, w2))
        biases = bias_vector(b1, x, weights[0]), bias_vector(b2, x, weights[1])
        operands = x, *weights, *biases, residual, *scales
        return dispatch.call(FP8_MLP, operands, (activation, dtype), backend, config)
    tensors = x, w1, w2, bias_vector(b1, x, w1), bias_vector(b2, x, w2), residual
    return dispatch.call(MLP, tensors, (activation,), backend, config)
