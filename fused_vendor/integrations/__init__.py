"""All that knows another library's classes. None of those libraries is imported before its layer is met.

Experts: `holds_experts(module)` says whether it is a stack of them, `why_not_experts(module)` why `moe`
cannot stand in for it, and `options_of_experts(module)` which options `moe` would get.
`run_experts(module, x, ids, weights)` computes it. Llama 4's layer, which `weighs_inputs`, has its own two.

Quantised linear layers: `takes_quantized_linear(module)` says whether `linear` can stand in for it, and
`run_quantized_linear(module, x)` computes it. `read_weight(weight)` is for a weight that is met on its own.

A `run_` function returns None if the layer's own `forward` must be called. It notices every change of the
layer that could matter, and torch.compile traces it to one op. verdicts.py says how.

Any other module: `why_opaque(module)` says why nothing in it may be touched, its children included.
"""

from fused_vendor.integrations.linears import run_quantized_linear, takes_quantized_linear
from fused_vendor.integrations.obstacles import has_accelerates_hook, why_opaque
from fused_vendor.integrations.torchao import read_weight
from fused_vendor.integrations.transformers import OPERATOR_SYNONYMS, stores_transposed
from fused_vendor.integrations.transformers.experts import (
    holds_experts,
    options_of_experts,
    packed_stacks,
    run_experts,
    why_not_experts,
)
from fused_vendor.integrations.transformers.llama4 import run_llama4, weighs_inputs, why_not_llama4

__all__ = [
    "OPERATOR_SYNONYMS",
    "has_accelerates_hook",
    "holds_experts",
    "options_of_experts",
    "packed_stacks",
    "read_weight",
    "run_experts",
    "run_llama4",
    "run_quantized_linear",
    "stores_transposed",
    "takes_quantized_linear",
    "weighs_inputs",
    "why_not_experts",
    "why_not_llama4",
    "why_opaque",
]
