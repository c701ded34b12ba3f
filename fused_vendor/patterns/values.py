"""What is known about a node's value. Dynamo leaves a fake tensor on it: a shape and a dtype, but no data.

Sizes may be symbols. They count as equal only if they always are, so matching does not narrow the shapes that
a compiled graph serves.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from fused_vendor.core.torch_private import FakeTensor, tree_leaves
from fused_vendor.patterns.spellings import RESHAPES, argument, name_of

VALUE = "example_value"
CASTS = ("to", "float", "half", "bfloat16", "type_as")


def is_tensor(node: Any) -> bool:
    """A plain one. A subclass, such as a quantised or sharded weight, has its own idea of each call."""
    value = node.meta.get(VALUE) if isinstance(node, Node) else None
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def value_of(node: Node) -> Tensor:
    return node.meta[VALUE]


def tensors_of(node: Node) -> list[Tensor]:
    """Those in its value, which may be a tuple."""
    value = node.meta.get(VALUE)
    if isinstance(value, Tensor):
        return [value]
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def number_of(node: Any) -> float | None:
    """A constant."""
    return node if isinstance(node, (int, float)) and not isinstance(node, bool) else None


def is_setting(node: Any) -> bool:
    """A constant, or a float that Dynamo has made an input, as it does with all under `dynamic=True`."""
    value = node.meta.get(VALUE) if isinstance(node, Node) else node
    return number_of(value) is not None or (isinstance(value, torch.SymFloat) and value.node.has_hint())


def traced(setting: Any) -> float:
    """What it was in the call that was traced."""
    value = setting.meta[VALUE] if isinstance(setting, Node) else setting
    return value.node.hint if isinstance(value, torch.SymFloat) else value


def fixed(setting: Any) -> float:
    """Ties the compiled graph to this value. It is for what stays the same, such as an epsilon."""
    return float(guard_scalar(setting.meta[VALUE] if isinstance(setting, Node) else setting))


def hint_of(size: Any) -> int:
    """What a size was in the call that was traced. One that depends on data counts as 0."""
    return size if isinstance(size, int) else size.node.hint or 0


def as_traced(node: Node) -> Tensor:
    """A tensor with no data, and with the sizes and strides that its value had in the traced call."""
    value = value_of(node)
    shape, strides = [[*map(hint_of, each)] for each in (value.shape, value.stride())]
    return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")


def same_size(first: Any, second: Any) -> bool:
    return statically_known_true(first == second)


def tied(first: Any, second: Any) -> bool:
    """Ties the graph to two sizes being equal, if they are now. Keys and values come with a symbol each."""
    return same_size(first, second) or (0 < hint_of(first) == hint_of(second) and bool(first == second))


def same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(same_size, first, second))


def broadcasts(shape: Sequence[Any], to: Sequence[Any]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(same_size(size, 1) or same_size(size, full) for size, full in pairs)


def is_vector(shape: Sequence[Any], width: Any) -> bool:
    """[width], or that with leading dimensions of size 1."""
    return same_shape(shape, [*[1] * (len(shape) - 1), width])


def is_last_dim(dim: Any, node: Node) -> bool:
    dim = dim[0] if isinstance(dim, (tuple, list)) and len(dim) == 1 else dim
    return isinstance(dim, int) and dim in (-1, value_of(node).dim() - 1)


def _maps_one_tensor(node: Any) -> bool:
    if not (is_tensor(node) and name_of(node) and is_tensor(argument(node))):
        return False
    return value_of(node).device == value_of(argument(node)).device


def is_cast(node: Any) -> bool:
    return name_of(node) in CASTS and _maps_one_tensor(node) and value_of(node).is_floating_point()


def _keeps_dtype(node: Node) -> bool:
    return _maps_one_tensor(node) and value_of(node).dtype == value_of(argument(node)).dtype


def is_widening(node: Any) -> bool:
    return is_cast(node) and value_of(node).dtype == torch.float32 and value_of(argument(node)).itemsize == 2


def indices_of(node: Node) -> tuple[Any, ...]:
    index = argument(node, "other")
    return index if isinstance(index, tuple) else (index,)


def is_whole(index: Any) -> bool:
    return index is Ellipsis or (isinstance(index, slice) and index in (slice(None), slice(0, None)))


def _takes_every_element(indexed: Node) -> bool:
    indices = indices_of(indexed)
    if all(each is None or is_whole(each) for each in indices):
        return True
    has_constant_bounds = indexed.all_input_nodes == [argument(indexed)]
    are_ranges = has_constant_bounds and all(each is Ellipsis or isinstance(each, slice) for each in indices)
    return are_ranges and same_shape(value_of(indexed).shape, value_of(argument(indexed)).shape)


def is_reshape(node: Any) -> bool:
    """Whether it has its input's elements, in the same order."""
    name = name_of(node)
    if name == "getitem":
        return _keeps_dtype(node) and _takes_every_element(node)
    if name == "dropout":
        is_off = argument(node, "training", True) is False or number_of(argument(node, "p")) == 0
        return is_off and _keeps_dtype(node)
    return name in (*RESHAPES, *CASTS) and _keeps_dtype(node)


def is_identity(node: Any) -> bool:
    return is_reshape(node) and same_shape(value_of(node).shape, value_of(argument(node)).shape)


def order_of(node: Any) -> list[int] | None:
    """As `permute` takes it, for any call that only reorders dimensions."""
    name = name_of(node)
    if name not in ("permute", "transpose", "t", "T", "mT") or not _keeps_dtype(node):
        return None
    order = list(range(value_of(node).dim()))
    if name in ("t", "T"):
        return order[::-1]
    if name == "mT":
        return [*order[:-2], *order[-2:][::-1]]
    if name == "permute":
        given = node.kwargs.get("dims", node.args[1] if len(node.args) == 2 else node.args[1:])
        is_static = isinstance(given, (tuple, list)) and all(isinstance(each, int) for each in given)
        return [order[each] for each in given] if is_static else None
    first, second = argument(node, "dim0"), argument(node, "dim1")
    if not (order and isinstance(first, int) and isinstance(second, int)):
        return None
    order[first], order[second] = order[second], order[first]
    return order


def source_of(node: Any) -> Any:
    """Looks back through the calls that change nothing.

    Some of them copy, so the two may differ after a write. A match must therefore name the source as its
    operand: the calls on the way are then among those that it covers, and are checked.
    """
    while is_identity(node):
        node = argument(node)
    return node


def exact_source_of(node: Any) -> Any:
    """Also looks back through casts to fp32, which change no value."""
    while is_identity(node) or is_widening(node):
        node = argument(node)
    return node


def before_reshapes(node: Any) -> Any:
    while is_reshape(node):
        node = argument(node)
    return node


def lineage(node: Node, step: Callable[[Node], bool]) -> list[Node]:
    """The node, and what it was before each such step."""
    return [node, *lineage(argument(node), step)] if step(node) else [node]


def common_source(nodes: Sequence[Node], step: Callable[[Node], bool] = is_identity) -> Node | None:
    """The nearest one from which all were made by such steps."""
    first, *others = [lineage(each, step) for each in nodes]
    return next((each for each in first if all(each in other for other in others)), None)


def sole_user(node: Node) -> Node | None:
    """`a.type_as(node)` does not count, since it reads no element of `node`."""
    users = [each for each in node.users if reads_elements(each, node)]
    return users[0] if len(users) == 1 else None


def reads_elements(user: Node, node: Node) -> bool:
    return name_of(user) not in CASTS or argument(user) is node
