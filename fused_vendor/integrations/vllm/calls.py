"""Reads the calls of vLLM's own operators in a traced graph."""

from typing import Any

from torch.fx import Node

from fused_vendor.core.torch_private import schema_of


def arguments_of(node: Any, name: str) -> dict[str, Any]:
    """By their names, if `node` calls an operator such as "vllm_ir.rms_norm". Otherwise it is empty."""
    target = node.target if isinstance(node, Node) and node.op == "call_function" else None
    if str(getattr(target, "overloadpacket", target)) != name:
        return {}
    parameters = schema_of(getattr(target, "default", target)).arguments
    given = dict(zip([each.name for each in parameters], node.args, strict=False)) | node.kwargs
    return {each.name: given.get(each.name, each.default_value) for each in parameters}


def whole_norm_at(node: Any, name: str = "vllm_ir.rms_norm") -> dict[str, Any]:
    """The arguments of an RMSNorm that sums over its whole row."""
    given = arguments_of(node, name)
    is_whole = given and given["variance_size"] is None and isinstance(given["epsilon"], float)
    return given if is_whole else {}
