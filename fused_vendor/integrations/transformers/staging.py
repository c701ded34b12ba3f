"""Puts packed layers into a model that has no weights yet, and repacks what transformers then loads.

Each layer first gets buffers with the checkpoint's own names, shapes and dtypes to be loaded into.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fused_vendor.core.formats import int4
from fused_vendor.core.formats.four_bit import CHUNK
from fused_vendor.core.quantized import Quantized
from fused_vendor.core.schemes import spans
from fused_vendor.integrations.checkpoints import DTYPES, WHOLE_ROW, Layout
from fused_vendor.integrations.packed import (
    PackedExperts,
    PackedLayer,
    PackedLinear,
    PackedSortedExperts,
    share_orders,
)
from fused_vendor.integrations.transformers import experts, llama4, stores_transposed
from fused_vendor.integrations.transformers.places import JoinedInto, Place, places_of
from fused_vendor.integrations.verdicts import Left


def _same(orders: Sequence[Any]) -> bool:
    return all(
        each is orders[0] or (each is not None and orders[0] is not None and torch.equal(each, orders[0]))
        for each in orders
    )


def _joined(weights: Sequence[Quantized], as_experts: bool) -> Quantized:
    """One below the other, or stacked. Where some have zero points or an order, the others get the usual."""
    join, first = torch.stack if as_experts else torch.cat, weights[0]

    def filled(name: str, usual: Callable[[], Tensor]) -> Tensor | None:
        parts = [getattr(each, name) for each in weights]
        return (
            join([usual() if each is None else each for each in parts])
            if any(each is not None for each in parts)
            else None
        )

    if not (as_experts or _same([each.order for each in weights])):
        raise ValueError("an expert's gate and up weights must have the same g_idx")
    in_order = functools.partial(torch.arange, first.shape[-1], dtype=torch.int32, device=first.device)
    return replace(
        first,
        data=join([each.data for each in weights]),
        scale=join([each.scale for each in weights]),
        zeros=filled("zeros", lambda: torch.full_like(first.scale, int4.MIDDLE, dtype=torch.uint8)),
        order=filled("order", in_order) if as_experts else first.order,
    )


class Staging:
    def __init__(
        self, model: Any, layout: Layout, stored: Mapping[str, Tensor], joined_into: JoinedInto
    ) -> None:
        """`stored` has a meta tensor for each of the checkpoint's, by its path in the model."""
        self.model, self.layout, self.stored, self.dtype = model, layout, stored, model.dtype
        codes = layout.suffixes[0]
        sources = [name.removesuffix(codes) for name in stored if name.endswith(codes)]
        self.layers = places_of(model, sources, joined_into)
        self._require_no_strays(dict(model.named_modules()), dict(model.named_parameters()))

    def _require_no_strays(self, modules: Mapping[str, nn.Module], parameters: Mapping[str, Tensor]) -> None:
        """Such as the scales that AWQ gives some activations. Without them the model would be another."""
        for name, suffix in itertools.product(self.stored, self.layout.suffixes):
            owner = name.removesuffix(suffix)
            if owner != name and owner in modules and owner not in self.layers and name not in parameters:
                if f"{owner}.weight" in parameters and f"{owner}.weight" not in self.stored:
                    raise ValueError(f"the checkpoint lacks {owner}{self.layout.suffixes[0]}")
                raise Left(f"it has {name}, which belongs to no packed weight")

    def stage(self) -> None:
        for layer in self.layers.values():
            packed = self._linear(layer) if "weight" in layer.sources else self._experts(layer)
            self.model.set_submodule(layer.path, packed)
            for name, own in layer.own.named_parameters(recurse=False):
                if name in layer.sources:  # a model's own initialisation may look for it
                    vars(packed)[name] = own.detach()
                else:
                    self._require_shape(f"{layer.path}.{name}", own.shape)
                    packed.register_parameter(name, own)

    def _require_shape(self, name: str, shape: Sequence[int]) -> None:
        """transformers checks none in a quantised checkpoint."""
        if name not in self.stored:
            raise ValueError(f"the checkpoint lacks {name}")
        if (found := [*self.stored[name].shape]) != [*shape]:
            raise ValueError(f"{name} must have shape {[*shape]}, got {found}")

    def _linear(self, layer: Place) -> PackedLayer:
        n, k = layer.own.weight.shape[:: -1 if stores_transposed(layer.own) else 1]
        packed = PackedLinear(k, n)
        self._add_buffers(packed, layer.path, layer.path, (n, k))
        if layer.own.bias is None and f"{layer.path}.bias" in self.stored:  # AutoGPTQ stores one of zeros
            self._require_shape(f"{layer.path}.bias", (n,))
            packed.bias = nn.Parameter(torch.empty(n, dtype=self.dtype, device="meta"))
        return packed

    def _experts(self, layer: Place) -> PackedLayer:
        around = self.model.get_submodule(layer.path.rpartition(".")[0])
        is_sorted = llama4.weighs_inputs(type(around))
        if reason := llama4.why_not_llama4(around) if is_sorted else experts.why_not_experts(layer.own):
            raise Left(f"{layer.path} is quantised, and {reason}")
        if layer.sources.keys() != {*experts.WEIGHTS}:
            raise Left(f"only some of the weights of {layer.path} are quantised")
        options = llama4.options_of_llama4(around) if is_sorted else experts.options_of_experts(layer.own)
        packed = (PackedSortedExperts if is_sorted else PackedExperts)(len(layer.own.down_proj), options)
        for name, sources in layer.sources.items():
            weight = getattr(layer.own, name)
            count, n, k = (weight.mT if is_sorted or layer.own.is_transposed else weight).shape
            if sources == {(0, 0): f"{layer.path}.{name}"}:
                self._add_buffers(packed, layer.path, sources[0, 0], (count, n, k))
                continue
            pieces = 1 + (name == "gate_up_proj")
            if sources.keys() != {(expert, piece) for expert in range(count) for piece in range(pieces)}:
                raise Left(f"only some of the weights of {layer.path} are quantised")
            for source in sources.values():
                self._add_buffers(packed, layer.path, source, (n // pieces, k))
            if len({self.stored[each + self.layout.suffixes[1]].shape for each in sources.values()}) > 1:
                raise Left(f"the experts of {layer.path} differ in their group size")
        return packed

    def _add_buffers(self, packed: nn.Module, path: str, source: str, shape: tuple[int, ...]) -> None:
        if shape[-1] % CHUNK:
            raise Left(f"{source} has {shape[-1]} columns, which is no multiple of {CHUNK}")
        names = [source + each for each in self.layout.suffixes]
        if missing := [each for each in self.layout.required(source) if source + each not in self.stored]:
            raise ValueError(f"the checkpoint lacks {source}{missing[0]}")
        self._require_shape(names[0], (*shape[:-2], *self.layout.stored_shape(*shape[-2:])))
        for name in filter(self.stored.__contains__, names):
            found = self.stored[name].dtype
            if found not in (taken := DTYPES.get(name.removeprefix(source), (found,))):
                raise ValueError(f"{name} must have dtype {' or '.join(map(str, taken))}, got {found}")
            *between, last = name.removeprefix(f"{path}.").split(".")
            holder = packed
            for each in between:
                holder = holder._modules.setdefault(each, nn.Module())  # type: ignore[assignment]
            holder.register_buffer(last, self.stored[name])

    def _read(self, source: str) -> Quantized:
        """It takes the tensors out of the model, so that they are freed. Experts are unpacked one by one."""
        tensors: list[Any] = []
        for name in (source + each for each in self.layout.suffixes):
            path, _, last = name.rpartition(".")
            tensors.append(self.model.get_submodule(path)._buffers.pop(last, None))
        try:
            if tensors[0].dim() == len(self.layout.stored_shape(0, 0)):
                return self._matrix(*tensors)
            return _joined([self._matrix(*each) for each in zip(*tensors, strict=True)], True)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{source} cannot be read: {error}") from None

    def _matrix(self, *tensors: Any) -> Quantized:
        """Scales that have lost some groups could pass for those of a larger group size."""
        weight = self.layout.read(self.dtype, *tensors)
        found, k = weight.scale.shape[-1], weight.shape[-1]
        counts = sorted({1 if size == WHOLE_ROW else spans(k, size) for size in self.layout.group_sizes})
        if counts and found not in counts:
            raise ValueError(
                f"its group_size makes {' or '.join(map(str, counts))} groups, but it has {found}"
            )
        return weight

    def _weight(self, layer: Place, sources: Mapping[tuple[int, int], str]) -> Quantized:
        if "weight" in layer.sources or sources[0, 0].removeprefix(f"{layer.path}.") in layer.sources:
            return self._read(sources[0, 0])
        rows: dict[int, list[Quantized]] = {}
        for (expert, _), source in sorted(sources.items()):
            rows.setdefault(expert, []).append(self._read(source))
        return _joined([_joined(rows.pop(expert), False) for expert in [*rows]], True)

    @torch.no_grad()
    def repack(self) -> None:
        for layer in self.layers.values():
            packed: Any = self.model.get_submodule(layer.path)
            for name, sources in layer.sources.items():
                del vars(packed)[name]
                packed.hold(name, self._weight(layer, sources))
            packed._modules.clear()
            for name, bias in [*packed.named_parameters()]:
                if name.endswith("bias"):
                    is_needed = getattr(layer.own, name) is not None or bias.any()
                    setattr(packed, name, nn.Parameter(bias.to(self.dtype), False) if is_needed else None)
        for path in {each.rpartition(".")[0] for each in self.layers}:
            share_orders(self.model.get_submodule(path))
