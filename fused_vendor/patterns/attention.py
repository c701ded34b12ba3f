"""Attention, as SDPA or as softmax(q @ k.mT * scale + mask) @ v.

Models with grouped heads first repeat each head of k and v, which copies the whole KV cache. Our op reads the
heads where they are, so that copy is part of the pattern.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.core.checks import DTYPES, dtype_name
from fused_vendor.ops.attention import ATTENTION
from fused_vendor.patterns import effects
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.spellings import argument, both_orders, name_of
from fused_vendor.patterns.values import (
    broadcasts,
    exact_source_of,
    fixed,
    is_cast,
    is_identity,
    is_last_dim,
    is_reshape,
    is_setting,
    is_tensor,
    number_of,
    order_of,
    same_shape,
    same_size,
    sole_user,
    source_of,
    tied,
    value_of,
)

# Where a mask's values lie this far apart in its dtype, adding it rounds logits of usual size away.
_SWAMPING_STEP = 32


@dataclass
class AttentionMatch(Match):
    q: Node
    k: Node
    v: Node
    mask: Node | None
    causal: bool
    scale: float | None
    mask_hides: bool = False  # True in a boolean mask hides the key, as for masked_fill
    is_spelled_out: bool = False
    adds_in_16_bits: bool = False  # its mask, to the logits. Our op adds in float32.
    drops_repeats: bool = False

    kind = "attention"

    def operands(self) -> list[Any]:
        return [self.q, self.k, self.v, self.mask]

    def description(self) -> str:
        return self.kind + " + grouped heads" * self.drops_repeats

    def build(self, editor: Editor) -> Node:
        dtype = value_of(self.root).dtype  # under autocast, the operands have another
        q, k, v = (editor.autocast(each, dtype) for each in (self.q, self.k, self.v))
        mask = editor.once(editor.call(operator.invert, self.mask)) if self.mask_hides else self.mask
        if mask and value_of(mask).dtype not in (dtype, torch.bool) and not self.is_spelled_out:
            mask = editor.cast(mask, dtype) if effects.is_under_autocast(self.root) else mask
        if not (self.mask and self.is_spelled_out):
            return editor.op(ATTENTION, q, k, v, mask, self.causal, self.scale)
        top = editor.once(editor.call("all" if self.mask_hides else "amax", self.mask, -1, True))
        if self.adds_in_16_bits:  # a row that is all padding weighs its keys by the mask alone
            keeps_logits = editor.call("gt", top, -_SWAMPING_STEP / torch.finfo(dtype).eps)
            q = editor.call(operator.mul, q, keeps_logits)
        result = editor.op(ATTENTION, q, k, v, mask, self.causal, self.scale)
        # The softmax of a row that sees no key is NaN, where our op and SDPA give zeros.
        return editor.call(
            "masked_fill_", result, top if self.mask_hides else editor.call("isneginf", top), math.nan
        )


def _before_repeat(node: Node) -> Node | None:
    """The [batch, head, position, feature] tensor of which `node` repeats each head."""
    node = source_of(node)
    if value_of(node).dim() != 4:
        return None
    if name_of(node) == "repeat_interleave":
        is_of_heads = isinstance(argument(node, "repeats"), int) and argument(node, "dim") in (1, -3)
        return argument(node) if is_of_heads else None
    if not (is_reshape(node) and name_of(expanded := source_of(argument(node))) == "expand"):
        return None
    if not is_reshape(slotted := argument(expanded)) or value_of(expanded).dim() != 5:
        return None
    batch, heads, group, *rest = value_of(expanded).shape
    shapes = {argument(slotted): [heads], slotted: [heads, 1], node: [heads * group]}
    is_repeat = all(
        same_shape(value_of(each).shape, [batch, *middle, *rest]) for each, middle in shapes.items()
    )
    return argument(slotted) if is_repeat else None


def _finished(match: AttentionMatch) -> AttentionMatch:
    result, q, k, v = map(value_of, (match.root, match.q, match.k, match.v))
    if result.dtype not in DTYPES:
        raise NearMiss(f"its dtype is {dtype_name(result.dtype)}")
    if not (q.dim() == k.dim() == v.dim() == result.dim() and q.dim() in (3, 4)):
        raise NearMiss("q, k and v do not all have 3 or 4 dimensions")
    has_one_batch = tied(q.shape[0], k.shape[0]) and same_shape(q.shape[:-1], result.shape[:-1])
    if not (has_one_batch and all(map(tied, k.shape[:-1], v.shape[:-1]))):
        raise NearMiss("q, k and v are broadcast against each other")
    if match.mask is not None:
        mask = value_of(match.mask)
        if mask.dtype not in (torch.bool, torch.float32, result.dtype) or mask.device != q.device:
            raise NearMiss("its mask has another dtype or device")
        if not broadcasts(mask.shape, [*q.shape[:-1], k.shape[-2]]):
            raise NearMiss("its mask is larger than its logits")
    keys, values = _before_repeat(match.k), _before_repeat(match.v)
    is_repeated = keys and values and same_size(value_of(keys).shape[1], value_of(values).shape[1])
    if keys and values and is_repeated and same_size(k.shape[1], q.shape[1]):
        match.k, match.v, match.drops_repeats = keys, values, True
    return match


def _from_sdpa(node: Node) -> AttentionMatch:
    q, k, v, mask, scale = (argument(node, key) for key in ("query", "key", "value", "attn_mask", "scale"))
    causal = argument(node, "is_causal", False)
    if not all(is_tensor(each) for each in (node, q, k, v, mask) if each is not None):
        raise NearMiss("an operand is not a plain tensor")
    if not is_setting(rate := argument(node, "dropout_p", 0)) or fixed(rate) != 0:
        raise NearMiss("its dropout is active")
    if not isinstance(causal, bool) or not (scale is None or is_setting(scale)):
        raise NearMiss("its scale or `is_causal` is no constant")
    return _finished(AttentionMatch(node, q, k, v, mask, causal, None if scale is None else fixed(scale)))


def _unscaled(node: Node) -> tuple[Node, list[tuple[Any, int]]]:
    """Looks back through products with numbers, and gives each of those with its power."""
    factors = []
    while (name := name_of(node := source_of(node))) in ("mul", "div") and sole_user(node):
        pairs = both_orders(node)[: 2 if name == "mul" else 1]
        found = [(rest, number) for rest, number in pairs if is_tensor(rest) and is_setting(number)]
        if not found or number_of(found[0][1]) == 0:
            break
        node = found[0][0]
        factors.append((found[0][1], 1 if name == "mul" else -1))
    return node, factors


def _keys_of(logits: Node) -> Node | None:
    """k, if `logits` is q @ k.mT."""
    if name_of(logits) != "matmul" or not all(map(is_tensor, logits.all_input_nodes)):
        return None
    transposed = source_of(argument(logits, "other"))
    *leading, last, before = range(max(2, value_of(transposed).dim()))
    return argument(transposed) if order_of(transposed) == [*leading, before, last] else None


def _from_softmax(softmax: Node) -> AttentionMatch | None:
    weights = softmax
    while (root := sole_user(weights)) and (is_cast(root) or is_identity(root)):
        weights = root
    users = [each for each in weights.users if name_of(each) == "matmul" and argument(each) is weights]
    if not users or value_of(softmax).dim() < 3 or not is_tensor(v := argument(users[0], "other")):
        return None
    masked = exact_source_of(argument(softmax))
    forms: list[tuple[Any, Any]] = [(masked, None)]
    if name_of(masked) == "add":
        forms = [*both_orders(masked)]
    elif name_of(masked) == "masked_fill" and number_of(argument(masked, "value")) == -math.inf:
        forms = [(argument(masked), argument(masked, "mask"))]
    for scaled, mask in forms if is_last_dim(argument(softmax, "dim"), softmax) else ():
        logits, factors = _unscaled(exact_source_of(scaled))
        hides = name_of(masked) == "masked_fill"
        is_mask = mask is None or (is_tensor(mask) and (hides or value_of(mask).is_floating_point()))
        if is_mask and (k := _keys_of(logits)):
            q, of_q = _unscaled(argument(logits))
            if len({value_of(each).dtype for each in (logits, users[0])}) > 1:
                raise NearMiss("its logits and its result have different dtypes")
            scale = float(math.prod(fixed(number) ** power for number, power in factors + of_q))
            match = AttentionMatch(users[0], q, k, v, mask, False, scale, hides, is_spelled_out=True)
            match.adds_in_16_bits = bool(mask and not hides and value_of(masked).itemsize == 2)
            if match.adds_in_16_bits and value_of(masked).requires_grad:
                raise NearMiss("its gradients would differ in a row whose 16-bit mask hides every key")
            return _finished(match)
    raise NearMiss("its logits are not a scaled and masked q @ k.mT")


def find(node: Node) -> AttentionMatch | None:
    if name_of(node) == "sdpa":
        return _from_sdpa(node)
    return _from_softmax(node) if name_of(node) == "softmax" and is_tensor(node) else None
