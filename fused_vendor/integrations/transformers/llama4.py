"""Runs Llama 4's expert layer on `moe`. Its own code gives every expert every token, most of them times 0."""

from typing import Any

import torch
from torch import Tensor, nn

from fused_vendor.core.checks import DTYPES
from fused_vendor.integrations.calls import can_multiply
from fused_vendor.integrations.stand_ins import EXPONENTS, StandIn, exact_products, made_up, made_up_stack
from fused_vendor.integrations.transformers import gates
from fused_vendor.integrations.verdicts import Facts, Left, verdict
from fused_vendor.ops.moe import moe

SIZE = 32  # of a stand-in's features, and of its hidden ones


def weighs_inputs(cls: type) -> bool:
    """Whether it is that layer, which holds the router, the experts and a shared expert."""
    return cls.__name__ == "Llama4TextMoe"


def _check(facts: Facts) -> str:
    """The layer's own router runs too, since `moe` must be given all of its scores that are not 0."""
    real: Any = StandIn(facts)
    gate_up, down, top_k = real.experts.gate_up_proj, real.experts.down_proj, real.top_k
    if not all(type(each) is Tensor and each.dtype in DTYPES for each in (gate_up, down)):
        raise Left("its experts are quantised or sharded")
    count, inner, width = down.shape
    if gate_up.shape != (count, width, 2 * inner) or gate_up.dtype != down.dtype:
        raise Left("its experts' two weights do not match")
    stacks = [made_up_stack(count, rows, SIZE, torch.float64) / 64 for rows in (2 * SIZE, SIZE)]
    given = {".experts.gate_up_proj": stacks[0].mT, ".experts.down_proj": stacks[1].mT}
    given |= {".router.weight": made_up(count, SIZE, seed=5) / 64}
    x = made_up(4 * len(EXPONENTS), SIZE, seed=2) * 2.0 ** torch.tensor(EXPONENTS).double().repeat(4)[:, None]

    def run(shared_expert: Any) -> Any:
        layer = StandIn(facts, given | {".shared_expert": shared_expert}, {width: SIZE, inner: SIZE})
        with exact_products():
            return *layer.forward(x.clone().view(2, -1, SIZE)), *layer.router(x)

    routed, logits, scores, own_logits = run(torch.zeros_like)
    if not (torch.equal(logits, own_logits) and torch.equal(run(torch.neg)[0], routed - x)):
        raise Left("it does more than add its shared expert, and return its router's logits")
    weights, ids = scores.topk(top_k)
    return gates.gate_that_gives(routed, [gates.USUAL], x, stacks, (), ids, weights, on_input=True)


def why_not_llama4(module: nn.Module) -> str | None:
    return verdict(_check, module)[0] or None


def options_of_llama4(module: nn.Module) -> dict[str, Any]:
    return gates.options_of(verdict(_check, module)[1])


def run_llama4(module: Any, x: Any) -> tuple[Tensor, Tensor] | None:
    reason, gate, values = verdict(_check, module)
    if reason:
        return None
    gate_up, down = values[".experts.gate_up_proj"].mT, values[".experts.down_proj"].mT
    is_autocast = torch.is_autocast_enabled("cuda" if down.is_cuda else "cpu")
    if not (can_multiply(x, down, down.shape[1]) and (x.dtype == down.dtype or is_autocast)):
        return None
    rows = x.reshape(-1, down.shape[1])
    scores, logits = module.router(rows)
    weights, ids = scores.topk(values[".top_k"])
    routed = moe(rows, gate_up, down, ids, weights, weights_on_input=True, **gates.options_of(gate))
    return module.shared_expert(rows).add_(routed), logits
