"""The rotary embedding by itself, in one launch where eager torch takes five or more.

Only `optimize` and the compile back end call this op, so its name and arguments may change.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.triton.rotary import TritonRotary
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import HasFamilies, Member, Signatures
from fused_vendor.core.layouts import Output, Strided, in_order
from fused_vendor.core.op import MakeTensor, Options, Sample, Tensors
from fused_vendor.core.problems import MAX_EXTENT
from fused_vendor.core.problems.rotary import RotaryProblem, order_for, row_multiple
from fused_vendor.core.traits import DeclaresResults
from fused_vendor.ops.common import PrivateOp, widened


def turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Each feature is paired with its neighbour, or else with the one that lies half a head away."""
    if interleaved:
        partners = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        partners = torch.cat((-second, first), -1)
    return x * cos + partners * sin


class Rotary(PrivateOp[RotaryProblem], DeclaresResults, HasFamilies):
    """x is [batch, head, token, feature], or has the middle two swapped. The result is laid out as x is."""

    name = "_rotary"
    tensor_names = ("x", "cos", "sin")
    option_schema = ("bool interleaved",)
    implementations = (TritonRotary(),)

    def check(self, x: Any, cos: Any, sin: Any, interleaved: Any) -> None:
        checks.check_input(x)
        checks.check_dims("x", x, "B, H, S, D")
        if x.shape[-1] % 2:
            raise ValueError(f"x must have an even number of features, got {x.shape[-1]}")
        for name, table in (("cos", cos), ("sin", sin)):
            checks.check_operand(name, table, x, torch.float32)
            checks.check_broadcast(name, table, x, x.shape, torch.float32)

    def reference(self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        return in_order(turned(widened(x), cos, sin, interleaved).to(x.dtype), order_for(x.stride()))

    def results(self, x: Tensor, *_: Any) -> Sequence[Output]:
        return [Output(x.shape, x.dtype, order_for(x.stride()))]

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> RotaryProblem:
        named = {name: Strided.of(t).with_dims(4) for name, t in zip(self.tensor_names, tensors, strict=True)}
        return RotaryProblem(device, self.name, named, {"interleaved": options[0]}, self.results(*tensors))

    def family(self, tensors: Tensors, signatures: Signatures) -> Member | None:
        """Contiguous rows of one width. The sizes are the bucket, x's shape and each tensor's strides."""
        if None in signatures or len(shape := signatures[0][0]) != 4:
            return None
        steps = []
        for own, strides, *_ in signatures:
            if not 0 < len(own) <= 4 or own[-1] != shape[3] or strides[-1] != 1:
                return None
            (a, b, c, _), strides = (1, 1, 1, *own)[-4:], (0, 0, 0, *strides)[-4:]
            if not (a in (1, shape[0]) and b in (1, shape[1]) and c in (1, shape[2])):
                return None
            steps.append((strides[0] * (a > 1), strides[1] * (b > 1), strides[2] * (c > 1)))
        if not 0 < (rows := shape[0] * shape[1] * shape[2]) <= MAX_EXTENT:
            return None
        layout = shape[3], order_for(signatures[0][1]), row_multiple(shape[3], steps)
        return (layout, *[each[2:] for each in signatures]), (rows.bit_length(), shape, steps)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        yield Sample("halves", (make(2, 37, 3, 64).transpose(1, 2), *make(2, 1, 1, 37, 64), False))
        yield Sample("interleaved", (make(2, 37, 3, 128), *make(2, 2, 37, 1, 128).float(), True))
        yield Sample("partial", (make(2, 3, 5, 80)[..., :24], *make(2, 5, 24), False))
        yield Sample("stepped", (make(1, 2, 5, 12)[..., ::2], *make(2, 5, 1), True))


ROTARY = Rotary()
