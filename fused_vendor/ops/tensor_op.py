"""What the ops on whole tensors share, such as convolutions."""

from torch import Tensor

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Strided, channels_last_order
from fused_vendor.core.op import Op, Options, Tensors
from fused_vendor.core.problems.gemm import tf32_is_allowed
from fused_vendor.core.problems.tensors import TensorProblem
from fused_vendor.core.traits import DeclaresResults


class TensorOp(Op[TensorProblem], DeclaresResults):
    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> TensorProblem:
        named = zip(self.tensor_names, tensors, strict=True)
        return TensorProblem(
            device,
            self.name,
            {name: Strided.of(tensor) for name, tensor in named if tensor is not None},
            {entry.split()[-1]: value for entry, value in zip(self.option_schema, options, strict=True)},
            self.results(*tensors, *options),
            tf32_is_allowed(tensors[0].dtype),
        )


def result_order(x: Tensor, spatial: int) -> tuple[int, ...]:
    """Channels-last if x is. It may lack the batch dimension."""
    channel = x.dim() - spatial - 1
    channels_are_inside = x.shape[channel] > 1 and x.stride(channel) == 1
    if not (channels_are_inside and any([size > 1 for size in x.shape[channel + 1 :]])):
        return tuple(range(x.dim()))
    return channels_last_order(x.dim()) if channel else (*range(1, x.dim()), 0)
