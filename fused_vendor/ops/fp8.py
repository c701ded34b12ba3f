"""`linear`, `gated_linear` and `mlp` on FP8 weights.

Each is an op of its own behind the same public function, so 16-bit calls and their operators know nothing of
it. Its tensors are the 16-bit op's, with FP8 data for the weights, followed by x's scale and the weights'.
Its options are the activation and, if x is quantised already, the dtype that x counts as.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.backends.cublaslt.fp8_gemm import CublasLtFp8Gemm
from fused_vendor.backends.cutlass.fp8_gemm import CutlassFp8Gemm
from fused_vendor.backends.native import fp8_result
from fused_vendor.backends.native.fp8_gemm import NativeFp8Gemm
from fused_vendor.backends.triton.fp8_gemm import TritonFp8Gemm
from fused_vendor.core import checks, quantized
from fused_vendor.core.activations import activate
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import FamiliesByRows
from fused_vendor.core.layouts import Output, dense_layout, layout_of, optional_layout
from fused_vendor.core.op import FP8_OPS, Launch, MakeTensor, Op, Options, P, Rewrite, Sample, Tensors
from fused_vendor.core.problems.gemm import GemmProblem, MlpProblem
from fused_vendor.core.quantized import FP8, Quantized, dequantized, quantize, scheme_of
from fused_vendor.core.traits import ChainedOp, CopiesOperands, DeclaresResults, WritesOut
from fused_vendor.ops.common import add_residual, dense_copies
from fused_vendor.runtime import dispatch, torch_ops

# Of x, its scale, a weight and its scale: x @ weight.T, in float32 at least.
Product = Callable[[Tensor, Tensor | None, Tensor, Tensor], Tensor]


def along_k(scale: Tensor) -> str:
    """The scheme that is as fine along K as this scale is. A 16-bit x takes that of its weight's scale."""
    return "group" if scale.dim() and scale.shape[-1] != 1 else "row"


def emulated_product(x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor) -> Tensor:
    """With every tensor in float64, as the accuracy checks give them, x is not quantised."""
    dtype = torch.float64 if weight.dtype == torch.float64 else torch.float32
    if x_scale is not None:
        x = dequantized(x, x_scale, dtype)
    elif dtype != torch.float64:
        values, rounded = x.float(), quantized.quantize_input(x, along_k(weight_scale))
        x = rounded.dequantize(dtype) + (values - values.detach())  # the gradient skips the rounding
    return F.linear(x, dequantized(weight, weight_scale, dtype))


def value_dtype(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return x.dtype if dtype is None or x.dtype == torch.float64 else dtype


def _biased(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product + bias


def _linear(product: Product, *arguments: Any) -> Tensor:
    x, weight, bias, scale, residual, x_scale, weight_scale, activation, dtype = arguments
    result = activate(_biased(product(x, x_scale, weight, weight_scale), bias), activation)
    return add_residual((result if scale is None else result * scale).to(value_dtype(x, dtype)), residual)


def _check_x(x: Any, x_scale: Any, dtype: Any) -> torch.dtype:
    """Returns the dtype that x counts as."""
    if x_scale is None:
        checks.check_input(x)
        if dtype is not None:
            raise ValueError(f"dtype must be None unless x has a scale, got {dtype}")
        return x.dtype
    checks.check_tensor("x", x, (FP8,))
    checks.check_tensor("x_scale", x_scale, checks.DTYPES)
    if x.dim() == 0 or x_scale.dim() not in (0, x.dim()):
        raise ValueError(f"x_scale must have no dimensions, or x's {x.dim()}, and x at least one")
    checks.check_broadcast("x_scale", x_scale, x, quantized.scale_shape(x.shape, "group"), x_scale.dtype)
    quantized.check_value_dtype(dtype)
    return dtype


def _check_weight(name: str, weight: Any, scale: Any, x: Tensor, features: int) -> None:
    quantized.check_quantized(name, weight, f"{name}_scale", scale)
    checks.check_device(name, weight, x)
    if weight.dim() != 2 or weight.shape[1] != features:
        raise ValueError(f"{name} must have shape [N, {features}], got {list(weight.shape)}")


def _check_bias(name: str, bias: Any, x: Tensor, dtype: torch.dtype, length: int) -> None:
    if bias is not None:
        checks.check_tensor(name, bias, (dtype,))
        checks.check_vector(name, bias, x, length, dtype)


def check_broadcast(name: str, tensor: Any, x: Tensor, shape: Sequence[int], *dtypes: torch.dtype) -> None:
    """As the one in core/checks.py, but x's own dtype will not do."""
    if tensor is not None:
        checks.check_tensor(name, tensor, dtypes)
        checks.check_broadcast(name, tensor, x, shape, *dtypes)


def register(op: Op[Any], function: dispatch.Function) -> dispatch.Function:
    """As `dispatch.register`, for an op that shares its public function with a 16-bit one."""
    op.function = function
    FP8_OPS[op.name] = op
    torch_ops.define(op)
    return function


class Fp8Op(Op[P], CopiesOperands, FamiliesByRows, DeclaresResults):
    """What the three share. `plain` is the 16-bit op."""

    option_schema = ("str? activation", "ScalarType? dtype")
    takes_any_spacing = True
    kernel_backends: tuple[str, ...] = ("native", "triton")  # in the order that `auto` tries them
    weight_count: int
    # Takes a Product, then the tensors and options. Benchmarks give it other libraries' products.
    formula: Callable[..., Tensor]

    def __init__(self, plain: Any, *own_implementations: Any) -> None:
        self.plain, self.name = plain, f"fp8_{plain.name}"
        self.weight_names = plain.tensor_names[1 : 1 + self.weight_count]
        self.x_scale_at = len(plain.tensor_names)
        self.tensor_names = (*plain.tensor_names, *[f"{name}_scale" for name in ("x", *self.weight_names)])
        self.autocast_names = plain.autocast_names
        self.result_shape = plain.result_shape
        self.reference = partial(self.formula, emulated_product)
        # The 16-bit kernels of the other back ends stay in the list, where they say why they decline.
        own = {each.backend: each for each in own_implementations}
        self.implementations = [own.get(each.backend, each) for each in plain.implementations]
        self.residual_at = plain.tensor_names.index("residual") if "residual" in plain.tensor_names else None
        inputs = [position for position in plain.row_tensors if position < self.x_scale_at]
        self.row_tensors = (*inputs, self.x_scale_at, len(self.tensor_names))  # the last is `out`

    register = register

    def unpack(self, x: Any, weights: Sequence[Any]) -> tuple[Any, list[Any], list[Any], Any]:
        """Of the public function's arguments: x's tensor, the weights' data, all the scales, and `dtype`."""
        for name, weight in zip(self.weight_names, weights, strict=True):
            if type(weight) is not Quantized:
                raise TypeError(
                    f"{name} must be a Quantized, as {self.weight_names[0]} is, got {type(weight).__name__}"
                )
        data, scales = [each.data for each in weights], [each.scale for each in weights]
        if type(x) is not Quantized:
            return x, data, [None, *scales], None
        kind = x.data.device.type
        is_autocast = kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if is_autocast else x.dtype
        return x.data, data, [quantized.along_rows(x.scale, x.data.shape), *scales], dtype

    def out_dtype(self, tensors: Tensors, options: Options) -> torch.dtype:
        residual = None if self.residual_at is None else tensors[self.residual_at]
        return (
            residual.dtype if residual is not None and residual.dim() else value_dtype(tensors[0], options[1])
        )

    def results(self, *arguments: Any) -> Sequence[Output]:
        return [Output(self.result_shape(*arguments), self.out_dtype(arguments[:-2], arguments[-2:]))]

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        x, x_scale = tensors[0], tensors[self.x_scale_at]
        rewrites = self.plain.rewrites(tensors[: self.x_scale_at], options[:1])
        if x_scale is None:
            return rewrites
        if (at := self.residual_at) is not None and tensors[at] is not None and tensors[at].dim() == 0:
            rewrites[at] = lambda residual: residual.to(options[1])  # and not to x's own dtype
        shape = (*x.shape[:-1], x_scale.shape[-1] if x_scale.dim() else 1)
        return rewrites | dense_copies(tensors, {self.x_scale_at: (shape, 2)})

    def rank(self, problem: P) -> Sequence[str]:
        return self.kernel_backends

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        """The 16-bit op's, with each scheme in turn and at times a quantised x."""
        for i, sample in enumerate(self.plain.samples(make)):
            scheme, (x, *rest) = quantized.SCHEMES[i % 4], sample.args
            weights = [quantize(each, scheme) for each in rest[: self.weight_count]]
            x = quantize(x, quantized.SCHEMES[i // 2 % 4]) if i % 3 == 2 else x
            yield replace(sample, args=(x, *weights, *rest[self.weight_count :]))


def _scaled(problem: GemmProblem, x: Tensor, weight: Tensor, scales: Tensors, dtype: Any) -> GemmProblem:
    """The problem of the 16-bit op, with x's scale and the weights'."""
    x_scale, weight_scale, up_weight_scale = scales[0], scales[1], scales[2] if problem.gated else None
    # With sizes of 2, every dimension that a scale lacks gets a stride of 0.
    return replace(
        problem,
        x_scale=optional_layout(x_scale, (*x.shape[:-1], 2)),
        weight_scale=layout_of(weight_scale, (2, 2)),
        up_weight_scale=optional_layout(up_weight_scale, (2, 2)),
        x_scheme=along_k(weight_scale if x_scale is None else x_scale),
        weight_scheme=scheme_of(weight.shape, weight_scale.shape),
        value_dtype=dtype,
        tf32=False,
    )


class Fp8Linear(Fp8Op[GemmProblem], WritesOut):
    weight_count = 1
    kernel_backends = ("native", "triton", "cutlass", "cublaslt")
    formula = staticmethod(_linear)

    def __init__(self, plain: Op[GemmProblem]) -> None:
        super().__init__(
            plain, NativeFp8Gemm(), TritonFp8Gemm("fp8_gemm"), CutlassFp8Gemm(), CublasLtFp8Gemm()
        )

    def check(self, *arguments: Any) -> None:
        x, weight, bias, scale, residual, x_scale, weight_scale, activation, dtype = arguments
        dtype = _check_x(x, x_scale, dtype)
        _check_weight("weight", weight, weight_scale, x, x.shape[-1])
        shape = self.result_shape(x, weight)
        _check_bias("bias", bias, x, dtype, shape[-1])
        check_broadcast("output_scale", scale, x, shape, dtype)
        check_broadcast("residual", residual, x, shape, dtype, torch.float32)
        checks.check_activation(activation)

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> GemmProblem:
        problem = self.plain.describe(device, (*tensors[:5], *tensors[7:]), options)
        if not tensors[7:]:
            problem = replace(problem, out=dense_layout(self.out_dtype(tensors, options), problem.n))
        return _scaled(problem, tensors[0], tensors[1], tensors[5:7], options[1])


class Fp8GatedLinear(Fp8Op[GemmProblem]):
    weight_count = 2

    def __init__(self, plain: Op[GemmProblem]) -> None:
        super().__init__(plain, NativeFp8Gemm(), TritonFp8Gemm("fp8_gated_gemm"))

    @staticmethod
    def formula(product: Product, *arguments: Any) -> Tensor:
        x, gate_weight, up_weight, gate_bias, up_bias, x_scale, gate_scale, up_scale, activation, dtype = (
            arguments
        )
        gate = activate(_biased(product(x, x_scale, gate_weight, gate_scale), gate_bias), activation)
        up = _biased(product(x, x_scale, up_weight, up_scale), up_bias)
        return (gate * up).to(value_dtype(x, dtype)).contiguous()

    def check(self, *arguments: Any) -> None:
        x, gate_weight, up_weight, gate_bias, up_bias, x_scale, gate_scale, up_scale, activation, dtype = (
            arguments
        )
        dtype = _check_x(x, x_scale, dtype)
        _check_weight("gate_weight", gate_weight, gate_scale, x, x.shape[-1])
        _check_weight("up_weight", up_weight, up_scale, x, x.shape[-1])
        checks.check_shape("up_weight", up_weight, gate_weight.shape)
        wanted, found = [scheme_of(gate_weight.shape, each.shape) for each in (gate_scale, up_scale)]
        if found != wanted:
            raise ValueError(f"up_weight must have gate_weight's scheme, {wanted!r}, got {found!r}")
        _check_bias("gate_bias", gate_bias, x, dtype, gate_weight.shape[0])
        _check_bias("up_bias", up_bias, x, dtype, gate_weight.shape[0])
        checks.check_activation(activation)

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> GemmProblem:
        problem = self.plain.describe(device, tensors[:5], options)
        problem = replace(problem, out=dense_layout(self.out_dtype(tensors, options), problem.n))
        return _scaled(problem, tensors[0], tensors[1], tensors[5:], options[1])


class Fp8Mlp(Fp8Op[MlpProblem], ChainedOp[MlpProblem]):
    """The hidden rows are rounded to x's dtype, and quantised as any other x is."""

    weight_count = 2

    def __init__(self, plain: Op[MlpProblem], linear: Fp8Linear) -> None:
        super().__init__(plain, *linear.implementations)
        self.linear = linear

    @staticmethod
    def formula(product: Product, *arguments: Any) -> Tensor:
        x, w1, w2, b1, b2, residual, x_scale, w1_scale, w2_scale, activation, dtype = arguments
        hidden = _linear(product, x, w1, b1, None, None, x_scale, w1_scale, activation, dtype)
        return _linear(product, hidden, w2, b2, None, residual, None, w2_scale, None, None)

    def check(self, *arguments: Any) -> None:
        x, w1, w2, b1, b2, residual, x_scale, w1_scale, w2_scale, activation, dtype = arguments
        dtype = _check_x(x, x_scale, dtype)
        _check_weight("w1", w1, w1_scale, x, x.shape[-1])
        _check_weight("w2", w2, w2_scale, x, w1.shape[0])
        _check_bias("b1", b1, x, dtype, w1.shape[0])
        _check_bias("b2", b2, x, dtype, w2.shape[0])
        check_broadcast("residual", residual, x, self.result_shape(x, w1, w2), dtype, torch.float32)
        checks.check_activation(activation)

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> MlpProblem:
        x, w1, w2, b1, b2, residual, x_scale, w1_scale, w2_scale = tensors
        up = self.linear.describe(device, (x, w1, b1, None, None, x_scale, w1_scale), options)
        hidden = torch.empty(up.out_shape, dtype=up.dtype, device="meta")
        down = self.linear.describe(device, (hidden, w2, b2, None, residual, None, w2_scale), (None, None))
        return MlpProblem(device, up.dtype, up, down)

    def stages(self, problem: MlpProblem) -> Sequence[tuple[Op[Any], Any]]:
        return (self.linear, problem.up), (self.linear, problem.down)

    def chain(self, runs: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
        up, down = runs

        def run(*tensors: Any) -> Any:
            x, w1, w2, b1, b2, residual, x_scale, w1_scale, w2_scale = tensors
            return down(up(x, w1, b1, None, None, x_scale, w1_scale), w2, b2, None, residual, None, w2_scale)

        return run

    def builds_as_one(self, problem: MlpProblem) -> Sequence[Any]:
        return fp8_result.chained_builds(problem.up, problem.down)

    def as_one(self, problem: MlpProblem, choices: Sequence[tuple[str, Any]]) -> Launch | None:
        if [backend for backend, _ in choices] != ["native"] * 2:
            return None
        if not (launches := fp8_result.chained(problem.up, problem.down, choices[0][1], choices[1][1])):
            return None
        up, down = launches

        def run(*tensors: Any) -> Any:
            x, w1, w2, b1, b2, residual, x_scale, w1_scale, w2_scale = tensors
            hidden, scale = up.run(x, w1, b1, None, None, x_scale, w1_scale)
            return down.run(hidden, w2, b2, None, residual, scale, w2_scale)

        return Launch(run, f"{up.kernel}+{down.kernel}", (up.launches or 0) + 1).at_any_size()
