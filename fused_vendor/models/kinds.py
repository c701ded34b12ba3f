"""Tells what a module with no children computes. Names can mislead, so the patterns read its trace."""

import numbers
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import fx, nn

from fused_vendor.core.checks import DTYPES
from fused_vendor.integrations.transformers.quantized import is_quantized_linear
from fused_vendor.models import tracing
from fused_vendor.models.guards import settings_of
from fused_vendor.models.layers import NormFusion
from fused_vendor.patterns import activations, effects, norm
from fused_vendor.patterns.match import NearMiss
from fused_vendor.patterns.spellings import argument, both_orders, name_of
from fused_vendor.patterns.values import exact_source_of, is_tensor, number_of, order_of, source_of, value_of

T = TypeVar("T")
_ANY_WIDTH = 11
# Code may branch on its input's rank or dtype, so a formula counts only if all of these give it.
_TRIALS = (
    ((2, 3), torch.bfloat16),
    ((2, 3, 5), torch.float16),
    ((3,), torch.float32),
    ((2, 3, 5, 7), torch.float32),
    ((), torch.bfloat16),
)


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or stores_transposed(module) or is_quantized_linear(module)


def stores_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer whose weight is [in, out]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def holds_experts(module: nn.Module) -> bool:
    """Whether it keeps a stack of matrices, one for each expert of a mixture."""
    is_named = any("expert" in name.lower() for name in (type(module).__name__, *vars(module)))
    return is_named and any(each.dim() == 3 for each in module.parameters(recurse=False))


def linear_weights_of(module: nn.Module) -> int:
    """How many of its own weights it multiplies by, in matrix products."""
    is_layer = hasattr(module, "in_features") or isinstance(module, nn.MultiheadAttention)
    if not (is_layer or is_linear(module) or holds_experts(module)):
        return 0
    own = [each for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each)]
    if isinstance(getattr(module, "out_features", None), int) and not module._modules:
        return module.in_features * module.out_features  # type: ignore[operator, return-value]
    return sum(each.numel() for each in own if each.dim() > 1)


def is_small(module: nn.Module) -> bool:
    """Whether it could be an activation, a norm or a scale: it has no children, and holds only vectors."""
    tensors = [*module.parameters(), *module.buffers()]
    has_vectors = all(not nn.parameter.is_lazy(each) and each.dim() <= 1 for each in tensors)
    is_container = bool(module._modules) or hasattr(type(module), "__len__")
    return not is_container and has_vectors and type(module).forward is not nn.Module.forward


def _width(module: nn.Module) -> int | None:
    """That of its input, if it fixes one."""
    shapes: list[Any] = [
        getattr(module, "normalized_shape", None),
        *[each.shape for each in module.parameters()],
    ]
    shape = next((each for each in shapes if each is not None), None)
    return shape if shape is None or isinstance(shape, int) else (1, *shape)[-1]


def _if_all_agree(outcomes: Iterator[T | None]) -> T | None:
    first = next(outcomes)
    return first if first and all(each == first for each in outcomes) else None


def is_pure(module: nn.Module) -> bool:
    """Whether it takes one tensor and gives one, as a layer scale or a dropout does."""
    return tracing.on_one_tensor(module, (2, 3, _width(module) or _ANY_WIDTH)) is not None


def activation_of(module: nn.Module) -> str | None:
    """A module with a number for a setting is not taken, since the number could change."""
    has_number = any(isinstance(each, float) for each in vars(module).values())
    if not is_small(module) or module.state_dict() or has_number:
        return None
    return _if_all_agree(_activation_at(module, (*rows, _ANY_WIDTH), dtype) for rows, dtype in _TRIALS)


def _activation_at(module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> str | None:
    if (ends := tracing.on_one_tensor(module, shape, dtype)) is None:
        return None
    x, result = ends
    effects.follow_writes(x.graph)
    is_in_place = any(effects.is_overwritten(each, [x]) for each in x.graph.nodes)
    return (
        activations.activations_of(x).get(result)
        if is_in_place == vars(module).get("inplace", False)
        else None
    )


def looks_like_norm(module: nn.Module) -> bool:
    """Only for telling the user of one that is not fused."""
    name = type(module).__name__.lower()
    is_named = isinstance(module, (nn.LayerNorm, nn.RMSNorm)) or name.endswith(("rmsnorm", "layernorm"))
    return is_named and not module._modules


def _parameter(vector: fx.Node) -> tuple[str | None, bool]:
    """Its name, if the vector is a parameter or 1 plus a parameter, and which of those it is."""
    terms = both_orders(vector) if name_of(vector) == "add" else ()
    added = next((exact_source_of(first) for first, second in terms if number_of(second) == 1), None)
    return (added or vector).meta.get("name"), added is not None


def _norm_at(
    module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype, channels_first: bool = False
) -> NormFusion | None:
    if (ends := tracing.on_one_tensor(module, shape, dtype)) is None:
        return None
    (x, result), nodes = ends, [*ends[0].graph.nodes]
    if channels_first:
        if order_of(result) != [0, 3, 1, 2]:
            return None
        x, result = next((each for each in x.users if order_of(each) == [0, 2, 3, 1]), None), argument(result)  # type: ignore[assignment]
    try:
        match = next(filter(None, map(norm.find, filter(is_tensor, nodes))), None)
    except NearMiss:
        return None
    if not (match and match.x is x and source_of(result) is source_of(match.root)) or match.combines_vectors:
        return None
    if value_of(result).dtype != dtype or any(effects.writes_of(each) for each in nodes):
        return None
    vectors = {step: _parameter(vector) for step, vector in match.steps}
    (weight, adds_one), (bias, shifts_bias) = (vectors.get(step, ("", False)) for step in ("mul", "add"))
    if shifts_bias or not all(name in module._parameters for name, _ in vectors.values()):
        return None
    settings = {name: each for name, each in vars(module).items() if isinstance(each, numbers.Real)}
    eps_name = next(
        (name for name, each in settings.items() if float(each) == match.eps and "eps" in name), None
    )
    others = (*[each for each in settings_of(module, (bool, int, float, str)) if each[0] != eps_name],)
    fusion = NormFusion(
        match.centred,
        eps_name,
        None,
        str(weight),
        str(bias),
        adds_one,
        channels_first,
        _width(module),
        others,
    )
    return fusion if eps_name else replace(fusion, eps=match.eps)


def norm_of(module: nn.Module) -> NormFusion | None:
    if not is_small(module) or (width := _width(module) or _ANY_WIDTH) == 1:  # one weight suits any width
        return None
    return _if_all_agree(_norm_at(module, (*rows, width), dtype) for rows, dtype in _TRIALS) or _if_all_agree(
        _norm_at(module, (2, width, 3, 5), dtype, channels_first=True) for dtype in DTYPES
    )
