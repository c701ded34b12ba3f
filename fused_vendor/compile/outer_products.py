"""Turns a column times a row, as in a rotary embedding's angles, into a multiplication.

Inductor would call cuBLAS for it, between two kernels of its own. This way it makes one kernel of all three.
"""

import operator

import torch
from torch.fx import Graph

from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.effects import is_in_place
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import is_tensor, same_size, value_of


def multiply_elementwise(graph: Graph) -> None:
    for node in [*graph.nodes]:
        if name_of(node) != "matmul" or is_in_place(node):
            continue
        left_node, right_node = argument(node), argument(node, "other")
        if not (is_tensor(left_node) and is_tensor(right_node)):
            continue
        result, left, right = map(value_of, (node, left_node, right_node))
        is_outer = left.dim() > 1 and right.dim() > 1 and same_size(left.shape[-1], 1)
        # Autocast would round the operands of a matmul, and not those of a multiplication.
        is_wide = left.dtype == right.dtype == result.dtype == torch.float32
        if is_outer and is_wide and result.is_contiguous() and not result.requires_grad:
            editor = Editor(node)
            terms = editor.call(operator.mul, left_node, right_node)
            # A matmul's sum starts from 0, so it never gives -0. Inductor may drop an added 0.
            total = editor.call("masked_fill", terms, editor.call(operator.eq, terms, 0), 0.0)
            editor.replace(editor.call("clone", total, memory_format=torch.contiguous_format), [node])
