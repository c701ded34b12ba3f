"""Products of two tensors, all lowered to one batched GEMM."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.native.contraction import NativeContraction
from fused_vendor.backends.triton.contraction import TritonContraction
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Strided
from fused_vendor.core.op import Implementation, MakeTensor, Op, Options, Sample, Tensors
from fused_vendor.core.problems.contraction import ContractionProblem, Labels, parse, sizes_of
from fused_vendor.core.problems.gemm import tf32_is_allowed
from fused_vendor.runtime import dispatch


class Contraction(Op[ContractionProblem]):
    implementations: Sequence[Implementation[ContractionProblem]] = (NativeContraction(), TritonContraction())
    tensor_names = autocast_names = ("input", "other")

    def labels(self, tensors: Tensors, options: Options) -> Labels:
        a, b = tensors
        if a.dim() == 1 or b.dim() == 1:
            equation = {(True, True): "k,k", (True, False): "k,...kn", (False, True): "...mk,k"}
            return parse(equation[a.dim() == 1, b.dim() == 1], a.dim(), b.dim())
        return parse("...mk,...kn", a.dim(), b.dim())

    def check_operands(self, a: Tensor, b: Tensor) -> None:
        checks.check_tensor("input", a, checks.DTYPES)
        checks.check_operand(self.tensor_names[1], b, a)

    def result_shape(self, a: Tensor, b: Tensor, *options: str) -> Sequence[int]:
        labels = self.labels((a, b), options)
        sizes = sizes_of(labels, a.shape, b.shape)
        return [sizes[label] for label in labels.out]

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> ContractionProblem:
        a, b = map(Strided.of, tensors)
        return ContractionProblem.of(device, a, b, self.labels(tensors, options), tf32_is_allowed(a.dtype))


class Matmul(Contraction):
    name = "matmul"

    def check(self, a: Tensor, b: Tensor) -> None:
        self.check_operands(a, b)
        for name, tensor in zip(self.tensor_names, (a, b), strict=True):
            if tensor.dim() == 0:
                raise ValueError(f"{name} must have at least one dimension, got a scalar")
        batches = zip(a.shape[:-2][::-1], b.shape[:-2][::-1], strict=False)
        batches_differ = any([x != y and x != 1 and y != 1 for x, y in batches])
        if a.shape[-1] != b.shape[max(0, b.dim() - 2)] or batches_differ:
            raise ValueError(f"other must have a shape that fits {list(a.shape)}, got {list(b.shape)}")

    def reference(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.matmul(a, b).contiguous()

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        yield Sample("matrices", (make(3, 50, 136), make(136, 72)))
        yield Sample("batched", (make(3, 70, 40), make(3, 40, 90)))
        yield Sample("broadcast", (make(2, 1, 20, 33), make(3, 45, 33).mT))
        yield Sample("vector_first", (make(72), make(5, 72, 60)))
        yield Sample("dot", (make(300), make(300)))
        yield Sample("vector_last", (make(4, 70, 72), make(72)))


class Bmm(Matmul):
    name = "bmm"
    tensor_names = autocast_names = ("input", "mat2")
    implementations = (TritonContraction(),)

    def check(self, a: Tensor, b: Tensor) -> None:
        self.check_operands(a, b)
        checks.check_dims("input", a, "B, M, K")
        checks.check_dims("mat2", b, "B, K, N")
        checks.check_shape("mat2", b, (a.shape[0], a.shape[2], b.shape[2]))

    def reference(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.bmm(a, b).contiguous()

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        yield Sample("plain", (make(3, 150, 72), make(3, 72, 136)))
        yield Sample("transposed", (make(3, 40, 72).mT, make(3, 50, 40).mT))


class Einsum(Contraction):
    name = "einsum"
    option_schema = ("str equation",)

    def labels(self, tensors: Tensors, options: Options) -> Labels:
        return parse(options[0], tensors[0].dim(), tensors[1].dim())

    def check(self, a: Tensor, b: Tensor, equation: str) -> None:
        self.check_operands(a, b)
        sizes_of(self.labels((a, b), (equation,)), a.shape, b.shape)

    def reference(self, a: Tensor, b: Tensor, equation: str) -> Tensor:
        return torch.einsum(equation, a, b).contiguous()

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        for name, equation, a, b in (
            ("projection", "bsd,fd->bsf", (3, 20, 72), (40, 72)),
            ("scores", "bqhd,bkhd->bhqk", (2, 20, 3, 32), (2, 24, 3, 32)),
            ("two_summed", "bhsd,hdf->sbf", (2, 3, 20, 16), (3, 16, 24)),
            ("implied", "...ij, ...jA", (2, 1, 9, 20), (3, 20, 7)),
            ("outer", "i,j->ji", (20,), (30,)),
            ("diagonal", "iij,jk->ik", (20, 20, 9), (9, 30)),
            ("summed_alone", "ijl,jk->ki", (20, 9, 3), (9, 30)),
        ):
            yield Sample(name, (equation, make(*a), make(*b)))
        yield Sample("merged", ("bhsd,hdf->bsf", make(2, 20, 4, 16).transpose(1, 2), make(4, 16, 24)))


MATMUL, BMM, EINSUM = Matmul(), Bmm(), Einsum()


@dispatch.register(MATMUL)
def matmul(input: Tensor, other: Tensor, *, backend: str = "auto", config: str | None = None) -> Tensor:
    """As torch.matmul."""
    return dispatch.call(MATMUL, (input, other), (), backend, config)


@dispatch.register(BMM)
def bmm(input: Tensor, mat2: Tensor, *, backend: str = "auto", config: str | None = None) -> Tensor:
    """As torch.bmm."""
    return dispatch.call(BMM, (input, mat2), (), backend, config)


@dispatch.register(EINSUM)
def einsum(
    equation: str,
    input: Tensor | Sequence[Tensor],
    other: Tensor | None = None,
    *,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """As torch.einsum, with one or two operands, which may come as a list."""
    if not isinstance(equation, str):
        raise TypeError(f"equation must be a string, got {type(equation).__name__}")
    first: Any = input
    if other is None and isinstance(input, (list, tuple)):
        if len(input) not in (1, 2):
            raise ValueError(f"input must list one or two operands, got {len(input)}")
        first, other = (*input, None)[:2]
    if other is None and "," not in equation:  # a lone operand is multiplied by 1
        checks.check_tensor("input", first, checks.DTYPES)
        term, arrow, result = equation.partition("->")
        other, equation = first.new_ones(()), f"{term},{arrow}{result}"
    return dispatch.call(EINSUM, (first, other), (equation,), backend, config)
