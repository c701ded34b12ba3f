"""A mixture's layer as part of the decode chain: its norm and router in one launch, and then its experts.

vLLM runs a router and its experts inside one operator, which finds their weights by the layer's name. Ours
takes that one's place, and also takes in the RMSNorm before it and the residual after it.
"""

import contextlib
import copy
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import Node
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.utils import torch_utils

from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.integrations.verdicts import Left
from fused_vendor.integrations.vllm import calls, experts, norms, preference
from fused_vendor.integrations.vllm.calls import MIXTURE, MIXTURE_WITH_SHARED, arguments_of
from fused_vendor.ops.router import ROUTER, TOP_EXPERTS
from fused_vendor.patterns import effects
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.products import cut_of, product_at
from fused_vendor.patterns.spellings import argument
from fused_vendor.patterns.values import before_reshapes, is_reshape, same_shape, sole_user, value_of
from fused_vendor.runtime import plan_cache

# From 0.36 on, the rows that pad a CUDA graph take no expert, so that no weights are read for them.
_padding_of = getattr(base_router, "get_moe_padding_mask", lambda tokens: None)


def _choice_of(router: Any) -> tuple[Any, ...]:
    return router.top_k, router.scoring_func, bool(router.renormalize), torch.float32


def _real(
    name: Any, x: Tensor, norm_weight: Any, weight: Any, bias: Any, residual: Any, eps: float
) -> Tensor:
    runner = get_forward_context().no_compile_layers[torch_utils._resolve_layer_name(name)]
    if weight is None:
        weight, bias = runner.gate.weight, runner.gate.bias
    tensors = (x, norm_weight, weight.data, None if bias is None else bias.data)
    normed, shares, ids = plan_cache.run(
        ROUTER, tensors, (eps, 0.0, *_choice_of(runner.router)), "auto", None
    )
    if len(x) > 1 and (is_padding := _padding_of(len(x))) is not None:
        ids.masked_fill_(is_padding[:, None], -1)
    # vLLM can record the choice for its caller, so the choice still goes through its router.
    router = copy.copy(runner.router)
    router._compute_routing = lambda *_, **__: (shares, ids)
    shares, ids = router.select_experts(hidden_states=normed, router_logits=None)
    layer = runner.routed_experts
    return layer.quant_method.apply(layer, normed, shares, ids, joined_residual=residual)


_OPERATOR = calls.define_for_layer(
    "mixture",
    ["Tensor x", *[f"Tensor? {name}" for name in ("norm_weight", "weight", "bias", "residual")], "float eps"],
    _real,
    lambda name, x, *_: x.new_empty(x.shape),
)


@dataclass
class MixtureMatch(Match):
    """`root` is the experts' result."""

    layer_name: Any
    norm: norms.NormMatch
    router: tuple[Any, Any]  # its weight and its bias, unless the layer holds them
    summed: Node | None  # vLLM's call that adds the residual and normalises the sum

    kind = "mixture"

    @property
    def residual(self) -> Node | None:
        return self.summed and norms.residual_of(self.summed)

    def description(self) -> str:
        return "rms_norm + router + experts" + " + residual" * bool(self.summed)

    def operands(self) -> list[Any]:
        return [self.layer_name, *self.norm.operands(), *self.router, self.residual]

    def why_writes_forbid(self) -> str | None:
        return effects.CHANGED if effects.do_others_write(self.covered, self.summed or self.root) else None

    def build(self, editor: Editor) -> Node:
        return editor.call(_OPERATOR, *self.operands(), self.norm.eps)

    def commit(self, editor: Editor, result: Node) -> None:
        if self.summed:
            norms.norm_of_sum(self.summed, result)
        super().commit(editor, result)


def _check_settings(runner: Any, x: Tensor) -> None:
    """What one trial would not show, or could not be tried on one rank alone."""
    router, gate = runner.router, runner.gate
    if type(router) is not FusedTopKRouter:
        raise Left(f"{type(router).__name__} chooses the experts in its own way")
    if router.eplb_state or runner.moe_config.is_sequence_parallel or runner.moe_config.pcp_size > 1:
        raise Left("the tokens or the experts are spread over several GPUs")
    if gate is not None and (
        type(gate.quant_method) is not UnquantizedLinearMethod
        or {gate.weight.dtype, getattr(gate, "out_dtype", None) or x.dtype} != {x.dtype}
    ):
        raise Left("the router's weight or its logits have another dtype than the model")

    def arguments_for(tokens: int) -> Any:
        logits = torch.empty(tokens, router.global_num_experts, dtype=x.dtype, device="meta")
        return (logits,), _choice_of(router)

    preference.require_native(TOP_EXPERTS, arguments_for)


def _does_no_more(runner: Any, like: Tensor, config: Any) -> bool:
    """Runs the layer with its products replaced, so that a step that we do not know of shows."""
    generator, count = torch.Generator().manual_seed(0), runner.router.global_num_experts
    ranks = torch.rand(3, count, generator=generator, device="cpu").argsort()
    # Exact in 16 bits, so with no ties. They reach up to 8, since a cap would not change small ones.
    logits = ((ranks - count // 2) * 16 / power_of_two_at_least(count)).to(like.device, like.dtype)
    x, result = torch.randn(2, 3, like.shape[-1], generator=generator, device="cpu").to(logits)
    gate, router = runner.gate, copy.copy(runner.router)
    router.capture_fn = router._routing_replay_out = None
    routed: list[bool] = []

    def route(layer: Any, given: Tensor, bias: Any = None) -> Tensor:
        routed.append(torch.equal(given, x) and bias is gate.bias)
        return logits.clone()

    with (
        set_forward_context(None, config, len(x)),
        mock.patch.object(runner, "router", router),
        mock.patch.object(runner.routed_experts.quant_method, "apply", return_value=result.clone()) as apply,
        mock.patch.object(gate.quant_method, "apply", route) if gate else contextlib.nullcontext(),
    ):
        returned = runner._forward_impl(x.clone(), (x if gate else logits).clone(), None, None)
    given = apply.call_args.kwargs
    if routed != [True] * bool(gate) or experts.unknown_of(given):
        return False
    ours, theirs = [
        torch.zeros_like(logits, dtype=torch.float32).scatter_add_(1, ids.long(), shares.float())
        for shares, ids in (
            TOP_EXPERTS.reference(logits, *_choice_of(router)),
            (given["topk_weights"], given["topk_ids"]),
        )
    ]
    is_passed_on = torch.equal(given["x"], x) and torch.equal(returned, result)
    return is_passed_on and torch.allclose(ours, theirs, 1e-3, 1e-5)


def _router_at(logits: Any, normed: Node) -> tuple[Any, Any]:
    """The weight and bias of the bare 16-bit product that gives the logits."""
    product = product_at(before_reshapes(logits))
    if not product or product.format or product.transposed or product.adapter:
        raise Left("the router is no plain linear layer")
    if before_reshapes(product.x) is not normed:
        raise Left("the router and the experts have different inputs")
    return product.weight, product.bias


def _keeps_all(user: Node, node: Node) -> bool:
    is_view = (is_reshape(user) or cut_of(user)) and argument(user) is node
    return bool(is_view) and same_shape(value_of(user).shape, value_of(node).shape)


def find(node: Node, config: Any) -> MixtureMatch | None:
    """`node` is vLLM's operator. Raises Left if its experts are ours, but cannot be joined."""
    if not (given := arguments_of(node, MIXTURE) or arguments_of(node, MIXTURE_WITH_SHARED)):
        return None
    runner = calls.layer_named(given["layer_name"], config)
    if not experts.is_taken(runner.routed_experts):
        return None
    if not arguments_of(node, MIXTURE):
        raise Left("it has shared experts")
    if given["input_ids"] is not None or given["shared_experts_input"] is not None:
        raise Left("it reads more than its input and its logits")
    normed, x = before_reshapes(given["hidden_states"]), value_of(given["hidden_states"])
    if not (norm := norms.find(normed)):
        raise Left("its input is padded, or does not come from an RMSNorm of ours")
    if not all(same_shape(value_of(each).shape, x.shape) for each in (normed, node)):
        raise Left("its input or its result is reshaped")
    router = (None, None) if runner.gate else _router_at(given["router_logits"], normed)
    _check_settings(runner, x)
    if not _does_no_more(runner, x, config):
        raise Left("it does more than choose the experts with the largest logits, and run them")
    result = node
    while (user := sole_user(result)) and _keeps_all(user, result):
        result = user
    summed = norms.sum_after(result)
    is_ready = summed and norms.residual_of(summed) < result
    return MixtureMatch(result, given["layer_name"], norm, router, summed if is_ready else None)
