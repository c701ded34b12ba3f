"""What a graph does between one packed product and its attention: it splits, norms and turns the heads.

Models spell this in many ways. So the calls are only held to a short list, which moves values, adds them,
multiplies them and takes RMSNorms, and are then run on random values. Two such formulas that agree there
agree everywhere: the list has no branch, no bound and no constant but the norms' epsilon, which is read.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from vllm import ir

from fused_vendor.integrations.vllm.calls import arguments_of, whole_norm_at
from fused_vendor.patterns import effects, replay
from fused_vendor.patterns.products import cut_of
from fused_vendor.patterns.spellings import argument, both_orders, name_of
from fused_vendor.patterns.values import (
    VALUE,
    is_cast,
    is_last_dim,
    is_reshape,
    is_tensor,
    order_of,
    tensors_of,
)

ROTARY = "vllm_ir.rotary_embedding"  # from 0.36 on
_TOKENS = 7


def _is_part(node: Node) -> bool:
    return node.target is operator.getitem and not is_tensor(node.args[0]) and isinstance(node.args[1], int)


def _only_moves(node: Node) -> bool:
    """Cuts and joins must be along the features, so that they do the same for any number of tokens."""
    name = name_of(node)
    if name in ("split", "chunk"):
        return is_last_dim(argument(node, "dim", 0), argument(node))
    if name in ("cat", "stack"):
        return is_last_dim(argument(node, "dim", 0), node)
    return bool(is_reshape(node) or order_of(node) or cut_of(node))


def _is_step(node: Node) -> bool:
    if whole_norm_at(node) or arguments_of(node, ROTARY):
        return True
    is_arithmetic = name_of(node) in ("add", "sub", "mul") and all(map(is_tensor, both_orders(node)[0]))
    is_known = is_arithmetic or name_of(node) == "neg" or is_cast(node) or _is_part(node) or _only_moves(node)
    return is_known and not effects.writes_of(node)


def steps_after(product: Node) -> set[Node]:
    """The product, and all that follows from it by steps alone."""
    found, waiting = set(), [product]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [each for each in node.users if tensors_of(each) and _is_step(each)]
    return found


@dataclass(frozen=True)
class Lookup:
    """vLLM's table has a row for each position: half a head of cosines, and then the sines."""

    table: Node
    positions: Node


def lookup_at(node: Node) -> Lookup | None:
    if given := arguments_of(node, ROTARY):
        return Lookup(given["cos_sin_cache"], given["positions"])
    args: Any = node.args
    is_lookup = node.op == "call_method" and node.target == "index_select" and args[1:2] == (0,) and args[2:]
    return Lookup(args[0], args[2]) if is_lookup else None


class Formula:
    """The steps that lead to the ends, and what else they read."""

    def __init__(self, product: Node, steps: set[Node], ends: list[Node]) -> None:
        self.product = product
        self.calls: set[Node] = {product}
        self.lookups: set[Lookup] = set()
        self.tables: set[Node] = set()  # any other tensor, but for the norms' weights
        waiting = [*ends]
        while waiting:
            if (node := waiting.pop()) in self.calls:
                continue
            if lookup := lookup_at(node):
                self.lookups.add(lookup)
                inputs = [each for each in node.all_input_nodes if each in steps]
            elif node in steps and (given := whole_norm_at(node)):
                inputs = [given["x"]]
            elif node in steps or (_only_moves(node) and name_of(node) != "cat" and _is_step(node)):
                inputs = [each for each in node.all_input_nodes if tensors_of(each)]
            else:
                self.tables.add(node)
                continue
            self.calls.add(node)
            waiting += inputs
        self.norms = sorted(each for each in self.calls if whole_norm_at(each))

    def run(self, ends: list[Node], given: dict[Any, Tensor]) -> list[Tensor]:
        """`given` has the product, the tables, each norm's weight under the norm, and each lookup's rows."""
        values = {each: given[each] for each in (self.product, *self.tables)}

        def value(node: Node) -> Any:
            return values[node] if node in values else concrete(node.meta[VALUE])

        for node in sorted(self.calls - {self.product}):
            if norm := whole_norm_at(node):
                x = value(norm["x"])
                values[node] = F.rms_norm(x, x.shape[-1:], given[node], norm["epsilon"])
            elif turn := arguments_of(node, ROTARY):
                rows = given[lookup_at(node)]
                operands = torch.arange(len(rows), device="cpu"), value(turn["query"]), value(turn["key"])
                plain = ir.ops.rotary_embedding.impls["native"].impl_fn
                values[node] = plain(*operands, turn["head_size"], rows, turn["is_neox"])
            elif lookup := lookup_at(node):
                values[node] = given[lookup]
            else:
                values[node] = value(argument(node)) if is_cast(node) else replay.call(node, value)
        return [values[each] for each in ends]


def concrete(size: Any, tokens: int = _TOKENS) -> Any:
    """A size or a shape, for so many tokens."""
    if isinstance(size, (tuple, list)):
        return tuple(concrete(each, tokens) for each in size)
    if isinstance(size, int):
        return size
    return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, tokens)))
