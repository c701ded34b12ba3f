"""Each product, with the RMSNorm that comes before it.

With few rows one kernel does both. Otherwise the norm has a launch of its own, on whatever back end suits it,
and so has the product. The op chooses when it is called, so one graph can serve every row count.

Only the patterns call these ops, so their names and arguments may change.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fused_vendor import build
from fused_vendor.backends.native.after_norm import MOST_ROWS, TALLEST_TILES, NativeAfterNorm
from fused_vendor.backends.native.gemm_configs import MOST_QUANTIZED_TOKENS, is_fp8
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import FamiliesByRows, Member, Signatures
from fused_vendor.core.layouts import Output, vector_layout
from fused_vendor.core.op import MakeTensor, Op, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.after_norm import AfterNormProblem, first_gemm
from fused_vendor.core.problems.rows import RowProblem
from fused_vendor.core.traits import ChainedOp, CopiesOperands, DeclaresResults
from fused_vendor.ops.common import PrivateOp, widened
from fused_vendor.ops.fp8_result import QUANTIZE_ROWS
from fused_vendor.ops.gated_linear import GATED_LINEAR
from fused_vendor.ops.linear import LINEAR
from fused_vendor.ops.norm import RMS_NORM
from fused_vendor.ops.qkv import QKV_LINEAR, QKV_LINEAR_INTO_CACHE
from fused_vendor.runtime import dispatch


def whole_weight(weight: Any, offset: float) -> Any:
    """The sum is in float32, as Gemma has it."""
    return widened(weight) + offset if offset else weight


def check_norm(x: Tensor, weight: Any, eps: Any, offset: Any) -> None:
    RMS_NORM.check(x, weight, eps)
    checks.check_number("norm_offset", offset)
    if offset and weight is None:
        raise ValueError(f"norm_offset must be 0 without a norm_weight, got {offset}")


def _stand_in(weight: Any, offset: float) -> Any:
    """With the layout of `whole_weight`."""
    return torch.empty(weight.shape, dtype=torch.float32, device="meta") if offset else weight


def describe_norm(device: DeviceFacts, x: Tensor, weight: Any, eps: float, offset: float) -> RowProblem:
    return RMS_NORM.describe(device, (x, _stand_in(weight, offset)), (eps,))


def runs_natively(op: Op[Any], problem: Any) -> bool:
    native = op.implementation("native")
    return bool(native and problem.device.is_hopper and not (native.decline(problem) or build.missing_tool()))


class AfterNorm(
    PrivateOp[AfterNormProblem], ChainedOp[AfterNormProblem], CopiesOperands, DeclaresResults, FamiliesByRows
):
    """product(rms_norm(x, norm_offset + norm_weight, norm_eps), ...)

    Its tensors are the product's and then `norm_weight`. Its options are the product's and then the norm's.
    """

    def __init__(self, product: Any) -> None:
        self.product, self.name = product, f"_rms_{product.name.lstrip('_')}"
        self.tensor_names = (*product.tensor_names, "norm_weight")
        self.option_schema = (*product.option_schema, "float norm_eps", "float norm_offset")
        self.outputs, self.overwrites = product.outputs, product.overwrites
        self.row_tensors = (*[at for at in product.row_tensors if at < len(product.tensor_names)],)
        self._x_scale_at = self.tensor_names.index("x_scale") if "x_scale" in self.tensor_names else None
        native = product.implementation("native")
        self.implementations = (NativeAfterNorm(native),) if native else ()
        super().__init__()

    def joined(self, arguments: Sequence[Any], weight: Any, eps: float, offset: float = 0.0) -> Tensors:
        """This op's arguments, from the product's tensors and options."""
        count = len(self.product.tensor_names)
        return *arguments[:count], weight, *arguments[count:], eps, offset

    def _of_product(self, arguments: Sequence[Any]) -> Tensors:
        count = len(self.product.tensor_names)
        return *arguments[:count], *arguments[count + 1 : -2]

    def _of_norm(self, arguments: Sequence[Any]) -> Tensors:
        return arguments[0], arguments[len(self.product.tensor_names)], *arguments[-2:]

    def check(self, *arguments: Any) -> None:
        check_norm(*self._of_norm(arguments))
        self.product.check(*self._of_product(arguments))

    def reference(self, *arguments: Any) -> Any:
        x, weight, eps, offset = self._of_norm(arguments)
        normed = RMS_NORM.reference(x, whole_weight(weight, offset), eps)
        return self.product.reference(normed, *self._of_product(arguments)[1:])

    def results(self, *arguments: Any) -> Sequence[Output]:
        return self.product.results(*self._of_product(arguments))

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        return self.product.rewrites(tensors[:-1], options[:-2])

    def _with_fp8_x(self, tensors: Sequence[Any], data: Tensor, scale: Tensor) -> Tensors:
        at: Any = self._x_scale_at
        return data, *tensors[1:at], scale, *tensors[at + 1 :]

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> AfterNormProblem:
        (x, *others, weight), (*own, eps, offset) = tensors, options
        product = self.product.describe(device, (x, *others), (*own,))
        normed = torch.empty(x.shape, dtype=x.dtype, device="meta")
        apart = (
            describe_norm(device, x, weight, eps, offset),
            self.product.describe(device, (normed, *others), (*own,)),
        )
        gemm, quantized = first_gemm(product), None
        if is_fp8(gemm) and gemm.m > MOST_QUANTIZED_TOKENS:
            quantized = self._quantized(
                device, (x, *others), (*own,), _stand_in(weight, offset), eps, gemm.x_scheme
            )
        return AfterNormProblem(
            device, x.dtype, product, vector_layout(weight), eps, offset, apart, quantized
        )

    def _quantized(self, device: DeviceFacts, tensors: Tensors, options: Options, *norm: Any) -> Any:
        """The product would spend a launch on quantising x. These stages have the norm do it, if they can."""
        x, (weight, eps, scheme) = tensors[0], norm
        first = QUANTIZE_ROWS.describe(device, (x, weight, None), (scheme, "rms_norm", eps))
        results = QUANTIZE_ROWS.outputs_of(x.shape, scheme)
        data, scale = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in results]
        second = self.product.describe(
            device, self._with_fp8_x(tensors, data, scale), (*options[:-1], x.dtype)
        )
        return (
            (first, second)
            if runs_natively(QUANTIZE_ROWS, first) and runs_natively(self.product, second)
            else None
        )

    def stages(self, problem: AfterNormProblem) -> Sequence[tuple[Op[Any], Any]]:
        if runs_natively(self, problem) or problem.gemm.k == 0:  # with no K it declines, and plain torch runs
            return [(self, problem)]
        norm = QUANTIZE_ROWS if problem.quantized else RMS_NORM
        return [*zip((norm, self.product), problem.quantized or problem.apart, strict=True)]

    def chain(self, runs: Sequence[Callable[..., Any]], problem: AfterNormProblem) -> Callable[..., Any]:
        if len(runs) == 1:
            return runs[0]
        (normalise, multiply), offset = runs, problem.offset

        def apart(x: Tensor, *others: Any) -> Any:
            return multiply(normalise(x, whole_weight(others[-1], offset)), *others[:-1])

        def quantized(*tensors: Any) -> Any:
            data, scale = normalise(tensors[0], whole_weight(tensors[-1], offset), None)
            return multiply(*self._with_fp8_x(tensors[:-1], data, scale))

        return quantized if problem.quantized else apart

    def family(self, tensors: Tensors, signatures: Signatures) -> Member | None:
        """Unlike a product, a norm is planned for one spacing of x's rows."""
        if (member := self.product.family(tensors[:-1], signatures[:-1])) is None:
            return None
        key, (bucket, rows, leading, spacing) = member
        is_few = [rows <= most for most in (*MOST_ROWS.values(), *TALLEST_TILES.values())]
        return (key, signatures[-1], spacing, *is_few), (bucket, rows, leading, 0)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        """The product's, each with another kind of norm in turn."""
        for i, sample in enumerate(self.product.samples(make)):
            arguments = sample.args
            if not isinstance(self.product, PrivateOp):
                tensors, options = dispatch.bind(self.product, *sample.args, **sample.kwargs)
                arguments = (*tensors, *options)
            if arguments[0].dtype in checks.DTYPES:  # and not quantised
                weight: Any = make(arguments[0].shape[-1])
                weight, offset = ((weight, 0.0), (weight, 1.0), (weight.float(), 0.0), (None, 0.0))[i % 4]
                yield replace(sample, args=self.joined(arguments, weight, 1e-6, offset), kwargs={})


# By the name of the product alone.
AFTER_NORM: dict[str, AfterNorm] = {}


@functools.cache
def after_norm(product: Op[Any]) -> AfterNorm:
    """Call it on import for each op that the pattern is to find, since compiled graphs name its result."""
    return AFTER_NORM.setdefault(product.name, AfterNorm(product))


for _op in (LINEAR, GATED_LINEAR, QKV_LINEAR, QKV_LINEAR_INTO_CACHE):
    for _form in _op.forms():
        after_norm(_form)
