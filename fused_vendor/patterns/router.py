"""A mixture's router: the `topk` of each token's scores, with the steps that make weights of them.

The softmax or sigmoid may come before the `topk` or after it. With few tokens, the product that gives the
logits and our RMSNorm before that join the same launch.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.backends.native.router import MOST_CHOICES, MOST_EXPERTS, MOST_TOKENS
from fused_vendor.ops.router import ROUTER, SCORINGS, TOP_EXPERTS
from fused_vendor.patterns.editor import Editor, erase, our_op
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.norm_before import may_be_few, norm_operands
from fused_vendor.patterns.products import Product, product_at
from fused_vendor.patterns.spellings import argument, name_of, spelling_of
from fused_vendor.patterns.values import (
    before_reshapes,
    exact_source_of,
    is_cast,
    is_identity,
    is_last_dim,
    is_reshape,
    is_tensor,
    lineage,
    same_shape,
    sole_user,
    value_of,
)


@dataclass
class RouterMatch(Match):
    """`root` is the norm if that joins, and else the ids."""

    logits: Node
    weights: Node
    ids: Node
    scoring: str
    renormalizes: bool
    product: Product | None = None

    def description(self) -> str:
        steps = [*["rms_norm", "linear"] * bool(self.product), self.scoring, "topk"]
        return f"router: {' + '.join(steps)}"

    def ends(self) -> list[Node]:
        return [*[self.root] * bool(self.product), self.weights, self.ids]

    def operands(self) -> list[Any]:
        if not self.product:
            return [self.logits]
        x, _, eps = self.root.args[:3]
        return [x, norm_operands(self.root)[0], eps, self.product.weight, self.product.bias]

    @property
    def place(self) -> Node:
        """Before any call that may need one of its results."""
        return self.root if self.product else argument(self.ids)

    @property
    def dtype(self) -> torch.dtype:
        return value_of(self.logits).dtype

    def simpler(self) -> "RouterMatch | None":
        return replace(self, root=self.ids, product=None) if self.product else None

    def may_stay(self, node: Node) -> bool:
        return (self.product is not None and self.root in lineage(node, is_reshape)) or super().may_stay(node)

    def why_writes_forbid(self) -> str | None:
        if any(value_of(each).requires_grad for each in self.ends()):
            return "its backward pass would choose the experts again"
        if any(each > self.place for each in self.inputs):
            return "its weight is computed after the norm"
        return self.why_cannot_move()

    def build(self, editor: Editor) -> Node:
        weights = value_of(self.weights)
        choice = weights.shape[-1], self.scoring, self.renormalizes, weights.dtype
        if not self.product:
            return editor.op(TOP_EXPERTS, self.logits, *choice)
        (x, _, eps), (norm_weight, offset) = self.root.args[:3], norm_operands(self.root)
        return editor.op(ROUTER, x, norm_weight, *self.product.weight_and_bias(editor), eps, offset, *choice)

    def commit(self, editor: Editor, result: Node) -> None:
        covered, place, parts = self.covered, self.place, []
        for index, end in enumerate(self.ends()):
            part, old = editor.call(operator.getitem, result, index), value_of(end)
            is_flat = not same_shape(value_of(part).shape, old.shape)
            parts.append(editor.call("view", part, -1, old.shape[-1]) if is_flat else part)
        for end, part in zip(self.ends(), parts, strict=True):
            Editor(end, place).replace(part, ())
        erase(covered)


def _scoring_of(node: Any) -> str | None:
    name = name_of(node)
    if name not in SCORINGS or not (is_tensor(node) and is_tensor(argument(node))):
        return None
    return name if name == "sigmoid" or is_last_dim(argument(node, "dim"), node) else None


def _is_row_sum(node: Any, of: Node) -> bool:
    if not is_tensor(node) or spelling_of(node) != "sum" or node.args[:1] != (of,):
        return False
    given = dict(zip(("dim", "keepdim"), node.args[1:], strict=False)) | node.kwargs
    return given.keys() == {"dim", "keepdim"} and given["keepdim"] is True and is_last_dim(given["dim"], of)


def _renormalized(weights: Node) -> Node | None:
    for user in weights.users if len(weights.users) == 2 else ():
        if (
            name_of(user) == "div"
            and argument(user) is weights
            and _is_row_sum(argument(user, "other"), weights)
        ):
            return user
    return None


def _after_casts(node: Node, dtype: torch.dtype) -> Node:
    while (user := sole_user(node)) and (is_cast(user) or is_identity(user)):
        if value_of(user).dtype not in (dtype, torch.float32):
            break
        node = user
    return node


def _before_casts(node: Any) -> Any:
    while is_cast(node) or is_identity(node):
        node = argument(node)
    return node


def _with_norm(match: RouterMatch) -> RouterMatch:
    try:
        product = product_at(match.logits)
    except NearMiss:
        return match
    if not product or product.format or our_op(norm := before_reshapes(product.x)) != "rms_norm":
        return match
    normed, x = value_of(norm), value_of(product.x)
    keeps_rows = same_shape(x.shape, normed.shape) or (
        x.dim() == 2 and same_shape(x.shape[1:], normed.shape[-1:])
    )
    is_plain = normed.dtype == value_of(product.weight).dtype == product.dtype
    fits = keeps_rows and is_plain and may_be_few(product.x, MOST_TOKENS)
    return replace(match, root=norm, product=product) if fits else match


def find(node: Node) -> RouterMatch | None:
    """`node` is the `topk`."""
    if name_of(node) != "topk" or not is_tensor(scores := argument(node)) or value_of(scores).dim() == 0:
        return None
    parts = {each.args[1]: each for each in node.users if each.target is operator.getitem}
    if argument(node, "largest", True) is not True or not is_last_dim(argument(node, "dim", -1), scores):
        return None
    if len(node.users) != 2 or parts.keys() != {0, 1}:
        return None
    scoring = _scoring_of(source := _before_casts(scores))
    logits = exact_source_of(argument(source) if scoring else scores)
    dtype, top_k, experts = value_of(logits).dtype, argument(node, "k"), value_of(logits).shape[-1]
    if dtype not in (torch.bfloat16, torch.float16) or not (
        isinstance(top_k, int) and isinstance(experts, int)
    ):
        return None
    if not (0 < top_k <= MOST_CHOICES and experts <= MOST_EXPERTS):
        return None
    weights, renormalizes = _after_casts(parts[0], dtype), False
    if not scoring:
        if not (scoring := _scoring_of(user := sole_user(weights))) or user is None:
            return None
        # A softmax over the chosen is one over all, renormalised.
        weights, renormalizes = _after_casts(user, dtype), scoring == "softmax"
    if divided := _renormalized(weights):
        weights, renormalizes = _after_casts(divided, dtype), True
    if value_of(weights).dtype not in (dtype, torch.float32):
        return None
    return _with_norm(RouterMatch(parts[1], logits, weights, parts[1], scoring, renormalizes))
