"""LayerNorm and RMSNorm over the last dimension, as one call or as a formula.

Any chain of products and sums with vectors may follow. That covers a weight and a bias, Gemma's `1 + weight`,
and the shift and scale of a diffusion block where all rows share them.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.core.checks import DTYPES, dtype_name
from fused_vendor.ops.norm import LAYER_NORM, RMS_NORM
from fused_vendor.patterns import effects
from fused_vendor.patterns.editor import Editor
from fused_vendor.patterns.match import Match, NearMiss
from fused_vendor.patterns.spellings import argument, both_orders, name_of, other_operand
from fused_vendor.patterns.values import (
    exact_source_of,
    fixed,
    is_cast,
    is_identity,
    is_last_dim,
    is_setting,
    is_tensor,
    is_vector,
    number_of,
    sole_user,
    value_of,
)

Step = tuple[str, Node]  # "mul" or "add", and a vector
_UNFAMILIAR = "its formula is not LayerNorm's or RMSNorm's"


def _combines_vectors(steps: Sequence[Step]) -> bool:
    return [name for name, _ in steps] not in ([], ["mul"], ["add"], ["mul", "add"])


def weight_and_bias(editor: Editor, steps: Sequence[Step]) -> tuple[Node | None, Node | None]:
    """The one product and the one sum that do what all the steps do."""
    weight = bias = None
    for name, given in steps:
        vector = editor.cast(given, torch.float32) if _combines_vectors(steps) else given
        if name == "mul":
            weight = editor.call("mul", weight, vector) if weight else vector
            bias = bias and editor.call("mul", bias, vector)
        else:
            bias = editor.call("add", bias, vector) if bias else vector
    return weight, bias


@dataclass
class NormMatch(Match):
    x: Node
    centred: bool
    eps: float
    steps: tuple[Step, ...] = ()
    shorter: "NormMatch | None" = None

    @property
    def kind(self) -> str:  # type: ignore[override]
        return "layer_norm" if self.centred else "rms_norm"

    def operands(self) -> list[Any]:
        return [self.x, *[vector for _, vector in self.steps]]

    def simpler(self) -> "NormMatch | None":
        return self.shorter

    @property
    def combines_vectors(self) -> bool:
        return _combines_vectors(self.steps)

    def build(self, editor: Editor) -> Node:
        weight, bias = weight_and_bias(editor, [(name, editor.vector(each)) for name, each in self.steps])
        if self.centred:
            return editor.op(LAYER_NORM, self.x, weight, bias, self.eps, None)
        return editor.op(RMS_NORM, self.x, weight, self.eps)


def _row_mean_of(node: Any) -> Node | None:
    node = exact_source_of(node)
    is_mean = name_of(node) == "mean" and argument(node, "keepdim") is True and is_tensor(argument(node))
    return exact_source_of(argument(node)) if is_mean and is_last_dim(argument(node, "dim"), node) else None


def _base_of_square(node: Any) -> Node | None:
    name = name_of(node)
    if name is None:
        return None
    base, other = exact_source_of(argument(node)), exact_source_of(argument(node, "other"))
    is_square = (
        name == "square" or (name == "pow" and number_of(other) == 2) or (name == "mul" and other is base)
    )
    return base if is_square else None


def _deviation(node: Any) -> tuple[Node, bool]:
    """(x, True) for x minus its rows' means, and (node, False) for anything else."""
    node = exact_source_of(node)
    if name_of(node) == "sub" and _row_mean_of(argument(node, "other")) is exact_source_of(argument(node)):
        return exact_source_of(argument(node)), True
    return node, False


def _spread_of(node: Any) -> tuple[Node, bool] | None:
    """As `_deviation`, for the rows whose mean square `node` is."""
    node = exact_source_of(node)
    if name_of(node) == "var" and argument(node, "keepdim") is True and is_tensor(argument(node)):
        is_biased = argument(node, "unbiased") is False or number_of(argument(node, "correction")) == 0
        is_of_rows = is_last_dim(argument(node, "dim"), node)
        return (exact_source_of(argument(node)), True) if is_biased and is_of_rows else None
    base = _base_of_square(_row_mean_of(node))
    return _deviation(base) if base else None


def _vector_for(node: Any, x: Node) -> Node | None:
    if not is_tensor(node):
        return None
    vector, rows = value_of(node := exact_source_of(node)), value_of(x)
    fits = vector.dim() <= rows.dim() and is_vector(vector.shape, rows.shape[-1])
    return (
        node
        if fits and vector.dtype in (rows.dtype, torch.float32) and vector.device == rows.device
        else None
    )


def _is_statistic(node: Any) -> bool:
    return name_of(exact_source_of(node)) in ("mean", "var")


def _from_formula(root: Node) -> NormMatch | None:
    """`root` takes the square root, or its reciprocal."""
    name, total = name_of(root), exact_source_of(argument(root))
    power = {"rsqrt": -0.5, "sqrt": 0.5, "pow": number_of(argument(root, "other"))}[name or ""]
    if power not in (0.5, -0.5):
        return None
    terms = both_orders(total) if name_of(total) == "add" else ((total, None),)
    statistic, eps = next(((first, second) for first, second in terms if _is_statistic(first)), (None, None))
    if statistic is None:
        return None
    if (spread := _spread_of(statistic)) is None or eps is None:
        raise NearMiss(_UNFAMILIAR)
    factor = root
    while (user := sole_user(factor)) and (is_cast(user) or name_of(user) == "reciprocal"):
        factor, power = user, power if is_cast(user) else -power
    if user is None or name_of(user) != ("mul" if power < 0 else "div"):
        raise NearMiss("a value inside it has other users" if user is None else _UNFAMILIAR)
    other = other_operand(user, factor)
    if power > 0 and argument(user) is factor:
        raise NearMiss(_UNFAMILIAR)
    match = NormMatch(user, *spread, _epsilon(eps))
    if _deviation(other) == spread:
        return match
    for rows, weight in both_orders(other) if name_of(other) == "mul" else ():  # weight * rows / root
        if _deviation(rows) == spread and (vector := _vector_for(weight, match.x)):
            return replace(match, steps=(("mul", vector),))
    raise NearMiss(_UNFAMILIAR)


def _epsilon(eps: Any) -> float:
    if not is_setting(eps) or fixed(eps) < 0:
        raise NearMiss("its epsilon is negative or no constant")
    return fixed(eps)


def _torch_takes(node: Node, vectors: list[Node]) -> bool:
    """A fake `layer_norm` takes any dtypes. A real one has x's, or on the CPU all vectors in float32."""
    x, dtypes = value_of(argument(node)), {value_of(each).dtype for each in vectors}
    if dtypes <= {x.dtype}:
        return True
    return dtypes == {torch.float32} if x.device.type == "cpu" else effects.is_under_autocast(node)


def _from_call(node: Node) -> NormMatch:
    centred, x = name_of(node) == "layer_norm", exact_source_of(argument(node))
    shape, eps = argument(node, "normalized_shape"), argument(node, "eps")
    if not isinstance(shape, (tuple, list)) or len(shape) != 1:
        raise NearMiss("it normalises over several dimensions")
    if not is_tensor(x):
        raise NearMiss("an operand is not a plain tensor")
    given = [(name, argument(node, key)) for name, key in (("mul", "weight"), ("add", "bias"))]
    steps = [(name, _vector_for(vector, x)) for name, vector in given if vector is not None]
    if not all(vector for _, vector in steps):
        raise NearMiss("its weight or bias has another dtype, or is not a plain tensor")
    if centred and not _torch_takes(node, [vector for _, vector in given if vector is not None]):
        raise NearMiss("its operands have different dtypes")
    default = 1e-5 if centred else torch.finfo(torch.float32).eps
    return NormMatch(node, x, centred, _epsilon(default if eps is None else eps), tuple(steps))  # type: ignore[arg-type]


def _with_next_step(match: NormMatch) -> NormMatch | None:
    user = sole_user(match.root)
    if (
        user is None
        or not is_tensor(user)
        or value_of(user).dtype not in (value_of(match.x).dtype, torch.float32)
    ):
        return None
    if is_cast(user) or is_identity(user):
        return replace(match, root=user)
    if (name := name_of(user)) != "mul" and not (name == "add" and match.centred):
        return None
    vector = _vector_for(other_operand(user, match.root), match.x)
    if vector is None or vector is exact_source_of(match.root):
        return None
    return replace(match, root=user, steps=(*match.steps, (name, vector)))


def _in_dtype_of_result(match: NormMatch) -> NormMatch | None:
    """The op gives x's dtype. For a result in fp32, it starts from the model's own fp32 copy of x."""
    wanted = value_of(match.root).dtype
    if value_of(match.x).dtype == wanted:
        return match
    copies = [each for each in match.covered if exact_source_of(each) is match.x]
    return (
        replace(match, x=copies[0])
        if len(copies) == 1 and {*match.x.users} & match.covered == {*copies}
        else None
    )


def call_or_formula(node: Node) -> NormMatch | None:
    """With none of the steps after it. It may be unsafe, or end in another dtype than x's."""
    name = name_of(node)
    if name in ("layer_norm", "rms_norm"):
        match: NormMatch | None = _from_call(node)
    else:
        match = _from_formula(node) if name in ("rsqrt", "sqrt", "pow") and is_tensor(node) else None
    if match and (dtype := value_of(match.x).dtype) not in DTYPES:
        raise NearMiss(f"its dtype is {dtype_name(dtype)}")
    return match


def find(node: Node) -> NormMatch | None:
    if (match := call_or_formula(node)) is None:
        return None
    longest_first = [match]
    while longer := _with_next_step(longest_first[0]):
        longest_first.insert(0, longer)
    if not (usable := [*filter(None, map(_in_dtype_of_result, longest_first))]):
        raise NearMiss("its result is wider than its input")
    safe = [each for each in usable if not each.why_unsafe()] or usable[-1:]
    return functools.reduce(lambda shorter, each: replace(each, shorter=shorter), reversed(safe))
