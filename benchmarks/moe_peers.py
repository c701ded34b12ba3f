"""transformers' own expert layers, as peers of `moe`."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from fused_vendor.core.activations import activate
from fused_vendor.core.device import facts_of
from fused_vendor.core.op import Op

from .peers import Function, Unavailable, installed_module

# batched_mm copies an expert's weights for each token that chose it.
MOST_COPIED_BYTES = 2**34


@dataclass
class _Experts:
    """What transformers' functions read from their module. torch.compile cannot make a SimpleNamespace."""

    gate_up_proj: torch.Tensor
    down_proj: torch.Tensor
    num_experts: int
    activation: str | None

    def _apply_gate(self, both: torch.Tensor) -> torch.Tensor:
        gate, up = both.chunk(2, -1)
        return activate(gate, self.activation) * up


def _with_usual_settings(library: Any) -> type[_Experts]:
    """Each release reads more of them, so they are taken from what its own decorator gives a layer."""

    @library.use_experts_implementation
    class Usual:
        def __init__(self, config: None) -> None: ...

        def forward(self) -> None: ...

    return type("Experts", (_Experts,), {**vars(Usual(None))})


def experts_of(name: str, op: Op[Any], *arguments: Any) -> Function:
    x, gate_up, down, ids = arguments[:4]
    if name == "batched_mm" and ids.numel() * (gate_up[0].nbytes + down[0].nbytes) > MOST_COPIED_BYTES:
        raise Unavailable(f"it would copy more than {MOST_COPIED_BYTES >> 30} GiB of weights")
    is_one_kernel = x.dtype == torch.bfloat16 and facts_of(x.device).capability[0] in (9, 10)
    if name == "grouped_mm" and x.is_cuda and not is_one_kernel:
        raise Unavailable("a graph can capture it only in bfloat16, on sm_90 or sm_100")
    library = installed_module("transformers.integrations.moe")
    forward, experts = library.ALL_EXPERTS_FUNCTIONS[name], _with_usual_settings(library)

    def run(x: Any, gate_up: Any, down: Any, ids: Any, weights: Any, _: None, activation: Any) -> Any:
        return forward(experts(gate_up, down, len(down), activation), x, ids, weights)

    return run


def compiled_experts_of(name: str, op: Op[Any], *arguments: Any) -> Function:
    return torch.compile(experts_of(name, op, *arguments), dynamic=False, fullgraph=True)


FINDERS = {
    f"{name}{suffix}": functools.partial(finder, name)
    for name in ("grouped_mm", "batched_mm")
    for suffix, finder in (("", experts_of), (" compiled", compiled_experts_of))
}
