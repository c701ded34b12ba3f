"""Reads the calls of vLLM's operators in a traced graph, and defines ours that name a layer as they do."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from vllm.model_executor.layers.attention.attention import unified_kv_cache_update

from fused_vendor.core.torch_private import schema_of
from fused_vendor.patterns.editor import our_op
from fused_vendor.patterns.values import VALUE

ATTENTION, CACHE_WRITE = "vllm.unified_attention_with_output", "vllm.unified_kv_cache_update"
MIXTURE, MIXTURE_WITH_SHARED = "vllm.moe_forward", "vllm.moe_forward_shared"
NAMESPACE = "fused_vendor_vllm"


def is_ours(node: Any) -> bool:
    """One of our ops, or an operator that runs them for a named layer."""
    return bool(our_op(node)) or getattr(getattr(node, "target", None), "namespace", None) == NAMESPACE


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


def layer_named(name: Any, config: Any) -> Any:
    """`name` is an argument of one of vLLM's operators: a string, or a node whose value wraps one."""
    if isinstance(name, Node):
        name = getattr(name.meta[VALUE], "real_obj", name.meta[VALUE]).value
    return config.compilation_config.static_forward_context[name]


def define_for_layer(
    name: str, parameters: Sequence[str], real: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    """An operator that takes a layer's name first. vLLM's type for that lets layers share compiled code."""
    of_theirs = torch.library.infer_schema(unified_kv_cache_update, mutates_args=())
    (kind,) = re.findall(r"(\S+) layer_name", of_theirs)
    name = name.lstrip("_")
    schema = f"({', '.join([f'{kind} layer_name', *parameters])}) -> Tensor"
    torch.library.define(f"{NAMESPACE}::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(f"{NAMESPACE}::{name}", "default", real)
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake)
    return getattr(getattr(torch.ops, NAMESPACE), name).default
