"""What the ops with weights share. Each has an instance for plain weights, and one for every format.

A format's instance is an operator of its own behind the same public function, so plain calls pay nothing for
it. Its tensors are the plain op's, with data for the weights, and then their other parts. If x may be
quantised too, x's scale is the first of those, and a last option gives the dtype that such an x counts as.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.decoders import DECODERS
from fused_vendor.core import checks
from fused_vendor.core.families import FamiliesByRows
from fused_vendor.core.formats import FORMATS, Format
from fused_vendor.core.layouts import Output, optional_layout
from fused_vendor.core.op import MakeTensor, Op, Options, P, Rewrite, Sample, Tensors
from fused_vendor.core.quantized import Quantized, check_value_dtype, parts_of, quantize, unchecked
from fused_vendor.core.schemes import SCHEMES, along_rows, scale_shape
from fused_vendor.core.traits import CopiesOperands, DeclaresResults
from fused_vendor.ops.arguments import bias_vector, may_broadcast
from fused_vendor.ops.common import dense_copies


def linear_by(product: Callable[..., Tensor], x: Any, weight: Quantized, bias: Any = None) -> Tensor:
    """F.linear on a Quantized weight, by a function like `Format.product`."""
    result = product(*(parts_of(x) if type(x) is Quantized else (x, None)), *parts_of(weight))
    return result if bias is None else result + bias


class WeightedOp(Op[P], CopiesOperands, DeclaresResults, FamiliesByRows):
    """Its tensors start with x and the weights."""

    in_format: Mapping[str, "WeightedOp[P]"]
    weight_names: tuple[str, ...]
    takes_quantized_x = True  # in a format that quantises x
    sample_schemes: tuple[str, ...] = SCHEMES
    option_schema: tuple[str, ...] = ("str? activation",)

    # These take the plain op's arguments, of which x and the weights may be Quantized.
    check_operands: Callable[..., None]
    compute: Callable[..., Tensor]  # also takes `linear`, which stands for F.linear, and the result's `dtype`
    plain_samples: Callable[[MakeTensor], Iterator[Sample]]

    def __init__(self, format: Format | None = None) -> None:
        self.format, self.parts_at = format, len(self.tensor_names)
        self.takes_quantized_x &= bool(format and format.quantizes_x)
        self.residual_at = self.tensor_names.index("residual") if "residual" in self.tensor_names else None
        if format is None:
            self.reference = self.compute
            self.in_format = {name: type(self)(each) for name, each in FORMATS.items()}
            return
        self.reference = partial(self.formula, format.product)
        self.name = f"{format.name}_{self.name}"
        self.implementations = DECODERS.get(self.name, ())
        x_scale = ("x_scale",) * self.takes_quantized_x
        self.tensor_names += x_scale + format.part_names(*self.weight_names)
        self.option_schema += ("ScalarType? dtype",) * len(x_scale)
        inputs, out = [at for at in self.row_tensors if at < self.parts_at], len(self.tensor_names)
        self.row_tensors = (*inputs, *[self.parts_at] * len(x_scale), out)

    def of(self, format: Format | None) -> "WeightedOp[P]":
        return self.in_format[format.name] if format else self

    def flattened(self, x: Any, weights: Tensors, others: Tensors, activation: Any) -> tuple[Any, Options]:
        """A GEMM's tensors and options in a format. `others` starts with a bias for each weight."""
        format: Any = self.format
        x_scale = dtype = None
        if type(x) is Quantized:
            if x.format != format.name or not format.quantizes_x:
                raise self.mismatch("x", x)
            kind = x.data.device.type
            is_autocast = kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind)
            dtype = torch.get_autocast_dtype(kind) if is_autocast else x.dtype
            x, x_scale = x.data, along_rows(x.scale, x.data.shape)
        # Every call comes through here, and one plain loop costs the least.
        tensors, count = [x, *weights, *others], len(weights)
        if format.quantizes_x:
            tensors.append(x_scale)
        for at, weight in enumerate(weights, 1):
            if type(weight) is not Quantized or weight.format != format.name:
                raise self.mismatch(self.weight_names[at - 1], weight)
            tensors[at] = weight.data
            if (bias := tensors[at + count]) is not None and may_broadcast(bias):
                tensors[at + count] = bias_vector(bias, x, weight.data)
            tensors.append(weight.scale)
            if format.zero_dtypes:
                tensors += (weight.zeros, weight.order) if format.takes_order else (weight.zeros,)
        return tuple(tensors), (activation, dtype) if format.quantizes_x else (activation,)

    def mismatch(self, name: str, given: Any) -> TypeError:
        first, format = self.weight_names[0], self.format and self.format.name
        if type(given) is not Quantized:
            return TypeError(f"{name} must be a Quantized, as {first} is, got {type(given).__name__}")
        if name == "x" and not self.takes_quantized_x:
            return TypeError(f"x must be a tensor with {format} weights, got Quantized")
        return TypeError(f"{name} must have {first}'s format, {format}, got {given.format}")

    def parts(self, tensors: Tensors, weight: str) -> list[Any]:
        """That weight's scale, zero points and order, as far as the format has them."""
        names = self.format.part_names(weight) if self.format else ()
        return [tensors[self.tensor_names.index(name)] for name in names]

    def part_layouts(self, tensors: Tensors, weight: str, operand: str) -> dict[str, Any]:
        """As the fields of a GemmProblem that knows the weight as `operand`."""
        names = self.format.part_names(operand) if self.format else ()
        # With sizes of 2, every dimension that a part lacks gets a stride of 0.
        layouts = [optional_layout(each, (2, 2)) for each in self.parts(tensors, weight)]
        return dict(zip(names, layouts, strict=True))

    def x_scale(self, tensors: Tensors) -> Any:
        return tensors[self.parts_at] if self.takes_quantized_x else None

    def value_dtype(self, x: Tensor, options: Options) -> torch.dtype:
        """What x counts as. The accuracy checks make every tensor float64."""
        return options[-1] or x.dtype if self.takes_quantized_x and x.dtype != torch.float64 else x.dtype

    def gathered(self, *arguments: Any) -> Sequence[Any]:
        """The plain op's arguments, with each quantised matrix as one record. It undoes `flattened`."""
        if self.format is None:
            return arguments
        x, weights = arguments[0], []
        dtype, format = self.value_dtype(x, arguments), self.format.name
        if (x_scale := self.x_scale(arguments)) is not None:
            x = unchecked(x, x_scale, dtype, format)
        for at, name in enumerate(self.weight_names, 1):
            scale, *others = self.parts(arguments, name)
            weights.append(unchecked(arguments[at], scale, dtype, format, *others))
        options = arguments[len(self.tensor_names) : len(arguments) - self.takes_quantized_x]
        return x, *weights, *arguments[1 + len(weights) : self.parts_at], *options

    def _check_x(self, x: Any, x_scale: Any, dtype: Any) -> None:
        if self.format is None or x_scale is None:
            checks.check_input(x)
            if dtype is not None:
                raise ValueError(f"dtype must be None unless x has a scale, got {dtype}")
            return
        checks.check_tensor("x", x, (self.format.storage,))
        checks.check_tensor("x_scale", x_scale, self.format.scale_dtypes)
        if x.dim() == 0 or x_scale.dim() not in (0, x.dim()):
            raise ValueError(f"x_scale must have no dimensions, or x's {x.dim()}, and x at least one")
        finest = scale_shape(self.format.shape_of(x), "group", self.format.group_sizes[0])
        checks.check_broadcast("x_scale", x_scale, x, finest, x_scale.dtype)
        check_value_dtype(dtype)

    def check(self, *arguments: Any) -> None:
        x = arguments[0]
        self._check_x(x, self.x_scale(arguments), arguments[-1] if self.takes_quantized_x else None)
        for at, name in enumerate(self.weight_names, 1):
            if self.format:
                self.format.check(name, arguments[at], *self.parts(arguments, name))
                checks.check_device(name, arguments[at], x)
            else:
                checks.check_operand(name, arguments[at], x)
        self.check_operands(*self.gathered(*arguments))

    def formula(self, product: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """A format's op around a `product`. Benchmarks give it other libraries'."""
        x, *others = self.gathered(*arguments)
        return self.compute(x, *others, linear=partial(linear_by, product), dtype=x.dtype)

    def out_dtype(self, tensors: Tensors, options: Options) -> torch.dtype:
        residual = None if self.residual_at is None else tensors[self.residual_at]
        if residual is None or residual.dim() == 0:  # which torch's promotion counts as a scalar
            return self.value_dtype(tensors[0], options)
        return residual.dtype

    def results(self, *arguments: Any) -> Sequence[Output]:
        return [Output(self.result_shape(*arguments), self.out_dtype(arguments, arguments))]

    def limits(self, tensors: Tensors) -> dict[int, Any]:
        """For `dense_copies`. Kernels read an operand that broadcasts to the result in batches of rows."""
        return {at: (self.result_shape(*tensors), 2) for at in self.row_tensors if at < self.parts_at}

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        x, limits = tensors[0], self.limits(tensors) | {0: (tensors[0].shape, 1)}
        if (x_scale := self.x_scale(tensors)) is not None:
            limits[self.parts_at] = (*x.shape[:-1], x_scale.shape[-1] if x_scale.dim() else 1), 2
        rewrites, dtype = dense_copies(tensors, limits), self.out_dtype(tensors, options)
        if (at := self.residual_at) is not None and tensors[at] is not None and tensors[at].dtype != dtype:
            rewrites[at] = lambda residual: residual.to(dtype)
        return rewrites

    def depth(self, least: int) -> int:
        """A K for a sample, which the format can pack."""
        return least + -least % (self.format.multiple if self.format else 1)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        """A format has the plain op's, with each scheme in turn and at times a quantised x."""
        for i, sample in enumerate(self.plain_samples(make)):
            if self.format:
                args, count, format = [*sample.args], 1 + len(self.weight_names), self.format.name
                schemes = [each for each in self.sample_schemes if each in self.format.schemes] * (i + 1)
                args[1:count] = [quantize(each, schemes[i], format=format) for each in args[1:count]]
                if self.takes_quantized_x and i % 3 == 2:
                    args[0] = quantize(args[0], schemes[i // 2], format=format)
                sample = replace(sample, args=(*args,))
            yield sample
