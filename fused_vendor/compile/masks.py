"""Has Inductor compute a mask once, however many layers read it.

Left to itself, it computes a cheap mask anew for each of our calls. That is a launch in every layer, and one
that breaks the chain of dependent launches around it.
"""

from torch.fx import Graph, Node

from fused_vendor.ops.attention import ATTENTION
from fused_vendor.ops.shared_mask import SUMMARIZED_ATTENTION
from fused_vendor.patterns import effects
from fused_vendor.patterns.editor import Editor, our_op
from fused_vendor.patterns.replay import effect_of
from fused_vendor.patterns.values import VALUE, is_tensor, value_of

_MASK_AT = {op.name: op.tensor_names.index("mask") for op in (ATTENTION, SUMMARIZED_ATTENTION)}


def _before_views(node: Node) -> Node:
    while effect_of(node).aliases == (0,) and is_tensor(node.all_input_nodes[0]):
        node = node.all_input_nodes[0]
    return node


def keep_in_memory(graph: Graph) -> None:
    masks = [node.args[_MASK_AT[name]] for node in graph.nodes if (name := our_op(node)) in _MASK_AT]
    sources = [_before_views(each) for each in masks if is_tensor(each)]  # type: ignore[arg-type]
    for source in dict.fromkeys(each for each in sources if sources.count(each) > 1):
        value = value_of(source)
        is_new = not (effect_of(source).aliases or effects.is_ever_overwritten([source]))
        if value.requires_grad or not (is_new and value.is_contiguous()):
            continue
        # This view changes nothing, but Inductor must store what it is taken of.
        users, editor = [each for each in source.users if each.op != "output"], Editor(source, source.next)
        stored = editor.call("as_strided", source, editor.call("size", source), editor.call("stride", source))
        stored.meta[VALUE] = value
        for user in users:
            user.replace_input_with(source, stored)
