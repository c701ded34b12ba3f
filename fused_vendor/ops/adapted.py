"""The ops with weights, for layers that have unmerged low-rank adapters, such as a LoRA.

A weight's product becomes x @ weight.T + narrow @ adapter.T. For a LoRA, `narrow` is x @ A.T and `adapter`
is B, with the scale in one of them. Only the patterns call these ops, so they may change.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.native.adapted_gemm import NativeAdaptedGemm
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import FamiliesByRows, Member, Signatures
from fused_vendor.core.layouts import VECTOR_BYTES, Output, alignment_of
from fused_vendor.core.op import MakeTensor, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.adapted import AdaptedProblem
from fused_vendor.core.traits import CopiesOperands, DeclaresResults
from fused_vendor.ops.common import PrivateOp
from fused_vendor.ops.gated_linear import GATED_LINEAR
from fused_vendor.ops.linear import LINEAR
from fused_vendor.ops.qkv import QKV_LINEAR, QKV_LINEAR_INTO_CACHE
from fused_vendor.runtime import dispatch


class Adapted(PrivateOp[AdaptedProblem], CopiesOperands, DeclaresResults, FamiliesByRows):
    """Its tensors are the plain op's, and then a `narrow` and an `adapter` for each weight, or two Nones."""

    implementations = (NativeAdaptedGemm(),)

    def __init__(self, plain: Any) -> None:
        self.plain, self.adapters_at = plain, len(plain.tensor_names)
        self.name = f"_adapted_{plain.name.lstrip('_')}"
        self.weight_names = [name for name in plain.tensor_names if name.endswith("weight")]  # these follow x
        prefixes = [name.removesuffix("weight") for name in self.weight_names]
        own = [prefix + name for prefix in prefixes for name in ("narrow", "adapter")]
        self.tensor_names = (*plain.tensor_names, *own)
        self.option_schema, self.outputs, self.overwrites = (
            plain.option_schema,
            plain.outputs,
            plain.overwrites,
        )
        narrow = range(self.adapters_at, len(self.tensor_names), 2)
        self.row_tensors = (*[at for at in plain.row_tensors if at < self.adapters_at], *narrow)
        super().__init__()

    def _pairs(self, arguments: Sequence[Any]) -> list[tuple[Any, Any]]:
        own = arguments[self.adapters_at : len(self.tensor_names)]
        return [*zip(own[::2], own[1::2], strict=True)]

    def _of_plain(self, arguments: Sequence[Any]) -> list[Any]:
        return [*arguments[: self.adapters_at], *arguments[len(self.tensor_names) :]]

    def check(self, *arguments: Any) -> None:
        self.plain.check(*self._of_plain(arguments))
        x, pairs = arguments[0], self._pairs(arguments)
        if all(narrow is None for narrow, _ in pairs):
            raise ValueError("at least one weight must have an adapter")
        for at, (names, (narrow, adapter)) in enumerate(
            zip(self._pairs(self.tensor_names), pairs, strict=True), 1
        ):
            if narrow is None and adapter is None:
                continue
            for name, each in (
                (self.tensor_names[at], arguments[at]),
                (names[0], narrow),
                (names[1], adapter),
            ):
                checks.check_operand(name, each, x)
            checks.check_dims(names[1], adapter, "N, rank")
            checks.check_shape(names[1], adapter, (arguments[at].shape[0], max(1, adapter.shape[1])))
            checks.check_shape(names[0], narrow, (*x.shape[:-1], adapter.shape[1]))

    def reference(self, *arguments: Any) -> Any:
        """The plain op with a longer K, so that each sum is rounded once, as in the kernel."""
        given = self._of_plain(arguments)
        pairs = {at: pair for at, pair in enumerate(self._pairs(arguments), 1) if pair[0] is not None}
        given[0] = torch.cat([given[0], *[narrow for narrow, _ in pairs.values()]], -1)
        for at, weight in enumerate(given[1 : 1 + len(self.weight_names)], 1):
            added = [
                adapter if owner == at else adapter.new_zeros(weight.shape[0], adapter.shape[1])
                for owner, (_, adapter) in pairs.items()
            ]
            given[at] = torch.cat([weight, *added], 1)
        return self.plain.reference(*given)

    def results(self, *arguments: Any) -> Sequence[Output]:
        return self.plain.results(*self._of_plain(arguments))

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        own = [*enumerate(tensors[: len(self.tensor_names)])][self.adapters_at :]
        copies = {at: Tensor.contiguous for at, each in own if each is not None and not each.is_contiguous()}
        return self.plain.rewrites(tensors[: self.adapters_at], options) | copies

    def family(self, tensors: Tensors, signatures: Signatures) -> Member | None:
        leading, own = signatures[0][0][:-1], signatures[self.adapters_at :]
        for at in range(0, len(own), 2):
            if narrow := own[at]:
                if not (
                    narrow[0] and narrow[0][:-1] == leading and tensors[self.adapters_at + at].is_contiguous()
                ):
                    return None
                own[at] = narrow[0][-1], narrow[2:]
        member = self.plain.family(tensors[: self.adapters_at], signatures[: self.adapters_at])
        return member and ((member[0], *own), member[1])

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> AdaptedProblem:
        plain, pairs = self.plain.describe(device, tensors[: self.adapters_at], options), self._pairs(tensors)
        are_aligned = all(
            alignment_of(each) == VECTOR_BYTES and each.shape[-1] * each.itemsize % VECTOR_BYTES == 0
            for each in tensors[self.adapters_at :]
            if each is not None
        )
        ranks = tuple(0 if adapter is None else adapter.shape[1] for _, adapter in pairs)
        return AdaptedProblem(device, plain.dtype, plain, ranks, are_aligned)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        """The plain op's with [N, K] weights. Ranks differ, and each weight has no adapter in turn."""
        count = len(self.weight_names)
        for number, sample in enumerate(self.plain.samples(make)):
            if isinstance(self.plain, PrivateOp):
                tensors, options = sample.args[: self.adapters_at], sample.args[self.adapters_at :]
            else:
                tensors, options = dispatch.bind(self.plain, *sample.args, **sample.kwargs)
            if tensors[1].stride(1) != 1:
                continue
            own: list[Any] = []
            for at, weight in enumerate(tensors[1 : 1 + count]):
                rank = (8, 72, 32, 64)[(number + at) % 4]
                pair = make(*tensors[0].shape[:-1], rank), make(weight.shape[0], rank, scale=0.1)
                own += (None, None) if count > 1 and (number + 2) % (count + 1) == at else pair
            yield Sample(sample.name, (*tensors, *own, *options))


# By the plain op's name.
ADAPTED = {each.name: Adapted(each) for each in (LINEAR, GATED_LINEAR, QKV_LINEAR, QKV_LINEAR_INTO_CACHE)}
