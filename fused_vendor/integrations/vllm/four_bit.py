"""How vLLM holds a 4-bit checkpoint's tensors before it repacks them, and our repacking in their place.

Each part goes back into its own parameter's memory. So no second copy stays, and when vLLM reloads a layer
and has it repacked again, captured graphs find the new values at the old addresses.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor import utils

from fused_vendor.core.formats import int4
from fused_vendor.core.formats.four_bit import CHUNK
from fused_vendor.core.layouts import dense_strides
from fused_vendor.core.quantized import Quantized, parts_of, unchecked
from fused_vendor.integrations.checkpoints import WHOLE_ROW, Layout, layout_of
from fused_vendor.integrations.verdicts import Left

_CODES_AT_ONCE = 2**28  # each takes a byte while it is unpacked
_MIDDLES = -0x77777778  # a word of eight zero points of 8


@dataclass(frozen=True)
class Storage:
    """Of one weight, or one for each expert."""

    layout: Layout
    names: tuple[Any, ...]  # the layer's parameters for the codes, scales, zero points and order, or None
    group_size: int
    rows_last: bool  # whether the layout has the weight's rows along its last dimension
    is_transposed: bool = False  # whether vLLM has turned the layout around
    format: str = "int4"

    def _stored(self, layer: Any) -> list[Any]:
        parts = [name and getattr(layer, name).data for name in self.names]
        return [each.mT if self.is_transposed and each is not None else each for each in parts[:3]] + parts[
            3:
        ]

    def outline(self, layer: Any, dtype: torch.dtype) -> Quantized:
        """What the weight will be, on meta and with no order. Raises Left if it cannot become one."""
        codes, scale, zeros, order = self._stored(layer)
        *experts, n, groups = (scale.mT if self.rows_last else scale).shape
        k = 2 * codes.nbytes // (math.prod(experts) * n)
        size = k if self.group_size == WHOLE_ROW else self.group_size
        if k % CHUNK or groups != -(-k // size):
            split = "a row's groups are not whole on this rank"
            raise Left(f"its rows are no multiple of {CHUNK} long" if k % CHUNK else split)
        if order is not None and experts:
            raise Left("each expert has its columns in an order of its own")
        if order is not None and (order.sort().values != torch.arange(k, device=order.device) // size).any():
            raise Left("its g_idx does not give each group as many columns")
        empty = functools.partial(torch.empty, device="meta")
        return Quantized(
            empty(*experts, n, k // 8, dtype=torch.int32),
            empty(*experts, n, groups, dtype=scale.dtype),
            dtype,
            format=self.format,
            zeros=None if zeros is None else empty(*experts, n, groups, dtype=torch.uint8),
        )

    def _read(self, codes: Any, scale: Any, zeros: Any, order: Any) -> list[Any]:
        """Some experts' parts. They are read as one weight with all of their rows."""
        count = len(codes)
        codes, scale, zeros = [
            each
            if each is None
            else each.transpose(0, 1).flatten(1)
            if self.rows_last
            else each.flatten(0, 1)
            for each in (codes, scale, zeros)
        ]
        if self.format == "mxfp4":
            codes = codes.unflatten(-1, (-1, CHUNK // 2))
        elif zeros is None and self.rows_last:  # vLLM takes only symmetric GPTQ, and never reads them either
            zeros = codes.new_full((len(scale), scale.shape[1] // 8), _MIDDLES)
        given = (codes, scale, zeros, None if order is None else order[0], None)[: len(self.layout.suffixes)]
        parts: list[Any] = [*parts_of(self.layout.read(torch.bfloat16, *given)), None, None]
        data, scale, zeros, order = parts[:4]
        # The reader drops parts that say nothing, but the next weights to be loaded may need them.
        if zeros is None and self.names[2]:
            zeros = torch.full_like(scale, int4.MIDDLE, dtype=torch.uint8)
        if order is None and self.names[3]:
            order = torch.arange(8 * data.shape[1], dtype=torch.int32, device=data.device)
        by_row = [each.unflatten(0, (count, -1)) for each in (data, scale, zeros) if each is not None]
        return by_row if order is None else [*by_row, order[None]]

    def repack(self, layer: Any) -> None:
        stored = self._stored(layer)
        has_experts = stored[0].dim() == 3
        stored = [each if each is None or has_experts else each[None] for each in stored]
        step = max(1, _CODES_AT_ONCE // (2 * stored[0][0].nbytes))
        pieces = [
            self._read(*[each if each is None else each[first : first + step] for each in stored])
            for first in range(0, len(stored[0]), step)
        ]
        for name, parts in zip(filter(None, self.names), zip(*pieces, strict=True), strict=True):
            _overwrite(getattr(layer, name), torch.cat(parts) if has_experts else parts[0][0].clone())

    def weight(self, layer: Any, dtype: torch.dtype) -> Quantized:
        """Once it is repacked."""
        data, scale, zeros, order = [name and getattr(layer, name).data for name in self.names]
        return unchecked(data, scale, dtype, self.format, zeros, order)


def _overwrite(parameter: Tensor, values: Tensor) -> None:
    """Only zero points grow, and only the first time."""
    old = parameter.data
    start, storage = old.storage_offset() * old.itemsize, old.untyped_storage()
    if storage.nbytes() - start >= values.nbytes:
        place = start // values.itemsize, values.shape, dense_strides(values.shape)
        values = values.new_empty(0).set_(storage, *place).copy_(values)
    parameter.data = values


def _gptq(method: Any, layer: Any, stem: str) -> Storage:
    config = method.quant_config
    settings = {"bits": config.weight_bits, "group_size": config.group_size, "format": "gptq_v2"}
    if not config.is_sym:
        raise Left("its GPTQ is not symmetric")
    names = f"{stem}qweight", f"{stem}scales", None, f"{stem}g_idx" if config.desc_act else None
    return Storage(layout_of({"quant_method": "gptq", **settings}), names, config.group_size, rows_last=True)


def _awq(method: Any, layer: Any, stem: str) -> Storage:
    config = method.quant_config
    settings = {"bits": config.weight_bits, "group_size": config.group_size, "zero_point": config.zero_point}
    names = f"{stem}qweight", f"{stem}scales", f"{stem}qzeros", None
    return Storage(layout_of({"quant_method": "awq", **settings}), names, config.group_size, rows_last=True)


def _compressed(method: Any, layer: Any, stem: str) -> Storage:
    if getattr(method, "input_quant", None):
        raise Left("its activations are quantised too")
    weights = {name: getattr(method, name) for name in ("num_bits", "strategy", "group_size")}
    layout = layout_of({"quant_method": "compressed-tensors", "config_groups": {"": {"weights": weights}}})
    has_order = getattr(method, "has_g_idx", False) or getattr(method, "actorder", None) == "group"
    codes, scale, zeros, order = [
        f"{stem}weight_{each}" for each in ("packed", "scale", "zero_point", "g_idx")
    ]
    return Storage(
        layout,
        (codes, scale, zeros if hasattr(layer, zeros) else None, order if has_order else None),
        method.group_size if method.strategy == "group" else WHOLE_ROW,
        rows_last=False,
        is_transposed=getattr(getattr(layer, codes), "is_transposed", False),
    )


def _mxfp4(method: Any, layer: Any, stem: str) -> Storage:
    names = f"{stem}weight", f"{stem}weight_scale", None, None
    return Storage(layout_of({"quant_method": "mxfp4"}), names, CHUNK, rows_last=False, format="mxfp4")


# By the class of a layer's method or scheme. Each of these does no more than repack and call its kernel.
_READERS = {
    **dict.fromkeys(("AutoGPTQLinearMethod", "AutoGPTQMoEMethod"), _gptq),
    **dict.fromkeys(("AutoAWQLinearMethod", "AutoAWQMarlinLinearMethod", "AutoAWQMoEMethod"), _awq),
    **{f"CompressedTensorsWNA16{kind}": _compressed for kind in ("", "MoEMethod", "MarlinMoEMethod")},
    "GptOssMxfp4MoEMethod": _mxfp4,
}


def _owner(layer: Any) -> Any:
    method = getattr(layer, "quant_method", None)
    return layer.scheme if type(method).__name__ == "CompressedTensorsLinearMethod" else method


def is_packed(layer: Any) -> bool:
    """Whether its weights are integers in a checkpoint's layout, of whatever width."""
    return type(_owner(layer)).__name__ in _READERS


def storage_of(layer: Any, stem: str = "") -> Storage:
    """`stem` starts the names of one of the experts' two weights."""
    if getattr(utils, "is_weights_pre_processed", bool)():
        raise Left("its weights come repacked from another engine")
    if getattr(envs, "VLLM_MARLIN_INPUT_DTYPE", None):
        raise Left("VLLM_MARLIN_INPUT_DTYPE asks for 8-bit activations")
    return _READERS[type(_owner(layer)).__name__](_owner(layer), layer, stem)


def _repack(storages: Sequence[Storage], layer: Any) -> None:
    for storage in storages:
        storage.repack(layer)


def repack_instead(layer: Any, *storages: Storage) -> None:
    """Now, and whenever the layer is reloaded. From here on, vLLM's own kernel cannot run it."""
    layer.quant_method.process_weights_after_loading = functools.partial(_repack, storages)
