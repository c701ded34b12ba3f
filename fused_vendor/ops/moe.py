"""The expert layer of a mixture of experts: all that comes after the router."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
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
from fused_vendor.core.families import FamiliesByRows
from fused_vendor.core.layouts import Output, Strided, layout_of, optional_layout
from fused_vendor.core.op import MakeTensor, Op, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.gemm import tf32_is_allowed
from fused_vendor.core.problems.moe import MoeProblem
from fused_vendor.core.quantized import Quantized, check_quantized, quantize
from fused_vendor.core.torch_private import is_stream_capturing
from fused_vendor.core.traits import CopiesOperands, DeclaresResults, FusedInTorch
from fused_vendor.ops.common import add_residual, dense_copies, residual_rewrite, widened
from fused_vendor.ops.fp8 import emulated_product, register
from fused_vendor.runtime import dispatch
from fused_vendor.runtime.observers import observer_of

ID_DTYPES = (torch.int32, torch.int64)


Expert = Callable[[Tensor], Tensor]  # from its tokens to its results


def _expert(gate_up: Expert, down: Expert, activation: str | None, x: Tensor) -> Tensor:
    both = gate_up(x)
    inner = both.shape[-1] // 2
    return down((activate(both[..., :inner], activation) * both[..., inner:]).to(x.dtype)).to(x.dtype)


def _may_read_ids(tensors: Tensors, expert_ids: Tensor) -> bool:
    """Reading them synchronises a GPU. Only a backward pass may do so, and only outside a capture."""
    if expert_ids.is_meta or observer_of((expert_ids,)) == "tracer":
        return False
    if not expert_ids.is_cuda:
        return expert_ids.is_cpu
    is_backward = torch.is_grad_enabled() and any(each.requires_grad for each in tensors if each is not None)
    return is_backward and not is_stream_capturing()


class Moe(Op[MoeProblem], CopiesOperands, DeclaresResults, FamiliesByRows, FusedInTorch):
    name = "moe"
    tensor_names = ("x", "gate_up", "down", "expert_ids", "expert_weights", "residual")
    option_schema = ("str? activation",)
    autocast_names = ("x", "gate_up", "down")
    row_tensors = (0, 3, 4, 5)
    implementations = (NativeMoe(), TritonMoe())

    def check_weight(self, name: str, *arguments: Any) -> None:
        checks.check_operand(name, arguments[self.tensor_names.index(name)], arguments[0])

    def products(self, name: str, *arguments: Any) -> list[Expert]:
        """For each expert, what multiplies by its matrix of that name."""
        return [partial(F.linear, weight=each) for each in arguments[self.tensor_names.index(name)].unbind()]

    def _experts(self, *arguments: Any) -> list[Expert]:
        pairs = zip(self.products("gate_up", *arguments), self.products("down", *arguments), strict=True)
        return [partial(_expert, *pair, arguments[-1]) for pair in pairs]

    def check(self, *arguments: Any) -> None:
        x, gate_up, down, expert_ids, expert_weights, residual, *_, activation = arguments
        checks.check_input(x)
        self.check_weight("gate_up", *arguments)
        if gate_up.dim() != 3 or gate_up.shape[2] != x.shape[-1] or gate_up.shape[1] % 2:
            raise ValueError(
                f"gate_up must have shape [E, 2I, {x.shape[-1]}], got {list(gate_up.shape)}. "
                "For weights stored as [E, H, 2I], pass gate_up.mT"
            )
        self.check_weight("down", *arguments)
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

    def reference(self, *arguments: Any) -> Tensor:
        """Every expert runs on every token, so that no shape depends on the routing."""
        x, _, _, expert_ids, expert_weights, residual = arguments[:6]
        total, weights = torch.zeros_like(widened(x)), widened(expert_weights)
        for number, expert in enumerate(self._experts(*arguments)):
            is_chosen = expert_ids == number
            is_routed = is_chosen.any(-1, keepdim=True)
            result = expert(x.where(is_routed, 0)).where(is_routed, 0)
            total = total + weights.where(is_chosen, 0).sum(-1, keepdim=True) * result
        return add_residual(total.to(x.dtype), residual)

    def in_torch(self, *arguments: Any) -> Tensor:
        """Each expert runs on its own tokens alone, where the host may read the ids."""
        x, _, down, expert_ids, expert_weights, residual = arguments[:6]
        if 0 in expert_ids.shape or not _may_read_ids(arguments[:-1], expert_ids):
            return self.reference(*arguments)
        experts, top_k, tokens = len(down), expert_ids.shape[-1], x.unsqueeze(0).flatten(0, -2)
        has_expert = (expert_ids >= 0) & (expert_ids < experts)
        ids, order = expert_ids.where(has_expert, experts).flatten().sort(stable=True)
        *counts, unrouted = ids.bincount(minlength=experts + 1).tolist()
        groups = tokens[order // top_k].split([*counts, unrouted])
        # The first runs even with no tokens, so that x and the weights always get a gradient.
        rows = [
            expert(group)
            for expert, group in zip(self._experts(*arguments), groups, strict=False)
            if len(group) or group is groups[0]
        ]
        by_pair = torch.cat([*rows, torch.zeros_like(groups[-1])])[order.argsort()]
        weights = widened(expert_weights).where(has_expert, 0).unsqueeze(-1)
        total = (weights * by_pair.view(*expert_ids.shape, x.shape[-1])).sum(-2)
        return add_residual(total.to(x.dtype), residual)

    def result_shape(self, x: Tensor, *_: Any) -> Sequence[int]:
        return x.shape

    def results(self, x: Tensor, *others: Any) -> Sequence[Output]:
        return [Output(x.shape, checks.result_dtype(x, others[4]))]

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        limits = {i: (tensors[0 if i == 5 else i].shape, 1) for i in self.row_tensors}
        return dense_copies(tensors, limits) | residual_rewrite(tensors, 5)

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> MoeProblem:
        x, gate_up, down, expert_ids, expert_weights, residual = tensors[:6]
        return MoeProblem(
            device,
            tuple(x.shape),
            checks.result_dtype(x, residual),
            expert_ids.shape[-1],
            options[0],
            layout_of(x),
            Strided.of(gate_up),
            Strided.of(down),
            layout_of(expert_ids),
            layout_of(expert_weights),
            optional_layout(residual, x.shape),
            tf32_is_allowed(x.dtype),
        )

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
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


def _scale_of(weight: Tensor, scale: Tensor) -> Tensor:
    """As [E, rows, columns], where a size of 1 stands for all of the weight's."""
    scale = scale if scale.dim() == 3 else scale.reshape(-1, 1, 1)
    return scale.expand(weight.shape[0], -1, -1)


class Fp8Moe(Moe):
    """Its weights are FP8 data, and their scales follow the other tensors."""

    name = "fp8_moe"
    tensor_names = (*Moe.tensor_names, "gate_up_scale", "down_scale")  # type: ignore[assignment]
    weight_names = ("gate_up", "down")
    kernel_backends = ("native", "triton")
    register = register

    def _with_scale(self, name: str, arguments: Sequence[Any]) -> tuple[Any, Any]:
        return arguments[self.tensor_names.index(name)], arguments[self.tensor_names.index(f"{name}_scale")]

    def check_weight(self, name: str, *arguments: Any) -> None:
        weight, scale = self._with_scale(name, arguments)
        check_quantized(name, weight, f"{name}_scale", scale)
        checks.check_device(name, weight, arguments[0])

    def products(self, name: str, *arguments: Any) -> list[Expert]:
        weights, scales = self._with_scale(name, arguments)
        return [
            partial(emulated_product, x_scale=None, weight=weight, weight_scale=scale)
            for weight, scale in zip(weights.unbind(), _scale_of(weights, scales).unbind(), strict=True)
        ]

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> MoeProblem:
        pairs = [self._with_scale(name, tensors) for name in self.weight_names]
        gate_up, down = [Strided.of(_scale_of(*pair)) for pair in pairs]
        return replace(super().describe(device, tensors, options), gate_up_scale=gate_up, down_scale=down)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        for sample, scheme in zip(super().samples(make), ("block", "row", "tensor"), strict=True):
            x, gate_up, down, *routing = sample.args
            yield replace(sample, args=(x, quantize(gate_up, scheme), quantize(down, scheme), *routing))


MOE, FP8_MOE = Moe(), Fp8Moe()


@FP8_MOE.register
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
    if type(down) is not Quantized:
        raise TypeError(f"down must be a Quantized, as gate_up is, got {type(down).__name__}")
    x = x.dequantize() if type(x) is Quantized else x
    scaled = x, gate_up.data, down.data, expert_ids, expert_weights, residual, gate_up.scale, down.scale
    return dispatch.call(FP8_MOE, scaled, (activation,), backend, config)
