"""How 4-bit checkpoints store a weight. Nothing here knows the library that loads them.

`layout_of` takes a checkpoint's `quantization_config`. The layout then turns one weight's tensors into a
`Quantized` on their device, with the same values. Nibbles count from the low end, and g is the group size.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core.formats import int4
from fused_vendor.core.formats.four_bit import CHUNK, pack
from fused_vendor.core.quantized import Quantized
from fused_vendor.integrations.verdicts import Left

Settings = Mapping[str, Any]
AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # that hold each of a word's eight columns
WHOLE_ROW = -1
_GPTQS = (".qweight", ".scales", ".qzeros", ".g_idx")
_COMPRESSED = (".weight_packed", ".weight_scale", ".weight_zero_point", ".weight_g_idx", ".weight_shape")
_MXFP4S = ("_blocks", "_scales")
CODES = (_GPTQS[0], _COMPRESSED[0], _MXFP4S[0])  # how the name of a packed weight ends
_WORDS, _BYTES, _INDICES = (torch.int32,), (torch.uint8,), (torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# Those that each tensor may have, by its suffix. `weight_shape` is never read.
DTYPES: dict[str, tuple[torch.dtype, ...]] = {
    **dict(zip(_GPTQS, (_WORDS, _FLOATS, _WORDS, _INDICES), strict=True)),
    **dict(zip(_COMPRESSED[:4], (_WORDS, _FLOATS, (*_WORDS, torch.int8), _INDICES), strict=True)),
    **dict.fromkeys(_MXFP4S, _BYTES),
}


@dataclass(frozen=True)
class Layout:
    # What follows the layer's name in the names of its tensors, with the codes and scales first. `read`
    # takes them in this order, with None for any that is missing, after the dtype that the values count as.
    suffixes: tuple[str, ...]
    required: Callable[[str], Iterable[str]]  # those that the layer with this name must have
    stored_shape: Callable[[int, int], tuple[int, ...]]  # of the first, for a weight of [N, K]
    read: Callable[..., Quantized]
    group_sizes: frozenset[int] = frozenset()  # that the settings name


def _nibbles(words: Tensor, places: tuple[int, ...] = (*range(8),)) -> Tensor:
    """One byte for each, along the last dimension."""
    return torch.stack([(words >> 4 * each & 15).byte() for each in places], -1).flatten(-2)


def _int4(dtype: torch.dtype, codes: Tensor, scale: Tensor, zeros: Any, groups: Any = None) -> Quantized:
    """From [N, K] codes and [N, K / g] scales and zero points. `groups` names each column's."""
    if zeros is not None:
        zeros = None if (zeros == int4.MIDDLE).all() else zeros.contiguous()
    order = None
    if groups is not None:
        groups, order = groups.sort(stable=True)
        places = torch.arange(codes.shape[1], device=codes.device)
        size = int4.FORMAT.group_size(len(places), scale) if scale.shape[-1] > 1 else len(places)
        if not torch.equal(groups.long(), places // size):
            raise ValueError(f"g_idx must give each group but the last {size} of the {len(places)} columns")
        order, codes = (None, codes) if torch.equal(order, places) else (order.int(), codes[:, order])
    return Quantized(pack(codes), scale.contiguous(), dtype, format="int4", zeros=zeros, order=order)


def _read_gptq(
    version: str, dtype: torch.dtype, words: Tensor, scales: Tensor, zeros: Tensor, groups: Any
) -> Quantized:
    """Codes are [K / 8, N], scales [K / g, N] and zero points [K / g, N / 8].

    Version 1 stores each zero point less one. gptqmodel subtracts from whole words, so there a zero point of
    0 borrows from its neighbour.
    """
    zeros = _nibbles(zeros + 0x11111111 if version == "borrowing" else zeros) + (version == "gptq") & 15
    return _int4(dtype, _nibbles(words.T), scales.T, zeros.T[: words.shape[1]], groups)


def _read_awq(dtype: torch.dtype, words: Tensor, scales: Tensor, zeros: Tensor) -> Quantized:
    """Codes are [K, N / 8], and the rest is shaped as GPTQ's."""
    return _int4(dtype, _nibbles(words, AWQ_NIBBLES).T, scales.T, _nibbles(zeros, AWQ_NIBBLES).T)


def _read_compressed(
    dtype: torch.dtype, words: Tensor, scale: Tensor, zeros: Any, groups: Any, _: Any
) -> Quantized:
    """Codes are [N, K / 8] and zero points [N / 8, K / g]. Early releases left those signed and unpacked."""
    if zeros is not None:
        zeros = (
            (zeros + int4.MIDDLE).byte() if zeros.dtype == torch.int8 else _nibbles(zeros.T).T[: len(words)]
        )
    is_unset = groups is None or (groups == -1).any()
    return _int4(dtype, _nibbles(words), scale, zeros, None if is_unset else groups)


def _read_mxfp4(dtype: torch.dtype, blocks: Tensor, scales: Tensor) -> Quantized:
    """Codes are [N, K / 32, 16] bytes, as gpt-oss has them for each expert."""
    return Quantized(pack(_nibbles(blocks, (0, 1)).flatten(-2)), scales, dtype, format="mxfp4")


def _require(settings: Settings, name: str, *taken: Any) -> Any:
    """The first that is taken is what a missing setting means."""
    value = settings.get(name, taken[0])
    value = getattr(value, "value", value)  # of an enum
    value = value.lower() if isinstance(value, str) else value
    if value not in taken:
        raise Left(f"its {name} is {value!r}, and not {' or '.join(map(repr, taken))}")
    return value


def _require_unset(settings: Settings, *names: str) -> None:
    if found := next(filter(settings.get, names), None):
        raise Left(f"it has {found}")


def _variants(settings: Settings) -> list[Settings]:
    """gptqmodel may give some layers settings of their own."""
    return [settings, *filter(None, (settings.get("dynamic") or {}).values())]


def _group_sizes(settings: Settings) -> frozenset[int]:
    if "group_size" not in settings:  # its writers differ on what that means
        return frozenset()
    return frozenset(each["group_size"] for each in _variants(settings) if "group_size" in each)


def _require_four_bits(settings: Settings) -> None:
    for each in _variants(settings):
        _require(each, "bits", 4)
        _require(each, "group_size", *int4.FORMAT.group_sizes, WHOLE_ROW)
        _require(each, "pack_dtype", "int32", None)
        _require_unset(each, "is_marlin_format", "rotation", "adapter")


def _gptq(settings: Settings) -> Layout:
    _require_four_bits(settings)
    name = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    version = _require(settings, name, "gptq", "gptq_v2")
    if version == "gptq" and "gptqmodel" in str((settings.get("meta") or {}).get("quantizer")):
        version = "borrowing"
    required = _GPTQS[: 3 + any(each.get("desc_act") for each in _variants(settings))]
    read = partial(_read_gptq, version)
    return Layout(_GPTQS, lambda _: required, lambda n, k: (k // 8, n), read, _group_sizes(settings))


def _awq(settings: Settings) -> Layout:
    _require_four_bits(settings)
    _require(settings, "version" if settings.get("version") else "format", "gemm")
    _require(settings, "zero_point", True)
    if settings.get("backend") == "llm-awq":
        raise Left("it is packed for llm-awq")
    return Layout(
        _GPTQS[:3], lambda _: _GPTQS[:3], lambda n, k: (k, n // 8), _read_awq, _group_sizes(settings)
    )


def _required_by(groups: list[Settings], layer: str) -> Iterable[str]:
    """A group that names the layer goes before one that names its class."""

    def names_it(target: str) -> Any:
        return re.match(target[3:], layer) if target.startswith("re:") else target.endswith(layer)

    named = [each for each in groups if any(map(names_it, each.get("targets", ())))]
    by_class = [each for each in groups if "Linear" in each.get("targets", ())]
    schemes = [each["weights"] for each in named or by_class or groups] or [{}]
    has_zeros = not any(each.get("symmetric", True) for each in schemes)
    has_order = all(each.get("actorder") in ("group", "dynamic", True) for each in schemes)
    return itertools.compress(_COMPRESSED, (True, True, has_zeros, has_order))


def _compressed(settings: Settings) -> Layout:
    _require(settings, "quantization_status", "compressed", "frozen")
    _require(settings, "format", "pack-quantized")
    _require(settings.get("sparsity_config") or {}, "format", "dense")
    _require_unset(settings, "kv_cache_scheme", "transform_config")
    groups, sizes = [*(settings.get("config_groups") or {}).values()], set()
    for group in groups:
        if not isinstance(group, Mapping) or not group.get("weights"):
            raise Left("one of its config_groups does not describe its weights")
        _require_unset(group, "input_activations", "output_activations")
        _require(weights := group["weights"], "type", "int")
        _require({"num_bits": 8, **weights}, "num_bits", 4)
        is_by_row = _require(weights, "strategy", "group", "channel") == "channel"
        sizes.add(WHOLE_ROW if is_by_row else _require(weights, "group_size", *int4.FORMAT.group_sizes))
    required = partial(_required_by, groups)
    return Layout(_COMPRESSED, required, lambda n, k: (n, k // 8), _read_compressed, frozenset(sizes))


def _mxfp4(settings: Settings) -> Layout:
    _require_unset(settings, "dequantize")
    return Layout(_MXFP4S, lambda _: _MXFP4S, lambda n, k: (n, k // CHUNK, CHUNK // 2), _read_mxfp4)


_METHODS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed, "mxfp4": _mxfp4}


def layout_of(settings: Settings) -> Layout:
    """Raises Left, with the reason, for any other width or scheme."""
    return _METHODS[_require({"quant_method": None, **settings}, "quant_method", *_METHODS)](settings)
