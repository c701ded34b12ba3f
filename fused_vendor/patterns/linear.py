"""residual + scale * activation(x @ weight.T + bias), where any of the steps may be missing.

Between the steps the model may reshape the product, as GPT-2 does, or reorder its dimensions, as ConvNeXt
does. The op then takes the scale and residual in the product's own shape, and those views follow it.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.core.checks import dtype_name
from fused_vendor.ops.linear import LINEAR
from fused_vendor.patterns import effects
from fused_vendor.patterns.activations import activations_of
from fused_vendor.patterns.editor import Editor, our_op
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.products import Product, call_in_format, product_at
from fused_vendor.patterns.spellings import argument, name_of, other_operand
from fused_vendor.patterns.values import (
    broadcasts,
    exact_source_of,
    is_cast,
    is_identity,
    is_reshape,
    is_tensor,
    is_vector,
    is_widening,
    number_of,
    order_of,
    same_shape,
    same_size,
    sole_user,
    value_of,
)


@dataclass(frozen=True)
class Operand:
    """A scale or a residual, and the views that lie between the product and the step that uses it."""

    node: Node
    views: tuple[Node, ...]


@dataclass
class LinearMatch(Match):
    product: Product
    activation: str | None = None
    scale: Operand | float | None = None
    residual: Operand | None = None
    views: tuple[Node, ...] = ()
    shorter: "LinearMatch | None" = None  # with one step less

    kind = "linear"

    def operands(self) -> list[Any]:
        steps = [each.node for each in (self.scale, self.residual) if isinstance(each, Operand)]
        return [*self.product.operands(), *steps]

    @property
    def steps(self) -> list[str]:
        named = [self.activation, self.scale is not None and "scale", self.residual and "residual"]
        return [each for each in named if each]

    def description(self) -> str:
        return " + ".join([self.product.named(self.kind), *self.steps])

    @property
    def dtype(self) -> torch.dtype:
        return self.product.dtype

    def simpler(self) -> "LinearMatch | None":
        return self.shorter

    def fused_products(self) -> tuple[Node, ...]:
        return (self.product.call,) if self.steps else ()

    def changes_nothing(self) -> bool:
        return our_op(self.root) is not None

    def _adds_onto_residual(self) -> bool:
        return self.residual is not None and self.residual.node in effects.writes_of(self.root)

    def why_writes_forbid(self) -> str | None:
        is_own = self._adds_onto_residual() and not effects.may_be_the_callers(effects.writes_of(self.root))
        return self.why_cannot_move(kept=[self.root] if is_own else [])

    def _in_product_shape(self, editor: Editor, operand: Operand) -> Node:
        node, views = operand.node, list(operand.views)
        while views and (order := order_of(views[-1])):
            for _ in range(len(order) - value_of(node).dim()):
                node = editor.call("unsqueeze", node, 0)
            node = editor.permute(node, [order.index(dim) for dim in range(len(order))])
            views.pop()
        if not views:
            return node
        if is_vector(value_of(node).shape, self.product.width):
            return editor.vector(node)
        if same_shape(value_of(node).shape, value_of(self.product.node).shape):
            return node
        if value_of(self.product.node).dim() == 2:
            return editor.call("reshape", node, -1, self.product.width)
        return editor.call("reshape", node, [*editor.sizes(self.product.x)[:-1], self.product.width])

    def multiply(self, editor: Editor, x: Node, weight: Node, bias: Any, scale: Any, residual: Any) -> Node:
        tensors = (editor.autocast(x, self.product.dtype), weight, bias, scale, residual)
        return call_in_format(editor, LINEAR, [self.product], *tensors, self.activation)

    def build(self, editor: Editor) -> Node:
        dtype, x = self.product.dtype, self.product.x
        scale, residual = (
            self._in_product_shape(editor, each) if isinstance(each, Operand) else each
            for each in (self.scale, self.residual)
        )
        if isinstance(scale, Node):
            scale = editor.cast(scale, dtype)
        elif isinstance(scale, float):
            scale = (
                None if scale == 1 else editor.call("new_full", x, (self.product.width,), scale, dtype=dtype)
            )
        result = self.multiply(editor, x, *self.product.weight_and_bias(editor), scale, residual)
        for view in self.views:
            result = editor.repeat(view, result)
        if self._adds_onto_residual() and effects.is_write_seen(self.root):
            return editor.call("copy_", argument(self.root), result)
        return result


def _through_views(match: LinearMatch) -> tuple[Node, tuple[Node, ...]]:
    """The value's last form so far, and all views since the product: reshapes, then reorderings."""
    node, views = match.root, match.views
    while (user := sole_user(node)) and argument(user) is node:
        if order_of(user):
            views += (user,)
        elif is_reshape(user) and not is_identity(user):
            keeps_rows = value_of(user).dim() and same_size(value_of(user).shape[-1], match.product.width)
            if not keeps_rows or any(map(order_of, views)):
                break
            views += (user,)
        elif not is_identity(user):
            break
        node = user
    return node, views


def _fits(operand: Any, node: Node, views: tuple[Node, ...]) -> bool:
    """Whether `operand` broadcasts to the value of `node`, in a way that can be carried back over `views`."""
    if not is_tensor(operand) or value_of(operand).device != value_of(node).device:
        return False
    shape, full = value_of(operand).shape, value_of(node).shape
    if not broadcasts(shape, full):
        return False
    if all(map(order_of, views)) or same_shape(shape, full):
        return True
    return not any(map(order_of, views)) and is_vector(shape, full[-1])


def _is_exact(number: float, dtype: torch.dtype) -> bool:
    return torch.tensor(number, dtype=dtype, device="cpu").item() == number


def _with_wide_steps(match: LinearMatch, node: Node, views: tuple[Node, ...]) -> LinearMatch | None:
    """(residual.float() + value * gate).to(dtype), with a float32 gate or none, as in Wan.

    The model rounds the value before it multiplies. The op rounds the gate instead, which is as accurate as
    long as the gate and its product keep their range: in bfloat16.
    """
    dtype, scale = match.product.dtype, match.scale
    while (user := sole_user(node)) and (is_widening(user) or is_identity(user)):
        node = user
    if user and name_of(user) == "mul" and scale is None:
        gate = exact_source_of(other_operand(user, node))
        if (
            gate is exact_source_of(node)
            or not _fits(gate, node, views)
            or value_of(gate).dtype not in (dtype, torch.float32)
        ):
            return None
        if dtype != torch.bfloat16 and {value_of(gate).dtype, value_of(user).dtype} != {dtype}:
            return None
        scale, node, user = Operand(gate, views), user, sole_user(user)
    if not (user and name_of(user) == "add" and is_tensor(user) and value_of(user).dtype == torch.float32):
        return None
    residual, end = exact_source_of(other_operand(user, node)), sole_user(user)
    if residual is exact_source_of(node) or not _fits(residual, node, views) or effects.writes_of(user):
        return None
    if not (
        end and is_cast(end) and value_of(end).dtype == value_of(residual).dtype == dtype != torch.float32
    ):
        return None
    return replace(match, root=end, views=views, scale=scale, residual=Operand(residual, views))


def _with_next_step(match: LinearMatch) -> LinearMatch | str | None:
    """A longer match, the reason why a step that follows cannot join, or None."""
    node, views = _through_views(match)
    product, dtype = match.product, match.product.dtype
    if not match.steps and (found := activations_of(node)):
        return replace(match, root=max(found), activation=found[max(found)], views=views)
    if match.residual is None and (wide := _with_wide_steps(match, node, views)) and not wide.why_unsafe():
        return wide
    user = sole_user(node)
    if user is None:
        is_added = any(name_of(each) == "add" for each in node.users)
        return "its result has other users" if is_added and match.residual is None else None
    name = name_of(user)
    if (
        is_cast(user)
        and match.residual is None
        and any(name_of(each) in ("add", "mul") for each in user.users)
    ):
        return f"its result is cast to {dtype_name(value_of(user).dtype)} before the step that follows"
    if name not in ("add", "mul") or match.residual or (name == "mul" and match.scale is not None):
        return None
    other = other_operand(user, node)
    longer = replace(match, root=user, views=views)
    if name == "mul" and (number := number_of(other)) is not None:
        return (
            replace(longer, scale=float(number)) if _is_exact(number, dtype) else "its scale would be rounded"
        )
    if other is node or not _fits(other, node, views):
        return (
            "what follows does not broadcast to its result"
            if is_tensor(other) and other is not node
            else None
        )
    value = value_of(other)
    is_wide_sum = name == "add" and value.dtype == value_of(user).dtype == torch.float32 and value.dim() > 0
    if not (value.dtype == dtype or is_wide_sum):
        step = "scale" if name == "mul" else "residual"
        return f"the {step} that follows is in another dtype, {dtype_name(value.dtype)}"
    if name == "mul":
        return replace(longer, scale=Operand(other, views))
    may_be_bias = product.bias is None and not match.steps and not any(map(order_of, views))
    if may_be_bias and value.dtype == dtype and value.dim() == 1 and is_vector(value.shape, product.width):
        return replace(longer, product=replace(product, bias=other))
    return replace(longer, residual=Operand(other, views))


def find(node: Node) -> LinearMatch | None:
    """With as many steps as are safe."""
    if (product := product_at(node)) is None:
        return None
    match = LinearMatch(node, product)
    while isinstance(longer := _with_next_step(match), LinearMatch):
        if reason := longer.why_unsafe():
            return replace(match, stopped_by=reason)
        match = replace(longer, shorter=match)
    return replace(match, stopped_by=longer)
