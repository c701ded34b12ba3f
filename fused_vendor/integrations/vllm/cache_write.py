"""Moves vLLM's write into its paged cache into our q/k/v launch.

A layer's cache and slots are no inputs of the graph: vLLM's operators look them up by the layer's name. So
each of our ops gets an operator that does the same, and that returns q. Attention needs q, which keeps it
after the write. vLLM keeps the slots at one address, and pads them with -1, so CUDA graphs may hold the call.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils import torch_utils

from fused_vendor.build import loader
from fused_vendor.core.torch_private import is_stream_capturing
from fused_vendor.integrations.vllm import attention, calls, preference
from fused_vendor.integrations.vllm.calls import ATTENTION, CACHE_WRITE, arguments_of
from fused_vendor.ops.after_norm import after_norm
from fused_vendor.ops.qkv import CACHE, QKV_LINEAR
from fused_vendor.ops.qkv_pages import QKV_LINEAR_INTO_PAGES
from fused_vendor.patterns.editor import Editor, erase, our_op
from fused_vendor.patterns.values import is_reshape, sole_user, value_of
from fused_vendor.runtime import plan_cache


def _stand_in_pages(layer: Any, x: Tensor) -> Tensor:
    return x.new_empty(1, layer.num_kv_heads, 16, 2 * layer.head_size)


def _with_cache(op: Any, arguments: Any, pages: Tensor, slots: Tensor) -> tuple[Any, Any]:
    """The op's tensors and options, from those of the op that writes no cache."""
    at, count = op.tensor_names.index(CACHE[0]), len(op.tensor_names) - len(CACHE)
    cache = *pages.chunk(2, -1), slots.view(*arguments[0].shape[:-1], 1)
    return (*arguments[:at], *cache, *arguments[at:count]), (*arguments[count:],)


def _define(op: Any) -> Any:
    def real(name: Any, *arguments: Any) -> Tensor:
        _, layer, pages, slots = get_attention_context(torch_utils._resolve_layer_name(name))
        x, tokens = arguments[0], arguments[0].shape[:-1].numel()
        if (slots is None or len(slots) != tokens) and x.is_cuda and is_stream_capturing():
            raise RuntimeError("fused_vendor needs a slot in the KV cache for each token of a CUDA graph")
        if slots is None:  # vLLM is measuring its memory, and has no cache yet
            pages, slots = _stand_in_pages(layer, x), torch.empty(0, dtype=torch.int64, device=x.device)
        if len(slots) != tokens:
            slots = torch.nn.functional.pad(slots, (0, tokens - len(slots)), value=-1)
        (tensors, options), binding = _with_cache(op, arguments, pages, slots), loader.loaded_binding
        packed = binding.pack(tensors) if binding else None  # quicker than reading the layouts in Python
        return plan_cache.run(op, tensors, options, "auto", None, None, packed)

    def fake(name: Any, x: Tensor, q_weight: Tensor, *_: Any) -> Tensor:
        return x.new_empty(*x.shape[:-1], q_weight.shape[0])

    tensors = [f"Tensor? {name}" for name in op.tensor_names if name not in CACHE]
    return calls.define_for_layer(op.name, [*tensors, *op.option_schema], real, fake)


# By the name of each op that writes no cache: its twin that does, and the operator for that.
_TWINS = {
    plain.name: (paged, _define(paged))
    for pair in dict(zip(QKV_LINEAR.forms(), QKV_LINEAR_INTO_PAGES.forms(), strict=True)).items()
    for plain, paged in (pair, map(after_norm, pair))
}


def _heads_of(node: Node) -> list[Node] | None:
    """q, k and v as `QkvMatch` leaves them."""
    parts: list[Any] = [each for each in node.users if each.target is operator.getitem]
    parts.sort(key=lambda each: each.args[1])
    heads = [each for each in map(sole_user, parts) if each and is_reshape(each)]
    return heads if len(heads) == len(node.users) == 3 else None


def _require_native(node: Node, op: Any, layer: Any) -> None:
    """A folded norm chooses for itself, so only the product is asked."""
    arguments = node.args[:-2]
    if product := getattr(op, "product", None):
        count = len(product.tensor_names) - len(CACHE)
        op, arguments = product, (*arguments[:count], *arguments[count + 1 : -2])

    def arguments_for(tokens: int) -> Any:
        given = [preference.on_meta(each, tokens) for each in arguments]
        slots = torch.empty(given[0].shape[:-1], dtype=torch.int64, device="meta")
        return _with_cache(op, given, _stand_in_pages(layer, given[0]), slots)

    preference.require_native(op, arguments_for)


def join(node: Node, config: Any) -> bool:
    """Whether `node` is a q/k/v launch that now writes the cache. Raises Left if it is one but does not."""
    if our_op(node) not in _TWINS or not (heads := _heads_of(node)):
        return False
    users = sorted({user for each in heads for user in each.users})
    if len(users) != 2 or not (written := arguments_of(users[0], CACHE_WRITE)):
        return False  # as in a layer that shares another's cache
    (write, attend), read = users, arguments_of(users[1], ATTENTION)
    if [read.get(name) for name in ("query", "key", "value")] != heads or [*write.users] not in (
        [],
        [attend],
    ):
        return False
    layer = calls.layer_named(written["layer_name"], config)
    if [written["key"], written["value"]] != heads[1:] or layer is not calls.layer_named(
        read["layer_name"], config
    ):
        return False
    op, target = _TWINS[str(our_op(node))]
    attention.check_plain(layer, value_of(heads[1]).dtype)
    _require_native(node, op, layer)
    editor = Editor(heads[0], write)
    rows = editor.call(target, written["layer_name"], *node.args[:-2])
    q = editor.call("view", rows, -1, *value_of(heads[0]).shape[1:])
    for each in heads:  # this attention reads its keys and values from the cache alone
        attend.replace_input_with(each, q)
    attend.args, attend.kwargs = torch.fx.map_arg(
        (attend.args, attend.kwargs), lambda each: None if each is write else each
    )
    erase({write, *heads, *node.users, node})
    return True
