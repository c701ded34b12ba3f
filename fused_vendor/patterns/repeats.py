"""Values that a graph computes more than once, such as a mask or a table that each layer makes for itself."""

from typing import Any

from torch.fx import Node, map_arg

from fused_vendor.patterns import effects
from fused_vendor.patterns.replay import effect_of
from fused_vendor.patterns.spellings import spelling_of

# No mask or table takes more calls than this, and a layer's activations soon do.
_MOST_CALLS = 64


def _skeleton(node: Node) -> Any:
    """The call without its nodes. As text, 1 differs from 1.0, from True and from the second input."""
    arguments = map_arg((node.args, node.kwargs), lambda each: f"<input {node.all_input_nodes.index(each)}>")
    return node.op, node.target, repr(arguments)


def _is_pure(node: Node) -> bool:
    effect = effect_of(node)
    return bool(spelling_of(node)) and not (effect.writes or effect.is_needed or effect.is_random)


def _same_calls(first: Node, second: Node) -> set[tuple[Node, Node]] | None:
    """If the same calls make both from the same values: each pair of those calls, and of those values."""
    seen, waiting = set[tuple[Node, Node]](), [(first, second)]
    while waiting:
        one, other = pair = waiting.pop()
        if pair not in seen and one is not other:
            if len(seen) > _MOST_CALLS or not (_is_pure(one) and _skeleton(one) == _skeleton(other)):
                return None
            waiting += zip(one.all_input_nodes, other.all_input_nodes, strict=True)
        seen.add(pair)
    return seen


def stands_for(first: Node, second: Node, read_at: Node, needed_at: Node) -> bool:
    """Whether `first` holds at `read_at`, and from then on, what `second` holds at the later `needed_at`."""
    if (pairs := _same_calls(first, second)) is None:
        return False
    start = min([read_at, *[min(one, other) for one, other in pairs if one is not other]])
    return effects.stay_unchanged([each for pair in pairs for each in pair], start, needed_at)
