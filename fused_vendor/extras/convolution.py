"""The public functions of the convolutions in ops/convolution.py."""

from collections.abc import Callable

from torch import Tensor

from fused_vendor.core import checks
from fused_vendor.extras.base import Sizes, per_dimension
from fused_vendor.ops.arguments import integer
from fused_vendor.ops.convolution import Conv
from fused_vendor.runtime import dispatch


def _padding(padding: Sizes | str, stride: tuple[int, ...]) -> tuple[int, ...] | None:
    if not isinstance(padding, str):
        return per_dimension("padding", padding, len(stride), 0)
    checks.check_choice("padding", padding, ("valid", "same"))
    if padding == "same" and any([step != 1 for step in stride]):
        raise ValueError(f"stride must be 1 when padding is 'same', got {stride}")
    return None if padding == "same" else (0,) * len(stride)


def _function_of(op: Conv) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        activation: str | None = None,
        output_scale: Tensor | None = None,
        residual: Tensor | None = None,
        backend: str = "auto",
        config: str | None = None,
    ) -> Tensor:
        """residual + output_scale * activation(convolution), with the arguments of torch's convolution.

        `output_scale` and `residual` broadcast to the result, which is channels-last if `input` is.
        """
        stride = per_dimension("stride", stride, op.dims, 1)
        window = stride, _padding(padding, stride), per_dimension("dilation", dilation, op.dims, 1)
        options = *window, integer("groups", groups, 1), activation
        return dispatch.call(op, (input, weight, bias, output_scale, residual), options, backend, config)

    conv.__name__ = conv.__qualname__ = op.name
    return dispatch.register(op)(conv)


conv1d, conv2d, conv3d = (_function_of(Conv(dims)) for dims in (1, 2, 3))
