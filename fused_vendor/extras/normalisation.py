"""Batch norm that returns its new statistics."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.triton.batch_norm import TritonBatchNorm
from fused_vendor.core import checks
from fused_vendor.core.activations import activate
from fused_vendor.core.layouts import Output, has_matrix_form, in_order
from fused_vendor.core.op import MakeTensor, Options, Rewrite, Sample, Tensors
from fused_vendor.core.traits import CopiesOperands, FusedInTorch
from fused_vendor.ops.arguments import flag, number
from fused_vendor.ops.common import widened
from fused_vendor.ops.tensor_op import TensorOp, result_order
from fused_vendor.runtime import dispatch


def _channels(x: Tensor) -> int:
    return x.shape[1] if x.dim() > 1 else 0


def _order(x: Tensor) -> tuple[int, ...]:
    return result_order(x, x.dim() - 2) if x.dim() > 1 else (0,)


class BatchNorm(TensorOp, CopiesOperands, FusedInTorch):
    name = "batch_norm"
    tensor_names = ("input", "running_mean", "running_var", "weight", "bias")
    option_schema = ("bool training", "float momentum", "float eps", "str? activation")
    outputs = 3
    constant_outputs = (1, 2)  # or feeding them back would chain each step's graph to the last
    implementations = (TritonBatchNorm(),)

    def check(self, x: Tensor, *arguments: Any) -> None:
        mean, var, _, _, training, momentum, eps, activation = arguments
        checks.check_tensor("input", x, checks.DTYPES)
        if x.dim() < 2 and x.numel() > 0:
            raise ValueError(f"input must have shape [N, C, ...], got {list(x.shape)}")
        for name, vector in zip(self.tensor_names[1:], arguments, strict=False):
            checks.check_vector(name, vector, x, _channels(x), torch.float32)
        if (mean is None or var is None) and not (training and mean is var):
            missing = "running_mean" if mean is None else "running_var"
            raise ValueError(f"{missing} must be given, unless training is True and neither statistic is")
        if training and x.shape[0] * math.prod(x.shape[2:]) == 1:
            raise ValueError(
                f"input must have two values for each channel in training, got shape {list(x.shape)}"
            )
        checks.check_number("momentum", momentum)
        checks.check_number("eps", eps, least=0)
        checks.check_activation(activation)

    def reference(self, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        running, (weight, bias, training, momentum, eps, activation) = arguments[:2], arguments[2:]
        wide, count = widened(x), x.shape[0] * math.prod(x.shape[2:])
        if training and x.numel() > 0:
            var, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
            statistics = [
                batch if old is None else ((1 - momentum) * widened(old) + momentum * batch).to(old.dtype)
                for old, batch in zip(running, (mean, var * (count / (count - 1))), strict=True)
            ]
        else:
            if running[0] is None:  # an empty batch has no statistics, so these are a new layer's
                running = wide.new_zeros(_channels(x)), wide.new_ones(_channels(x))
            mean, var = map(widened, running)
            statistics = [each.clone(memory_format=torch.contiguous_format) for each in running]
        statistics = [each.detach() for each in statistics]
        along = (slice(None), *[None] * (x.dim() - 2))
        gain = torch.rsqrt(var + eps) if weight is None else torch.rsqrt(var + eps) * weight
        normed = (wide - mean[along]) * gain[along]
        normed = normed if bias is None else normed + bias[along]
        return in_order(activate(normed.to(x.dtype), activation), _order(x)), *statistics

    def in_torch(self, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        running, (training, momentum, eps, activation) = arguments[:2], arguments[4:]
        if x.numel() == 0 or eps == 0 or any(each is not None and each.requires_grad for each in running):
            return self.reference(x, *arguments)
        if running[0] is None:
            running, momentum = (x.new_zeros(x.shape[1], dtype=torch.float32),) * 2, 1.0
        mean, var, weight, bias = [
            None if each is None else each.to(torch.float32, copy=i < 2).contiguous()
            for i, each in enumerate((*running, *arguments[2:4]))
        ]
        # Of a 16-bit batch, cuDNN's variance can cancel, and torch's kernel for odd strides rounds the mean.
        dense = in_order(x, _order(x)) if x.dim() in (4, 5) else x.contiguous()
        normed = torch.native_batch_norm(dense, weight, bias, mean, var, training, momentum, eps)[0]
        pairs = zip((mean, var), running, strict=True)
        statistics = [new.to(old.dtype, copy=True) for new, old in pairs if new is not None]
        return in_order(activate(normed, activation), _order(x)), *statistics

    def results(self, x: Tensor, mean: Tensor | None, var: Tensor | None, *_: Any) -> list[Output]:
        dtypes = [torch.float32 if each is None else each.dtype for each in (mean, var)]
        return [Output(x.shape, x.dtype, _order(x)), *[Output((_channels(x),), dtype) for dtype in dtypes]]

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        x, order = tensors[0], _order(tensors[0])
        return {} if x.dim() < 2 or has_matrix_form(x, x.shape) else {0: partial(in_order, order=order)}

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        def vectors(channels: int) -> list[Tensor]:
            return [make(channels), make(channels).abs() + 0.5, make(channels), make(channels)]

        yield Sample("running", (make(3, 10, 8, 9), *vectors(10)), {"activation": "relu"})
        yield Sample("batch", (make(9, 6, 24, 20) + 3, *vectors(6), True, 0.3), {"activation": "silu"})
        last = make(3, 5, 7, 72).permute(0, 3, 1, 2)
        yield Sample("channels_last", (last, *[each.float() for each in vectors(72)]), {"activation": "gelu"})
        yield Sample("channels_last_batch", (last, *vectors(72)[:2]), {"training": True, "eps": 0.1})
        yield Sample("sequence", (make(4, 9, 33), *vectors(9)[:3]))
        yield Sample("untracked", (make(300, 20), None, None), {"training": True})


BATCH_NORM = BatchNorm()


@dispatch.register(BATCH_NORM)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    backend: str = "auto",
    config: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """(activation(normalised input), new running mean, new running variance). No argument is changed.

    Outside training the statistics are copies. With no running ones, they are the batch's own, in fp32.
    """
    options = flag("training", training), number("momentum", momentum), number("eps", eps), activation
    tensors = input, running_mean, running_var, weight, bias
    return dispatch.call(BATCH_NORM, tensors, options, backend, config)
