"""A product of activations with a weight: what the `linear` and `gated` patterns start from."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.core.checks import DTYPES, dtype_name
from fused_vendor.core.formats import FORMATS, Format
from fused_vendor.core.op import Op
from fused_vendor.core.schemes import SPAN
from fused_vendor.integrations import read_weight
from fused_vendor.ops.adapted import ADAPTED
from fused_vendor.ops.linear import LINEAR
from fused_vendor.ops.weighted import WeightedOp
from fused_vendor.patterns.editor import Editor, our_op
from fused_vendor.patterns.match import NearMiss
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import (
    VALUE,
    common_source,
    indices_of,
    is_identity,
    is_last_dim,
    is_tensor,
    is_vector,
    is_whole,
    source_of,
    value_of,
)

_CUTS = ("chunk", "split", "getitem")


@dataclass(frozen=True)
class Product:
    """All of a product's columns, or some. Models pack several projections into one weight."""

    node: Node  # which has those columns
    x: Node
    weight: Node
    bias: Node | None
    transposed: bool  # whether the weight is [in, out]
    cut: slice | None = None
    format: Format | None = None  # of a quantised weight
    parts: tuple[Any, ...] = ()  # its scale and zero points, if its data comes as a plain tensor
    adapter: tuple[Any, ...] = ()  # a narrow x and its weight, whose product is added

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
    def width(self) -> int:
        return len(self.columns) if self.cut else value_of(self.node).shape[-1]

    @property
    def scheme(self) -> str | None:
        """Which of a quantised weight's values share a scale."""
        return self.format.scheme_of(value_of(self.weight), self._scale) if self.format else None

    @property
    def _scale(self) -> torch.Tensor:
        weight: Any = value_of(self.weight)
        return value_of(self.parts[0]) if self.parts else weight.scale

    @property
    def storage(self) -> Any:
        """What two weights must have in common to share a launch."""
        if not self.format:
            return None
        span = self.format.group_size(value_of(self.x).shape[-1], self._scale)
        return self.format, self.scheme, span, *[each is None for each in self.parts]

    def named(self, kind: str) -> str:
        return f"{self.format.name}_{kind}" if self.format else kind + " + adapter" * bool(self.adapter)

    @property
    def columns(self) -> range:
        return range(value_of(self.weight).shape[self.transposed])[self.cut or slice(None)]

    def operands(self) -> list[Node | None]:
        return [self.x, self.weight, self.bias, *self.parts, *self.adapter]

    def keeps_scales_whole(self) -> bool:
        if self.cut is None or not self.format:
            return True
        return self.columns.step == 1 and (self.scheme != "block" or self.columns.start % SPAN == 0)

    def scale_and_zeros(self, editor: Editor) -> Sequence[Node | None]:
        """As far as the weight's format has them. An order follows, which serves all rows."""
        parts = self.parts or ([editor.call(getattr, self.weight, "scale")] if self.format else [])
        if self.cut is None or self.scheme in (None, "tensor"):
            return parts
        span = SPAN if self.scheme == "block" else 1
        rows = slice(self.columns.start // span, -(-self.columns.stop // span))
        return [*[each and editor.call(operator.getitem, each, rows) for each in parts[:2]], *parts[2:]]

    def narrow_and_adapter(self, editor: Editor) -> Sequence[Node | None]:
        narrow, weight = self.adapter or (None, None)
        return narrow, editor.call(operator.getitem, weight, self.cut) if weight and self.cut else weight

    def weight_and_bias(self, editor: Editor) -> tuple[Node, Node | None]:
        """As our ops take them. They are views, so no weight is copied and a later change is seen."""
        weight = self.weight if is_tensor(self.weight) else editor.call(getattr, self.weight, "qdata")
        weight, bias = editor.call("t", weight) if self.transposed else weight, editor.vector(self.bias)
        if self.cut is not None:
            weight, bias = [each and editor.call(operator.getitem, each, self.cut) for each in (weight, bias)]
        if self.format:
            return weight, editor.cast(bias, self.dtype)
        return editor.autocast(weight, self.dtype), editor.autocast(bias, self.dtype)


def name_for(kind: str, products: Sequence[Product]) -> str:
    """Of one op that computes them all."""
    return max(products, key=lambda each: bool(each.adapter)).named(kind)


def call_with_adapters(editor: Editor, op: Op[Any], products: Sequence[Product], *arguments: Any) -> Node:
    """Calls `op`, or what it becomes if any of these products has an adapter."""
    if not any(each.adapter for each in products):
        return editor.op(op, *arguments)
    count, added = (
        len(op.tensor_names),
        [part for each in products for part in each.narrow_and_adapter(editor)],
    )
    return editor.op(ADAPTED[op.name], *arguments[:count], *added, *arguments[count:])


def call_in_format(
    editor: Editor, plain: WeightedOp[Any], products: Sequence[Product], *arguments: Any
) -> Node:
    """Calls what `plain` becomes on the weights of these products. The arguments are `plain`'s own."""
    op = plain.of(products[0].format)
    parts = [part for each in products for part in each.scale_and_zeros(editor)]
    of_x = [None] * op.takes_quantized_x
    return call_with_adapters(editor, op, products, *arguments[:-1], *of_x, *parts, arguments[-1], *of_x)


def on_one_x(products: Sequence[Product]) -> list[Product] | None:
    """If one op can compute them all: the same products, each of the x from which all of theirs come."""
    x = common_source([each.x for each in products])
    is_one_kind = len({(each.dtype, each.storage) for each in products}) == 1
    return [replace(each, x=x) for each in products] if x and is_one_kind else None


def _bare_op_at(node: Node) -> Product | None:
    """A call of our own `linear` that does no more than F.linear does."""
    if not (name := our_op(node)):
        return None
    given: Any = node.args
    if name == ADAPTED[LINEAR.name].name:
        x, weight, bias, scale, residual, *adapter, activation = given[:-2]
        return (
            None
            if scale or residual or activation
            else Product(node, x, weight, bias, False, adapter=(*adapter,))
        )
    op = {each.name: each for each in (LINEAR, *LINEAR.in_format.values())}.get(name)
    if op is None:
        return None
    x, weight, bias, *epilogue = given[: op.parts_at]
    is_bare = all(each is None for each in (*epilogue, op.x_scale(given), *given[len(op.tensor_names) : -2]))
    is_plain = all(is_tensor(each) for each in (node, *node.all_input_nodes))
    if not (is_bare and is_plain and isinstance(value_of(node).shape[-1], int)):
        return None
    return Product(
        node, x, weight, bias, transposed=False, format=op.format, parts=(*op.parts(given, "weight"),)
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
        return _bare_op_at(node)
    if not isinstance(weight, Node) or getattr(weight.meta.get(VALUE), "ndim", None) != 2:
        return None
    if isinstance(record := read_weight(value_of(weight)) if name == "linear" else None, str):
        raise NearMiss(record)
    if not all(is_tensor(each) for each in (node, x, None if record else weight, bias) if each is not None):
        raise NearMiss("an operand is quantised, sharded or otherwise not a plain tensor")
    product = Product(
        node, x, weight, bias, transposed=name != "linear", format=record and FORMATS[record.format]
    )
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
    columns = product and replace(product, node=node, cut=cut)
    return columns if columns and columns.keeps_scales_whole() else None


def columns_from(product: Product) -> list[Product]:
    """The product, and each range that is cut from it."""
    found, waiting = [], [product.node]
    while waiting:
        node = waiting.pop()
        if (columns := columns_of(node)) or name_of(node) in ("chunk", "split"):
            found += [columns] if columns and not is_identity(node) else []
            waiting += [each for each in node.users if name_of(each) in _CUTS or is_identity(each)]
    return found
