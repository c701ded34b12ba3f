"""A norm with a diffusion block's scale and shift, which differ from one batch to the next.

Only the patterns call this op, so its name and arguments may change.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.triton.modulated_norm import TritonModulatedNorm
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import HasFamilies, Member, Signatures
from fused_vendor.core.layouts import Output, broadcast_strides
from fused_vendor.core.op import MakeTensor, Options, Sample, Tensors
from fused_vendor.core.problems import MAX_EXTENT
from fused_vendor.core.problems.rows import ModulatedProblem
from fused_vendor.core.traits import DeclaresResults
from fused_vendor.ops.common import PrivateOp, widened
from fused_vendor.ops.norm import LAYER_NORM, RMS_NORM


class ModulatedNorm(PrivateOp[ModulatedProblem], DeclaresResults, HasFamilies):
    """norm(x) * weight + bias. x is [batch, token, feature], and the others [batch or 1, 1, feature]."""

    name = "_modulated_norm"
    tensor_names = ("x", "weight", "bias")
    option_schema = ("bool centred", "float eps")
    implementations = (TritonModulatedNorm(),)

    def check(self, x: Any, weight: Any, bias: Any, centred: Any, eps: Any) -> None:
        RMS_NORM.check(x, None, eps)
        checks.check_dims("x", x, "B, S, D")
        for name, each in (("weight", weight), ("bias", bias)):
            if each is not None:
                checks.check_operand(name, each, x, torch.float32)
                checks.check_dims(name, each, "B, 1, D")
                checks.check_shape(name, each, (1 if each.shape[0] == 1 else x.shape[0], 1, x.shape[2]))

    def reference(self, x: Tensor, weight: Any, bias: Any, centred: bool, eps: float) -> Tensor:
        wide = widened(x)
        result = (
            LAYER_NORM.reference(wide, None, None, eps, None)
            if centred
            else RMS_NORM.reference(wide, None, eps)
        )
        result = result if weight is None else result * weight
        return (result if bias is None else result + bias).to(x.dtype).contiguous()

    def results(self, x: Tensor, *_: Any) -> Sequence[Output]:
        return [Output(x.shape, x.dtype)]

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> ModulatedProblem:
        (x, *vectors), (centred, eps) = tensors, options
        firsts = [each if each is None or not len(each) else each[0, 0] for each in vectors]
        plain = LAYER_NORM.describe(device, (x, *firsts), (eps, None))
        strides = tuple(0 if each is None else broadcast_strides(each, x.shape)[0] for each in vectors)
        return ModulatedProblem(device, x.dtype, plain, centred, strides)

    def family(self, tensors: Tensors, signatures: Signatures) -> Member | None:
        """For a contiguous x. The sizes are the bucket, the batch and the length."""
        (shape, _, *of_x), *vectors = signatures
        if len(shape) != 3 or not (
            1 < (rows := shape[0] * shape[1]) <= MAX_EXTENT and tensors[0].is_contiguous()
        ):
            return None
        if any(each and each[0] not in ((1, 1, shape[2]), (shape[0], 1, shape[2])) for each in vectors):
            return None
        keys = [each and (each[1][0] * (each[0][0] > 1), each[1][2], each[2:]) for each in vectors]
        return (shape[2], *of_x, *keys), (rows.bit_length(), *shape[:2])

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        yield Sample("layer_norm", (make(3, 7, 1152), *make(3, 6, 1152).chunk(6, 1)[:2], True, 1e-6))
        yield Sample("rms_norm", (make(2, 5, 100), make(2, 1, 100).float(), make(1, 1, 100), False, 1e-5))
        yield Sample("sliced", (make(2, 9, 64)[:, 3:], None, make(2, 1, 128)[..., ::2], True, 1e-5))


MODULATED_NORM = ModulatedNorm()
