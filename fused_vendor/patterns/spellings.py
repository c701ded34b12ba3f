"""Reads a node as one known call, however the model spelled it.

`a + b`, `torch.add(a, b)`, `a.add(b)` and `a += b` are all "add". A call with an argument that is not listed
here, such as `alpha` or `out`, is not known, so no pattern can overlook that argument.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from fused_vendor.integrations import OPERATOR_SYNONYMS

_BINARY = ("input", "other")
_PARAMETERS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "matmul", "getitem", "type_as"), _BINARY),
    **dict.fromkeys(("neg", "square", "sqrt", "rsqrt", "reciprocal", "exp", "erf", "tanh"), ("input",)),
    **dict.fromkeys(("sigmoid", "float", "half", "bfloat16", "t"), ("input",)),
    **dict.fromkeys(("relu", "silu"), ("input", "inplace")),
    "gelu": ("input", "approximate"),
    "linear": ("input", "weight", "bias"),
    "addmm": ("input", "mat1", "mat2"),
    **dict.fromkeys(
        ("conv1d", "conv2d"), ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
    ),
    **dict.fromkeys(("view_as_complex", "view_as_real"), ("input",)),
    "setitem": ("input", "other", "value"),
    "layer_norm": ("input", "normalized_shape", "weight", "bias", "eps", "cudnn_enable"),
    "rms_norm": ("input", "normalized_shape", "weight", "eps"),
    "mean": ("input", "dim", "keepdim"),
    "var": ("input", "dim", "unbiased", "keepdim", "correction"),
    "softmax": ("input", "dim", "_stacklevel", "dtype"),
    "masked_fill": ("input", "mask", "value"),
    "dropout": ("input", "p", "training", "inplace"),
    "sdpa": ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"),
    "chunk": ("input", "chunks", "dim"),
    "split": ("input", "split_size", "dim"),
    "unbind": ("input", "dim"),
    "transpose": ("input", "dim0", "dim1"),
    "repeat_interleave": ("input", "repeats", "dim", "output_size"),
    "index_copy": ("input", "dim", "index", "source"),
    **dict.fromkeys(("floordiv", "ge"), _BINARY),
    **dict.fromkeys(("sort", "int", "empty_like", "zeros_like"), ("input",)),
    "clamp": ("input", "min", "max"),
    "sum": ("input", "dim"),
    "topk": ("input", "k", "dim", "largest", "sorted"),
    "arange": ("input", "device"),
    "histc": ("input", "bins", "min", "max"),
    "cumsum": ("input", "dim", "dtype"),
    "grouped_mm": ("input", "mat2", "offs", "bias", "out_dtype"),
    **dict.fromkeys(("cat", "stack"), ("input", "dim")),
}
RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous")
_ATTRIBUTES = ("T", "mT")
# What these do is read from their result's shape and dtype, so they may have any arguments.
_UNCHECKED = (*RESHAPES, "permute", "expand", "to", *_ATTRIBUTES)

_SYNONYMS = {
    "subtract": "sub",
    "multiply": "mul",
    **dict.fromkeys(("truediv", "divide", "true_divide"), "div"),
    **dict.fromkeys(("mm", "bmm"), "matmul"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    "split_with_sizes": "split",
    "_grouped_mm": "grouped_mm",
    "swapaxes": "transpose",
    "scaled_dot_product_attention": "sdpa",
}
_KEYWORD_SYNONYMS = {"keepdims": "keepdim", "axis": "dim", "exponent": "other", "tensors": "input"}
_ASSIGNMENTS = {
    f"i{name}": name
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
} | {"ilshift": "lshift", "irshift": "rshift"}
_NAMESPACES = (operator, torch, F, torch.Tensor, torch.linalg, torch.fft)


def spelling_of(node: Node) -> str | None:
    """The name under which torch or Python offers the call. None for anyone else's code."""
    target: Any = node.target
    if node.op == "call_method":
        return target.strip("_") if target.startswith("__") else target
    if node.op != "call_function":
        return None
    if str(target) in OPERATOR_SYNONYMS:
        return OPERATOR_SYNONYMS[str(target)]
    if target is getattr and node.args[1] in _ATTRIBUTES:
        return str(node.args[1])
    packet = getattr(target, "overloadpacket", target)
    if str(getattr(packet, "__module__", "")).endswith("ops.aten"):
        return packet.__name__
    name = getattr(target, "__name__", "")
    return name if any(getattr(each, name, None) is target for each in _NAMESPACES) else None


def _as_out_of_place(spelling: str) -> str:
    return _ASSIGNMENTS.get(spelling) or spelling.removesuffix("_")


def _arguments(node: Node, name: str) -> dict[str, Any]:
    parameters = _PARAMETERS.get(name, ("input",))
    keywords = {_KEYWORD_SYNONYMS.get(key, key): value for key, value in node.kwargs.items()}
    return dict(zip(parameters, node.args, strict=False)) | keywords


def name_of(node: Any) -> str | None:
    """None unless `node` is a known call. It may be in place."""
    if not isinstance(node, Node) or not (spelling := spelling_of(node)):
        return None
    name = _as_out_of_place(spelling)
    name = _SYNONYMS.get(name, name)
    if name in _UNCHECKED:
        return name
    parameters = _PARAMETERS.get(name, ())
    is_known = parameters and len(node.args) <= len(parameters) and {*_arguments(node, name)} <= {*parameters}
    return name if is_known else None


def argument(node: Node, key: str = "input", default: Any = None) -> Any:
    """Of a known call, whether it was given by position or by name."""
    return _arguments(node, name_of(node) or "").get(key, default)


def both_orders(node: Node) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """The operands of a sum or a product."""
    first, second = argument(node), argument(node, "other")
    return (first, second), (second, first)


def other_operand(node: Node, known: Node) -> Any:
    """None if `known` is no operand itself, as in `(known,) + outputs`."""
    return next((second for first, second in both_orders(node) if first is known), None)
