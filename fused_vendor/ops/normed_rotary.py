"""What follows a projection of q or k, in one launch, where the projection's own kernel cannot do it.

Only the patterns call this op, so its name and arguments may change.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.triton.normed_rotary import TritonNormedRotary
from fused_vendor.core import checks
from fused_vendor.core.families import HasFamilies, Member, Signatures
from fused_vendor.core.layouts import Output
from fused_vendor.core.op import MakeTensor, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems import MAX_EXTENT
from fused_vendor.core.problems.tensors import TensorProblem
from fused_vendor.core.traits import CopiesOperands
from fused_vendor.ops.common import PrivateOp, contiguous_rows, widened
from fused_vendor.ops.norm import RMS_NORM
from fused_vendor.ops.rotary import turned
from fused_vendor.ops.tensor_op import TensorOp


class NormedRotary(PrivateOp[TensorProblem], TensorOp, CopiesOperands, HasFamilies):
    """x is [batch, token, head, feature]. With a weight, an RMSNorm of each head or `across` them is first.

    The tables are [batch or 1, token or 1, 1, features], and turn that many of a head's first features.
    """

    name = "_normed_rotary"
    tensor_names = ("x", "weight", "cos", "sin")
    option_schema = ("float eps", "bool across", "bool interleaved")
    implementations = (TritonNormedRotary(),)

    def check(self, x: Any, weight: Any, cos: Any, sin: Any, eps: Any, across: Any, _: Any) -> None:
        checks.check_input(x)
        checks.check_dims("x", x, "B, S, H, D")
        checks.check_vector(
            "weight", weight, x, x.shape[2] * x.shape[3] if across else x.shape[3], torch.float32
        )
        checks.check_number("eps", eps, least=0)
        for name, table in (("cos", cos), ("sin", sin)):
            checks.check_operand(name, table, x, torch.float32)
            checks.check_dims(name, table, "B, S, 1, features")
            checks.check_broadcast(name, table, x, (*x.shape[:2], 1, cos.shape[3]), torch.float32)
        if not 0 < cos.shape[3] == sin.shape[3] <= x.shape[3] or cos.shape[3] % 2:
            raise ValueError(
                f"cos and sin must turn an even number of x's {x.shape[3]} features, got {cos.shape[3]}"
            )

    def reference(self, x: Tensor, weight: Any, cos: Tensor, sin: Tensor, *options: Any) -> Tensor:
        (eps, across, interleaved), heads, count = options, widened(x), cos.shape[3]
        if weight is not None:
            heads = RMS_NORM.reference(heads.flatten(2) if across else heads, weight, eps).reshape(x.shape)
        parts = turned(heads[..., :count], cos, sin, interleaved), heads[..., count:]
        return torch.cat(parts, -1).to(x.dtype).contiguous()

    def results(self, x: Tensor, *_: Any) -> Sequence[Output]:
        return [Output(x.shape, x.dtype)]

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        return contiguous_rows(tensors, 0)

    def family(self, tensors: Tensors, signatures: Signatures) -> Member | None:
        """The sizes are the bucket, the batch, the length, and the strides as the kernel takes them."""
        x, weight, *tables = signatures
        if not all(each and len(each[0]) == 4 and each[1][3] == 1 for each in (x, *tables)):
            return None
        batch, length, heads, _ = x[0]
        fit = all(each[0][0] in (1, batch) and each[0][1] in (1, length) for each in tables)
        if not (fit and 0 < batch * length * heads <= MAX_EXTENT):
            return None
        strides = [each[1][dim] * (each[0][dim] > 1) for each in (x, *tables) for dim in (0, 1)]
        key = weight, *[(each[0][2:], each[2:]) for each in (x, *tables)]
        return key, ((batch * length).bit_length(), batch, length, (*strides, x[1][2] * (heads > 1)))

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        yield Sample(
            "wide", (make(2, 5, 9, 256), make(256).float(), *make(2, 1, 5, 1, 256), 1e-6, False, False)
        )
        yield Sample(
            "across", (make(2, 5, 3, 128), make(384), *make(2, 1, 5, 1, 128).float(), 1e-6, True, True)
        )
        packed = make(2, 5, 3, 240)[..., 80:160]
        yield Sample("partial", (packed, None, *make(2, 2, 5, 1, 20), 0.0, False, False))
        yield Sample(
            "both", (make(2, 3, 5, 96).transpose(1, 2), make(96), *make(2, 1, 5, 1, 48), 1e-5, False, True)
        )


NORMED_ROTARY = NormedRotary()
