"""Takes out of vLLM's graph what would hide a pattern, and changes no value."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fused_vendor.patterns.editor import Editor, erase
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import (
    VALUE,
    is_reshape,
    is_tensor,
    same_shape,
    same_size,
    sole_user,
    value_of,
)

_SIZE_READERS = ("size", torch.ops.aten.sym_size.int)


def _substitute(node: Node, value: Any) -> None:
    for user in [*node.users]:
        if user.target is operator.getitem and user.args[0] is node and not user.all_input_nodes[1:]:
            _substitute(user, value[user.args[1]])
        else:
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs), lambda each: value if each is node else each
            )
    node.graph.erase_node(node)


def detach_sizes(graph: Graph) -> None:
    """Reading a tensor's size counts as a use of it. Each size is a number, or one of the graph's inputs."""
    symbols = [
        each for each in graph.find_nodes(op="placeholder") if type(each.meta.get(VALUE)) is torch.SymInt
    ]
    inputs = {each.meta[VALUE].node.expr: each for each in reversed(symbols)}
    for node in [
        each for each in graph.nodes if each.op.startswith("call_") and each.target in _SIZE_READERS
    ]:
        tensor, *dim = node.args
        if not is_tensor(tensor) or node.kwargs or node.all_input_nodes[1:]:
            continue
        shape: Any = value_of(tensor).shape
        sizes: Any = tuple(each if isinstance(each, int) else inputs.get(each.node.expr) for each in shape)
        if None not in sizes:
            _substitute(node, sizes[dim[0]] if dim else sizes)


def undo_flattening(product: Node) -> None:
    """From 0.36 on, a layer folds x into a matrix and unfolds its result. Our ops need neither."""
    folded, unfolded = product.all_input_nodes[0], sole_user(product)
    if not (unfolded and all(name_of(each) == "view" and is_reshape(each) for each in (folded, unfolded))):
        return
    x = argument(folded)
    *rows, width = value_of(x).shape
    keeps_rows = same_size(width, value_of(folded).shape[-1])
    if keeps_rows and same_shape(value_of(unfolded).shape, [*rows, value_of(product).shape[-1]]):
        unfolded.replace_all_uses_with(Editor(unfolded, product).call(product.target, x, *product.args[1:]))
        erase({unfolded, product})
