"""A product of activations with a weight: what the `linear` and `gated` patterns start from."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.core.checks import DTYPES, dtype_name
from fused_vendor.integrations import read_weight
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import NearMiss
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import (
    VALUE,
    indices_of,
    is_identity,
    is_last_dim,
    is_tensor,
    is_vector,
    is_whole,
    source_of,
    value_of,
)


@dataclass(frozen=True)
class Product:
    """All of a product's columns, or some. Models pack several projections into one weight."""

    node: Node  # which has those columns
    x: Node
    weight: Node
    bias: Node | None
    transposed: bool  # whether the weight is [in, out]
    cut: slice | None = None

    @property
    def call(self) -> Node:
        """The one that multiplies."""
        whole, _ = cut_of(source_of(self.node)) or (self.node, None)
        return source_of(whole)

    @property
    def dtype(self) -> torch.dtype:
        """Under autocast, the operands have another."""
        return value_of(self.node).dtype

    @property
    def is_fp8(self) -> bool:
        return not is_tensor(self.weight)

    @property
    def width(self) -> int:
        return value_of(self.node).shape[-1]

    def operands(self) -> list[Node | None]:
        return [self.x, self.weight, self.bias]

    def shares_x_with(self, other: "Product") -> bool:
        return source_of(self.x) is source_of(other.x) and self._format() == other._format()

    def _format(self) -> Any:
        weight: Any = value_of(self.weight)
        return self.dtype, self.is_fp8 and weight.scale.shape

    def scale(self, editor: Editor) -> Node:
        """Of an FP8 weight."""
        return editor.call(getattr, self.weight, "scale")

    def weight_and_bias(self, editor: Editor) -> tuple[Node, Node | None]:
        """As our ops take them. They are views, so no weight is copied and a later change is seen."""
        weight = (
            editor.call(getattr, self.weight, "qdata")
            if self.is_fp8
            else editor.cast(self.weight, self.dtype)
        )
        bias = editor.cast(editor.vector(self.bias), self.dtype)
        weight = editor.call("t", weight) if self.transposed else weight
        if self.cut is None:
            return weight, bias
        return editor.call(operator.getitem, weight, self.cut), bias and editor.call(
            operator.getitem, bias, self.cut
        )


def product_at(node: Node) -> Product | None:
    """Raises NearMiss for a product that our kernels cannot take."""
    name = name_of(node)
    if name == "linear":
        x, weight, bias = (argument(node, key) for key in ("input", "weight", "bias"))
    elif name == "addmm":
        x, weight, bias = (argument(node, key) for key in ("mat1", "mat2", "input"))
    elif name == "matmul":
        x, weight, bias = argument(node), argument(node, "other"), None
    else:
        return None
    if getattr(weight.meta.get(VALUE), "ndim", None) != 2:
        return None
    if isinstance(fp8 := read_weight(value_of(weight)) if name == "linear" else None, str):
        raise NearMiss(fp8)
    if not all(is_tensor(each) for each in (node, x, None if fp8 else weight, bias) if each is not None):
        raise NearMiss("an operand is quantised, sharded or otherwise not a plain tensor")
    product = Product(node, x, weight, bias, transposed=name != "linear")
    if not isinstance(product.width, int):
        raise NearMiss("its weight's size changes from call to call")
    if product.dtype not in DTYPES:
        raise NearMiss(f"its dtype is {dtype_name(product.dtype)}")
    if bias is not None and not is_vector(value_of(bias).shape, product.width):
        raise NearMiss("its bias is no vector")
    return product


def cut_of(node: Any) -> tuple[Node, slice] | None:
    """The tensor from which `node` takes a fixed range of the last dimension, and that range."""
    if name_of(node) != "getitem" or not is_tensor(node):
        return None
    source, indices = argument(node), indices_of(node)
    if name_of(source) in ("chunk", "split"):
        pieces, whole = source.meta[VALUE], argument(source)
        widths = [each.shape[-1] for each in pieces]
        is_fixed = all(isinstance(each, int) for each in (*widths, indices[0]))
        if not (is_fixed and is_last_dim(argument(source, "dim", 0), whole)):
            return None
        start = sum(widths[: indices[0]])
        return whole, slice(start, start + widths[indices[0]])
    if not (is_tensor(source) and indices and isinstance(last := indices[-1], slice)):
        return None
    reaches_last_dim = Ellipsis in indices[:-1] or len(indices) == value_of(source).dim()
    is_fixed = not any(isinstance(each, Node) for each in (last.start, last.stop, last.step))
    return (source, last) if reaches_last_dim and is_fixed and all(map(is_whole, indices[:-1])) else None


def columns_of(node: Any) -> Product | None:
    """Looks back from a value to the product that it is, or is cut from."""
    source, cut = cut_of(source_of(node)) or (node, None)
    product = product_at(source_of(source))
    return replace(product, node=node, cut=cut) if product and not (product.is_fp8 and cut) else None


def columns_from(product: Product) -> list[Product]:
    """The product, and each range that is cut from it."""
    found, waiting = [], [product.node]
    while waiting:
        node = waiting.pop()
        if (columns := columns_of(node)) or name_of(node) in ("chunk", "split"):
            found += [columns] if columns and not is_identity(node) else []
            waiting += [each for each in node.users if name_of(each) not in ("linear", "addmm", "matmul")]
    return found
