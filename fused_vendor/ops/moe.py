"""The expert layer of a mixture of experts: all that comes after the router."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.backends.native.moe import NativeMoe
from fused_vendor.backends.triton.moe import TritonMoe
from fused_vendor.core import checks
from fused_vendor.core.activations import activate
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Strided, layout_of, optional_layout
from fused_vendor.core.op import MakeTensor, Op, Options, Sample, Tensors
from fused_vendor.core.problems.gemm import tf32_is_allowed
from fused_vendor.core.problems.moe import MoeProblem
from fused_vendor.core.quantized import Quantized, unchecked
from fused_vendor.core.torch_private import is_stream_capturing
from fused_vendor.core.traits import FusedInTorch
from fused_vendor.ops.arguments import flag, number
from fused_vendor.ops.common import add_residual, widened
from fused_vendor.ops.weighted import WeightedOp, linear_by
from fused_vendor.runtime import dispatch
from fused_vendor.runtime.observers import observer_of

ID_DTYPES = (torch.int32, torch.int64)


class Arguments(NamedTuple):
    x: Any
    gate_up: Any
    down: Any
    expert_ids: Any
    expert_weights: Any
    residual: Any
    gate_up_bias: Any
    down_bias: Any
    activation: str | None
    interleaved: bool
    limit: float | None
    up_offset: float
    weights_on_input: bool


def gated(
    both: Tensor, activation: str | None, interleaved: bool, limit: float | None, up_offset: float
) -> Tensor:
    """The hidden features, from the first product's results."""
    inner = both.shape[-1] // 2
    gate, up = (both[..., ::2], both[..., 1::2]) if interleaved else (both[..., :inner], both[..., inner:])
    if limit is not None:
        limit = min(limit, torch.finfo(both.dtype).max)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return activate(gate, activation) * (up + up_offset if up_offset else up)


def _by_expert(part: Tensor, experts: int) -> Tensor:
    """A weight's part as [E, rows, columns], where a size of 1 stands for all of the weight's."""
    if part.dim() == 2:  # an order
        return part.unsqueeze(1)
    return (part if part.dim() == 3 else part.reshape(-1, 1, 1)).expand(experts, -1, -1)


def _unbound(weight: Any) -> Sequence[Any]:
    if type(weight) is not Quantized:
        return weight.unbind()
    count = len(weight.data)
    stacks = weight.data, _by_expert(weight.scale, count), weight.zeros, weight.order
    parts = zip(*[[None] * count if each is None else each.unbind() for each in stacks], strict=True)
    return [unchecked(data, scale, weight.dtype, weight.format, *others) for data, scale, *others in parts]


def _experts(given: Arguments, linear: Any) -> list[Callable[..., Tensor]]:
    """For each, the function from its tokens to its results."""

    def expert(gate_up: Any, down: Any, gate_up_bias: Any, down_bias: Any, x: Tensor) -> Tensor:
        hidden = gated(linear(x, gate_up, gate_up_bias), *given[8:12])
        return linear(hidden.to(x.dtype), down, down_bias).to(x.dtype)

    stacks = given.gate_up, given.down, given.gate_up_bias, given.down_bias
    unbound = [[None] * given.down.shape[0] if each is None else _unbound(each) for each in stacks]
    return [partial(expert, *each) for each in zip(*unbound, strict=True)]


def _weighted_inputs(given: Arguments) -> Tensor:
    """A row for each of a token's choices."""
    has_expert = (given.expert_ids >= 0) & (given.expert_ids < given.down.shape[0])
    weights = widened(given.expert_weights).where(has_expert, 0)
    return (given.x.unsqueeze(-2) * weights.unsqueeze(-1)).to(given.x.dtype)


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
    tensor_names: tuple[str, ...] = Arguments._fields[:6]
    weight_names = ("gate_up", "down")
    sample_schemes = ("block", "row", "tensor", "group")
    takes_quantized_x = False
    autocast_names = ("x", "gate_up", "down", "gate_up_bias", "down_bias")
    row_tensors = (0, 3, 4, 5)
    implementations: Sequence[Any] = (NativeMoe(), TritonMoe())

    def forms(self) -> list[Op[MoeProblem]]:
        return [*super().forms(), EXTENDED_MOE, *EXTENDED_MOE.in_format.values()]

    def named(self, *arguments: Any) -> Arguments:
        x, gate_up, down, expert_ids, expert_weights, residual, activation = arguments
        tensors = x, gate_up, down, expert_ids, expert_weights, residual
        return Arguments(*tensors, None, None, activation, False, None, 0.0, False)

    def check_operands(self, *arguments: Any) -> None:
        x, gate_up, down, expert_ids, expert_weights, residual, *_ = given = self.named(*arguments)
        if len(gate_up.shape) != 3 or gate_up.shape[2] != x.shape[-1] or gate_up.shape[1] % 2:
            raise ValueError(
                f"gate_up must have shape [E, 2I, {x.shape[-1]}], got {list(gate_up.shape)}. "
                + "For weights stored as [E, H, 2I], "
                + ("quantize" if self.format else "pass")
                + " gate_up.mT"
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
        checks.check_activation(given.activation)
        for name, bias, weight in (("gate_up", given.gate_up_bias, gate_up), ("down", given.down_bias, down)):
            if bias is not None:
                checks.check_operand(f"{name}_bias", bias, x)
                checks.check_shape(f"{name}_bias", bias, weight.shape[:2])
        if given.limit is not None:
            checks.check_number("limit", given.limit, least=0)
        checks.check_number("up_offset", given.up_offset)

    def compute(self, *arguments: Any, linear: Any = F.linear, dtype: Any = None) -> Tensor:
        """Every expert runs on every token, so that no shape depends on the routing."""
        x, _, _, expert_ids, expert_weights, residual, *_ = given = self.named(*arguments)
        total, weights = torch.zeros_like(widened(x)), widened(expert_weights)
        inputs = _weighted_inputs(given) if given.weights_on_input else None
        for index, expert in enumerate(_experts(given, linear)):
            is_chosen = expert_ids == index
            if inputs is not None:
                is_chosen = is_chosen.unsqueeze(-1)
                total = total + widened(expert(inputs.where(is_chosen, 0)).where(is_chosen, 0)).sum(-2)
                continue
            is_routed = is_chosen.any(-1, keepdim=True)
            result = expert(x.where(is_routed, 0)).where(is_routed, 0)
            total = total + weights.where(is_chosen, 0).sum(-1, keepdim=True) * result
        return add_residual(total.to(x.dtype), residual)

    def in_torch(self, *arguments: Any) -> Tensor:
        """Each expert runs on its own tokens alone, where the host may read the ids."""
        given = self.named(*self.gathered(*arguments))
        x, _, down, expert_ids, expert_weights, residual = given[:6]
        if 0 in expert_ids.shape or not _may_read_ids(arguments[: len(self.tensor_names)], expert_ids):
            return self.reference(*arguments)
        experts, top_k, tokens = down.shape[0], expert_ids.shape[-1], x.unsqueeze(0).flatten(0, -2)
        has_expert = (expert_ids >= 0) & (expert_ids < experts)
        ids, order = expert_ids.where(has_expert, experts).flatten().sort(stable=True)
        *counts, unrouted = ids.bincount(minlength=experts + 1).tolist()
        inputs = (
            _weighted_inputs(given).flatten(0, -2)[order]
            if given.weights_on_input
            else tokens[order // top_k]
        )
        groups = inputs.split([*counts, unrouted])
        linear = partial(linear_by, self.format.product) if self.format else F.linear
        pairs = zip(_experts(given, linear), groups, strict=False)
        # The first runs even with no tokens, so that x and the weights always get a gradient.
        rows = [expert(group) for expert, group in pairs if len(group) or group is groups[0]]
        by_pair = torch.cat([*rows, torch.zeros_like(groups[-1])])[order.argsort()]
        weights = widened(torch.ones_like(expert_weights) if given.weights_on_input else expert_weights)
        weights = weights.where(has_expert, 0).unsqueeze(-1)
        total = (weights * by_pair.view(*expert_ids.shape, x.shape[-1])).sum(-2)
        return add_residual(total.to(x.dtype), residual)

    def result_shape(self, x: Tensor, *_: Any) -> Sequence[int]:
        return x.shape

    def limits(self, tensors: Tensors) -> dict[int, Any]:
        return {at: (tensors[0 if at == 5 else at].shape, 1) for at in (3, 4, 5)}

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> MoeProblem:
        x, gate_up, down, expert_ids, expert_weights, residual = tensors[:6]
        parts: Any = zip(self.tensor_names[self.parts_at :], tensors[self.parts_at :], strict=True)
        given: Any = {
            name: Strided.of(_by_expert(each, len(down))) for name, each in parts if each is not None
        }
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
            **given,
        )

    def plain_samples(self, make: MakeTensor) -> Iterator[Sample]:
        def inputs(*tokens: int, experts: int, top_k: int, width: int, inner: int) -> tuple[Tensor, ...]:
            """Some of the ids name no expert."""
            width, inner = self.depth(width), self.depth(inner)
            x, weights = make(*tokens, width), make(*tokens, top_k, scale=0.5)
            ids = torch.arange(weights.numel(), device=x.device).view(weights.shape) * 7 // 3 % (experts + 1)
            gate_up = make(experts, 2 * inner, width, scale=width**-0.5)
            return x, gate_up, make(experts, width, inner, scale=inner**-0.5), ids, weights

        yield Sample("decode", inputs(7, experts=5, top_k=2, width=72, inner=24))
        x, gate_up, down, ids, weights = inputs(4, 13, experts=3, top_k=2, width=56, inner=40)
        options = {"activation": "gelu_tanh", "residual": make(*x.shape)}
        yield Sample("block", (x, gate_up, down, ids.int(), weights.float()), options)
        yield Sample("prefill", inputs(210, experts=2, top_k=5, width=24, inner=16), {"activation": "relu"})


class ExtendedMoe(Moe):
    """With biases, or another gate. It is an operator of its own, so that the usual one keeps its schema."""

    name = "extended_moe"
    tensor_names = Arguments._fields[:8]
    option_schema = (
        *Moe.option_schema,
        "bool interleaved",
        "float? limit",
        "float up_offset",
        "bool weights_on_input",
    )

    def named(self, *arguments: Any) -> Arguments:
        return Arguments(*arguments)

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> MoeProblem:
        biases = [None if each is None else Strided.of(each) for each in tensors[6:8]]
        more: Any = dict(zip(Arguments._fields[6:], (*biases, *options), strict=True))
        return replace(super().describe(device, tensors, options), is_extended=True, **more)

    def plain_samples(self, make: MakeTensor) -> Iterator[Sample]:
        def biases(sample: Sample) -> dict[str, Any]:
            gate_up, down = [make(*each.shape[:2]) for each in sample.args[1:3]]
            return {"gate_up_bias": gate_up, "down_bias": down}

        decode, block, prefill = super().plain_samples(make)
        clamped = {"activation": "quick_gelu", "interleaved": True, "limit": 1.5, "up_offset": 1.0}
        yield replace(decode, kwargs=biases(decode) | clamped)
        yield replace(block, kwargs=block.kwargs | biases(block) | {"weights_on_input": True})
        yield replace(prefill, kwargs=prefill.kwargs | {"interleaved": True})


MOE, EXTENDED_MOE = Moe(), ExtendedMoe()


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
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    limit: float | None = None,
    up_offset: float = 0.0,
    weights_on_input: bool = False,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """residual + the sum over j of expert_weights[t, j] * expert(expert_ids[t, j], x[t]), for each token t

    expert(e, row) is down[e] @ (activation(gate[e] @ row) * (up[e] @ row)). `gate_up` is [E, 2I, H] with the
    gate first, `down` is [E, H, I], and the ids and weights are [T, k]. An id outside 0 to E - 1 adds zero.
    Both weights may be `Quantized`, and so may x if their format takes that.

    The biases are [E, 2I] and [E, H]. If `interleaved`, gate and up rows alternate. With a `limit`, the gate
    is at most that before its activation, and up lies within ±limit. `up_offset` is then added to up. With
    `weights_on_input`, the router's weight multiplies the expert's input instead of its result.
    """
    op: Any = MOE
    others: Tensors = (expert_ids, expert_weights, residual)
    options: Options = (activation,)
    limit = None if limit is None else number("limit", limit)
    more = (
        flag("interleaved", interleaved),
        limit,
        number("up_offset", up_offset),
        flag("weights_on_input", weights_on_input),
    )
    if gate_up_bias is not None or down_bias is not None or more != (False, None, 0.0, False):
        op, others, options = EXTENDED_MOE, (*others, gate_up_bias, down_bias), (activation, *more)
    if type(gate_up) is not Quantized:
        return dispatch.call(op, (x, gate_up, down, *others), options, backend, config)
    op = op.in_format[gate_up.format]
    if type(down) is not Quantized or down.format != gate_up.format:
        raise op.mismatch("down", down)
    if type(x) is Quantized and not op.format.quantizes_x:
        raise op.mismatch("x", x)
    x = x.dequantize() if type(x) is Quantized else x
    parts = [getattr(weight, kind) for weight in (gate_up, down) for kind in op.format.kinds]
    return dispatch.call(op, (x, gate_up.data, down.data, *others, *parts), options, backend, config)
