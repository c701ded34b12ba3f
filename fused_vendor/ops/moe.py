"""The expert layer of a mixture of experts: all that comes after the router."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.backends.native.moe import NativeMoe
from fused_vendor.backends.triton.moe import TritonMoe
from fused_vendor.core import checks
from fused_vendor.core.activations import activate
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Strided, layout_of, optional_layout
from fused_vendor.core.op import MakeTensor, Options, Sample, Tensors
from fused_vendor.core.problems.gemm import tf32_is_allowed
from fused_vendor.core.problems.moe import MoeProblem
from fused_vendor.core.quantized import Quantized, parts_of, unchecked
from fused_vendor.core.torch_private import is_stream_capturing
from fused_vendor.core.traits import FusedInTorch
from fused_vendor.ops.common import add_residual, widened
from fused_vendor.ops.weighted import WeightedOp, linear_by
from fused_vendor.runtime import dispatch
from fused_vendor.runtime.observers import observer_of

ID_DTYPES = (torch.int32, torch.int64)


def _by_expert(part: Tensor, experts: int) -> Tensor:
    """A scale or its zero points as [E, rows, columns], where a size of 1 stands for all of the weight's."""
    return (part if part.dim() == 3 else part.reshape(-1, 1, 1)).expand(experts, -1, -1)


def _unbound(weight: Any) -> Sequence[Any]:
    if type(weight) is not Quantized:
        return weight.unbind()
    parts = zip(*[_by_expert(each, len(weight.data)).unbind() for each in parts_of(weight)], strict=True)
    return [unchecked(data, scale, weight.dtype, weight.format, *zeros) for data, scale, *zeros in parts]


def _experts(gate_up: Any, down: Any, activation: str | None, linear: Any) -> list[Callable[..., Tensor]]:
    """For each, the function from its tokens to its results."""

    def expert(gate_up: Any, down: Any, x: Tensor) -> Tensor:
        both = linear(x, gate_up)
        inner = both.shape[-1] // 2
        hidden = activate(both[..., :inner], activation) * both[..., inner:]
        return linear(hidden.to(x.dtype), down).to(x.dtype)

    return [partial(expert, *pair) for pair in zip(_unbound(gate_up), _unbound(down), strict=True)]


def _may_read_ids(tensors: Tensors, expert_ids: Tensor) -> bool:
    """Reading them synchronises a GPU. Only a backward pass may do so, and only outside a capture."""
    if expert_ids.is_meta or observer_of((expert_ids,)) == "tracer":
        return False
    if not expert_ids.is_cuda:
        return expert_ids.is_cpu
    is_backward = torch.is_grad_enabled() and any(each.requires_grad for each in tensors if each is not None)
    return is_backward and not is_stream_capturing()


class Moe(WeightedOp[MoeProblem], FusedInTorch):
    name = "moe"
    tensor_names = ("x", "gate_up", "down", "expert_ids", "expert_weights", "residual")
    weight_names = ("gate_up", "down")
    sample_schemes = ("block", "row", "tensor", "group")
    takes_quantized_x = False
    autocast_names = ("x", "gate_up", "down")
    row_tensors = (0, 3, 4, 5)
    implementations = (NativeMoe(), TritonMoe())

    def check_operands(self, *arguments: Any) -> None:
        x, gate_up, down, expert_ids, expert_weights, residual, activation = arguments
        if len(gate_up.shape) != 3 or gate_up.shape[2] != x.shape[-1] or gate_up.shape[1] % 2:
            raise ValueError(
                f"gate_up must have shape [E, 2I, {x.shape[-1]}], got {list(gate_up.shape)}. "
                "For weights stored as [E, H, 2I], pass gate_up.mT"
            )
        checks.check_shape("down", down, (gate_up.shape[0], x.shape[-1], gate_up.shape[1] // 2))
        checks.check_tensor("expert_ids", expert_ids, ID_DTYPES)
        checks.check_device("expert_ids", expert_ids, x)
        if expert_ids.dim() != x.dim() or expert_ids.shape[:-1] != x.shape[:-1]:
            wanted = ", ".join([*map(str, x.shape[:-1]), "k"])
            raise ValueError(f"expert_ids must have shape [{wanted}], got {list(expert_ids.shape)}")
        checks.check_operand("expert_weights", expert_weights, x, *checks.DTYPES)
        checks.check_shape("expert_weights", expert_weights, expert_ids.shape)
        checks.check_broadcast("residual", residual, x, x.shape, torch.float32)
        checks.check_activation(activation)

    def compute(self, *arguments: Any, linear: Any = F.linear, dtype: Any = None) -> Tensor:
        """Every expert runs on every token, so that no shape depends on the routing."""
        x, gate_up, down, expert_ids, expert_weights, residual, activation = arguments
        total, weights = torch.zeros_like(widened(x)), widened(expert_weights)
        for number, expert in enumerate(_experts(gate_up, down, activation, linear)):
            is_chosen = expert_ids == number
            is_routed = is_chosen.any(-1, keepdim=True)
            result = expert(x.where(is_routed, 0)).where(is_routed, 0)
            total = total + weights.where(is_chosen, 0).sum(-1, keepdim=True) * result
        return add_residual(total.to(x.dtype), residual)

    def in_torch(self, *arguments: Any) -> Tensor:
        """Each expert runs on its own tokens alone, where the host may read the ids."""
        x, gate_up, down, expert_ids, expert_weights, residual, activation = self.gathered(*arguments)
        if 0 in expert_ids.shape or not _may_read_ids(arguments[:-1], expert_ids):
            return self.reference(*arguments)
        experts, top_k, tokens = down.shape[0], expert_ids.shape[-1], x.unsqueeze(0).flatten(0, -2)
        has_expert = (expert_ids >= 0) & (expert_ids < experts)
        ids, order = expert_ids.where(has_expert, experts).flatten().sort(stable=True)
        *counts, unrouted = ids.bincount(minlength=experts + 1).tolist()
        groups = tokens[order // top_k].split([*counts, unrouted])
        linear = partial(linear_by, self.format.product) if self.format else F.linear
        pairs = zip(_experts(gate_up, down, activation, linear), groups, strict=False)
        # The first runs even with no tokens, so that x and the weights always get a gradient.
        rows = [expert(group) for expert, group in pairs if len(group) or group is groups[0]]
        by_pair = torch.cat([*rows, torch.zeros_like(groups[-1])])[order.argsort()]
        weights = widened(expert_weights).where(has_expert, 0).unsqueeze(-1)
        total = (weights * by_pair.view(*expert_ids.shape, x.shape[-1])).sum(-2)
        return add_residual(total.to(x.dtype), residual)

    def result_shape(self, x: Tensor, *_: Any) -> Sequence[int]:
        return x.shape

    def limits(self, tensors: Tensors) -> dict[int, Any]:
        return {at: (tensors[0 if at == 5 else at].shape, 1) for at in (3, 4, 5)}

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> MoeProblem:
        x, gate_up, down, expert_ids, expert_weights, residual = tensors[:6]
        parts: Any = zip(self.tensor_names[6:], tensors[6:], strict=True)
        return MoeProblem(
            device,
            tuple(x.shape),
            self.out_dtype(tensors, options),
            expert_ids.shape[-1],
            options[0],
            layout_of(x),
            Strided.of(gate_up),
            Strided.of(down),
            layout_of(expert_ids),
            layout_of(expert_weights),
            optional_layout(residual, x.shape),
            tf32_is_allowed(x.dtype),
            self.format,
            **{name: Strided.of(_by_expert(each, len(down))) for name, each in parts if each is not None},
        )

    def plain_samples(self, make: MakeTensor) -> Iterator[Sample]:
        def inputs(*tokens: int, experts: int, top_k: int, width: int, inner: int) -> tuple[Tensor, ...]:
            """Some of the ids name no expert."""
            x, weights = make(*tokens, width), make(*tokens, top_k, scale=0.5)
            ids = torch.arange(weights.numel(), device=x.device).view(weights.shape) * 7 // 3 % (experts + 1)
            gate_up = make(experts, 2 * inner, width, scale=width**-0.5)
            return x, gate_up, make(experts, width, inner, scale=inner**-0.5), ids, weights

        yield Sample("decode", inputs(7, experts=5, top_k=2, width=72, inner=24))
        x, gate_up, down, ids, weights = inputs(4, 13, experts=3, top_k=2, width=56, inner=40)
        options = {"activation": "gelu_tanh", "residual": make(4, 13, 56)}
        yield Sample("block", (x, gate_up, down, ids.int(), weights.float()), options)
        yield Sample("prefill", inputs(210, experts=2, top_k=5, width=24, inner=16), {"activation": "relu"})


MOE = Moe()


@dispatch.register(MOE)
def moe(
    x: Tensor | Quantized,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str | None = "silu",
    residual: Tensor | None = None,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """residual + the sum over j of expert_weights[t, j] * expert(expert_ids[t, j], x[t]), for each token t

    expert(e, row) is down[e] @ (activation(gate[e] @ row) * (up[e] @ row)). `gate_up` is [E, 2I, H] with the
    gate first, `down` is [E, H, I], and the ids and weights are [T, k]. An id outside 0 to E - 1 adds zero.
    Both weights may be `Quantized`, and then x may be too.
    """
    if type(gate_up) is not Quantized:
        tensors = x, gate_up, down, expert_ids, expert_weights, residual
        return dispatch.call(MOE, tensors, (activation,), backend, config)
    op: Any = MOE.in_format[gate_up.format]
    if type(down) is not Quantized or down.format != gate_up.format:
        raise op.mismatch("down", down)
    x = x.dequantize() if type(x) is Quantized else x
    stored = x, gate_up.data, down.data, expert_ids, expert_weights, residual, gate_up.scale
    parts = (gate_up.zeros, down.scale, down.zeros) if op.format.zero_dtypes else (down.scale,)
    return dispatch.call(op, stored + parts, (activation,), backend, config)
