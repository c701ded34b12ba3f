"""Linear, activation, Linear, as two chained fused GEMMs: the hidden rows are too wide to stay on chip."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.decoders import CHAINS
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.op import Launch, MakeTensor, Op, Options, Sample, Tensors
from fused_vendor.core.problems.gemm import MlpProblem
from fused_vendor.core.quantized import Quantized
from fused_vendor.core.traits import ChainedOp
from fused_vendor.ops.arguments import bias_vector
from fused_vendor.ops.linear import LINEAR
from fused_vendor.ops.weighted import WeightedOp
from fused_vendor.runtime import dispatch


class Mlp(WeightedOp[MlpProblem], ChainedOp[MlpProblem]):
    """The hidden rows are rounded to x's dtype, and then treated as any other x is."""

    name = "mlp"
    tensor_names = ("x", "w1", "w2", "b1", "b2", "residual")
    weight_names = ("w1", "w2")
    autocast_names = tensor_names[:-1]
    row_tensors = (0, 5)
    takes_any_spacing = True
    implementations: Sequence[Any] = LINEAR.implementations

    def check_operands(self, *arguments: Any) -> None:
        x, w1, w2, b1, b2, residual, activation = arguments
        checks.check_weight_shape("w1", w1, x.shape[-1])
        checks.check_weight_shape("w2", w2, w1.shape[0])
        checks.check_vector("b1", b1, x, w1.shape[0])
        checks.check_vector("b2", b2, x, w2.shape[0])
        checks.check_broadcast("residual", residual, x, self.result_shape(x, w1, w2), torch.float32)
        checks.check_activation(activation)

    def compute(self, *arguments: Any, **arithmetic: Any) -> Tensor:
        x, w1, w2, b1, b2, residual, activation = arguments
        hidden = LINEAR.compute(x, w1, b1, None, None, activation, **arithmetic)
        return LINEAR.compute(hidden, w2, b2, None, residual, None, **arithmetic)

    def result_shape(self, x: Tensor, w1: Tensor, w2: Tensor, *_: Any) -> tuple[int, ...]:
        return LINEAR.result_shape(x, w2)

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> MlpProblem:
        """Runs the chain with stages that only describe their calls."""
        problems: list[Any] = []

        def describe(*tensors: Any) -> Tensor:
            own_options = (None, None) if problems else options
            problems.append(LINEAR.of(self.format).describe(device, tensors, own_options))
            return torch.empty(problems[0].out_shape, dtype=problems[0].dtype, device="meta")

        self.chain([describe, describe])(*tensors)
        return MlpProblem(device, problems[0].dtype, *problems)

    def stages(self, problem: MlpProblem) -> Sequence[tuple[Op[Any], Any]]:
        return [(LINEAR.of(self.format), each) for each in (problem.up, problem.down)]

    def chain(self, runs: Sequence[Callable[..., Any]], problem: Any = None) -> Callable[..., Any]:
        up, down = runs
        if not self.format:
            return lambda x, w1, w2, b1, b2, residual: down(up(x, w1, b1, None, None), w2, b2, None, residual)
        of_w2, no_x_scale = -len(self.format.kinds), (None,) * self.takes_quantized_x

        def run(x: Any, w1: Any, w2: Any, b1: Any, b2: Any, residual: Any, *parts: Any) -> Any:
            hidden = up(x, w1, b1, None, None, *parts[:of_w2])
            return down(hidden, w2, b2, None, residual, *no_x_scale, *parts[of_w2:])

        return run

    def as_one(self, problem: MlpProblem, choices: Sequence[tuple[str, Any]]) -> Launch | None:
        return CHAINS[self.name][0](problem, choices) if self.name in CHAINS else None

    def builds_as_one(self, problem: MlpProblem) -> Sequence[Any]:
        return CHAINS[self.name][1](problem.up, problem.down) if self.name in CHAINS else ()

    def plain_samples(self, make: MakeTensor) -> Iterator[Sample]:
        k, n = self.depth(72), self.depth(136)

        def inputs(*rows: int) -> tuple[Tensor, ...]:
            return make(*rows, k), make(n, k, scale=0.2), make(40, n, scale=0.15), make(n), make(40)

        yield Sample("plain", inputs(20)[:3])
        yield Sample("block", inputs(3, 50), {"activation": "gelu", "residual": make(3, 50, 40)})
        yield Sample("fp32_residual", inputs(70), {"activation": "relu", "residual": make(70, 40).float()})


MLP = Mlp()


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

    `config` is one name for both products, or two joined by "+". Both weights may be `Quantized`, and so
    may x if their format takes that.
    """
    if type(w1) is Quantized:
        op = MLP.in_format[w1.format]
        tensors, options = op.flattened(x, (w1, w2), (b1, b2, residual), activation)
        return dispatch.call(op, tensors, options, backend, config)
    tensors = x, w1, w2, bias_vector(b1, x, w1), bias_vector(b2, x, w2), residual
    return dispatch.call(MLP, tensors, (activation,), backend, config)
