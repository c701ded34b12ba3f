"""How a graph brings each token together with the experts that it chose.

A *pair* is a token with one of its choices. The rows of an expert layer are pairs, in the order of their
tokens or sorted by expert. Each function gives None or False unless the calls are exactly what it names.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.patterns import effects
from fused_vendor.patterns.editor import our_op
from fused_vendor.patterns.spellings import argument, name_of, spelling_of
from fused_vendor.patterns.values import (
    VALUE,
    before_reshapes,
    is_tensor,
    same_shape,
    same_size,
    value_of,
)

# For our routers: the argument, and the dimension of it, that has the number of experts.
_EXPERTS_AT = {"_top_experts": (0, -1), "_rms_router": (2, 0)}


def rows_taken(node: Any) -> tuple[Node, Node] | None:
    """The table and the indices of `table[indices]`."""
    if name_of(node) != "getitem" or not all(map(is_tensor, node.args)):
        return None
    indices = value_of(node.args[1])
    return node.args if indices.dim() == 1 and indices.dtype in (torch.int32, torch.int64) else None


def part_of(node: Any, call: str, index: int) -> Node | None:
    is_part = name_of(node) == "getitem" and argument(node, "other") == index
    return argument(node) if is_part and name_of(argument(node)) == call else None


def is_in_range(ids: Node, experts: Any) -> bool:
    """Whether each of them is the number of an expert."""
    source = before_reshapes(ids)
    if name_of(source) == "clamp":
        fits = same_shape([_size(argument(source, key)) for key in ("min", "max")], [0, experts - 1])
    elif (best := part_of(source, "topk", 1)) and isinstance(dim := argument(best, "dim", -1), int):
        fits = same_size(value_of(argument(best)).shape[dim], experts)
    elif (router := source.all_input_nodes[:1]) and our_op(router[0]) in _EXPERTS_AT:
        operand, dim = _EXPERTS_AT[str(our_op(router[0]))]
        count = value_of(router[0].args[operand]).shape[dim]  # type: ignore[arg-type]
        fits = value_of(source).dtype == torch.int64 and same_size(count, experts)
    else:
        return False
    return fits and not effects.is_ever_overwritten([ids])


def before_idle_check(node: Node) -> Node | None:
    """The ids that `node` clamps, or looks up in an `arange`, if that can change none of them."""
    if name_of(node) == "clamp" and argument(node, "min") == 0:
        ids, count = argument(node), _size(argument(node, "max")) + 1
    elif name_of(node) == "getitem" and name_of(numbers := argument(node)) == "arange":
        ids, count = argument(node, "other"), -1 if len(numbers.users) > 1 else _size(argument(numbers))
    else:
        return None
    return ids if is_tensor(ids) and is_in_range(ids, count) else None


@dataclass(frozen=True)
class Sorting:
    sort: Node
    order: Node  # for each sorted row, its pair

    @classmethod
    def giving(cls, order: Any) -> "Sorting | None":
        sort = part_of(order, "sort", 1)
        return cls(sort, order) if sort and value_of(order).dim() == 1 else None

    @property
    def ids(self) -> Node:
        return argument(self.sort)

    def _reads_sorted_ids(self, reader: Node) -> bool:
        ids = argument(reader)
        if name_of(ids) in ("float", "int"):
            ids = argument(ids)
        return part_of(ids, "sort", 0) is self.sort

    def ends_groups_at(self, offsets: Any, experts: Any) -> bool:
        """Whether `offsets` holds the row at which each expert's pairs end."""
        if name_of(offsets) != "cumsum" or name_of(counts := argument(offsets)) != "histc":
            return False
        bins = [argument(counts, key) for key in ("bins", "min", "max")]
        has_a_bin_each = same_shape([*map(_size, bins)], [experts, 0, experts - 1])
        return has_a_bin_each and self._reads_sorted_ids(counts)

    def has_no_expert_at(self, mask: Any, experts: Any) -> bool:
        """Whether `mask` is a column that marks the rows whose id is too large."""
        test = before_reshapes(mask)
        if name_of(test) != "ge" or not same_shape(value_of(mask).shape, (*value_of(self.order).shape, 1)):
            return False
        return same_size(_size(argument(test, "other")), experts) and self._reads_sorted_ids(test)

    def gives_tokens(self, indices: Node, choices: Any) -> bool:
        is_quotient = name_of(indices) == "floordiv" and argument(indices) is self.order
        return is_quotient and same_size(_size(argument(indices, "other")), choices)


def _size(given: Any) -> Any:
    """-1 unless it is a whole number."""
    value = given.meta.get(VALUE) if isinstance(given, Node) else given
    return value if isinstance(value, (int, torch.SymInt)) else -1


def _inverted(inverse: Node, reader: Node) -> tuple[Any, Node] | None:
    """`order` and the call, if `inverse[order] = arange(n)` is all that fills it."""
    fills = [each for each in inverse.users if each is not reader]
    if name_of(inverse) != "empty_like" or len(fills) != 1 or spelling_of(fill := fills[0]) != "setitem":
        return None
    target, order, counting = fill.args
    if not (target is inverse and fill < reader and name_of(counting) == "arange" and is_tensor(order)):
        return None
    is_whole = all(same_shape(value_of(each).shape, value_of(inverse).shape) for each in (order, counting))  # type: ignore[arg-type]
    return (order, fill) if is_whole and len(counting.users) == 1 else None  # type: ignore[union-attr]


def unsorted_from(node: Node) -> tuple[Node, Sorting, list[Node]] | None:
    """If it puts sorted rows back in order: those, the sorting, and the calls that serve only that."""
    if (taken := rows_taken(node)) and (inverted := _inverted(taken[1], node)):
        rows, order, helpers = taken[0], inverted[0], [inverted[1]]
    elif name_of(node) == "index_copy" and argument(node, "dim") == 0:
        if name_of(argument(node)) not in ("empty_like", "zeros_like"):
            return None
        rows, order, helpers = argument(node, "source"), argument(node, "index"), []
    else:
        return None
    if not (is_tensor(rows) and (sorting := Sorting.giving(order))):
        return None
    return (rows, sorting, helpers) if same_shape(value_of(rows).shape, value_of(node).shape) else None
