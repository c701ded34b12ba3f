"""Layers that hold 4-bit weights. Their parts are parameters, so they move, save and compile as others do."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fused_vendor.core.formats import FORMATS
from fused_vendor.core.quantized import Quantized, unchecked
from fused_vendor.integrations.calls import without_autocast
from fused_vendor.ops.linear import linear
from fused_vendor.ops.moe import moe

PARTS = ("data", "scale", "zeros", "order")


def _constant(tensor: Tensor | None) -> Any:
    return tensor if tensor is None or isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)


def share_orders(block: nn.Module) -> None:
    """q, k and v have equal orders, and with one tensor for them x is put in that order only once."""
    known: list[Tensor] = []
    for layer in _ordered_layers(block).values():
        order = layer.weight_order
        same = (each for each in known if each.device == order.device and torch.equal(each, order))
        layer.weight_order = next(same, order)
        known.append(layer.weight_order)
    if len(known) > 1:
        block.register_load_state_dict_pre_hook(_part_orders)


def _ordered_layers(block: nn.Module) -> dict[str, Any]:
    children = block.named_children()
    return {name: each for name, each in children if each._parameters.get("weight_order") is not None}


def _part_orders(block: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Layers that share an order get one each before they are loaded with different ones."""
    first: dict[int, Tensor] = {}
    for name, layer in _ordered_layers(block).items():
        coming = state.get(f"{prefix}{name}.weight_order", layer.weight_order)
        other = first.setdefault(id(layer.weight_order), coming)
        if other is not coming and not torch.equal(other.cpu(), coming.cpu()):
            layer.weight_order = _constant(layer.weight_order.clone())


class PackedLayer(nn.Module):
    """A weight NAME is held as NAME_data, NAME_scale, NAME_zeros and NAME_order."""

    format: str
    layout: int | None  # for pickles. A state dict has it as `packed_layout`.

    def hold(self, name: str, weight: Quantized) -> None:
        self.format, self.layout = weight.format, FORMATS[weight.format].layout
        self.register_buffer("packed_layout", torch.tensor(self.layout, device=weight.device))
        for part in PARTS:
            self.register_parameter(f"{name}_{part}", _constant(getattr(weight, part)))

    def quantized(self, name: str = "weight", dtype: torch.dtype = torch.bfloat16) -> Quantized:
        """A record that shares that weight's memory."""
        data, scale, zeros, order = [getattr(self, f"{name}_{part}") for part in PARTS]
        return unchecked(data, scale, dtype, self.format, zeros, order)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to(dtype)` must not round the scales again, so it is shown their bits."""
        scales = [each for name, each in self._parameters.items() if name.endswith("_scale")]

        def keeping_scales(tensor: Tensor) -> Tensor:
            if not (tensor.itemsize > 1 and any(tensor is each for each in scales)):
                return fn(tensor)
            return fn(tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32)).view(tensor.dtype)

        return super()._apply(keeping_scales, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        FORMATS[state["format"]].check_layout(state["layout"])
        super().__setstate__(state)

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *others: Any) -> None:
        if any(prefix + name in state for name in self._parameters if name.endswith("_data")):
            saved = state.get(f"{prefix}packed_layout")
            FORMATS[self.format].check_layout(saved if saved is None else int(saved))
        super()._load_from_state_dict(state, prefix, *others)


class PackedLinear(PackedLayer):
    bias: Tensor | None

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.register_parameter("bias", None)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.quantized(), self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, format={getattr(self, 'format', None)}"


class PackedExperts(PackedLayer):
    """It is called as transformers' expert layers are. `options` are those of `moe`."""

    gate_up_proj_bias: Tensor | None
    down_proj_bias: Tensor | None

    def __init__(self, num_experts: int, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.num_experts, self.options = num_experts, {**options}
        for name in ("gate_up_proj_bias", "down_proj_bias"):
            self.register_parameter(name, None)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        weights = self.quantized("gate_up_proj"), self.quantized("down_proj")
        biases = {"gate_up_bias": self.gate_up_proj_bias, "down_bias": self.down_proj_bias}
        biases = {name: each.to(hidden_states.dtype) for name, each in biases.items() if each is not None}
        return without_autocast(
            moe, hidden_states, *weights, top_k_index, top_k_weights, **biases, **self.options
        )


class PackedSortedExperts(PackedExperts):
    """It is called as Llama 4's are: with every token for each expert in turn, most of them times 0."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        rows = hidden_states.view(self.num_experts, -1, hidden_states.shape[-1])
        own = torch.arange(self.num_experts, device=rows.device)[:, None]
        ids = own.where(rows.any(-1), -1).view(-1, 1)  # a row of zeros gives zeros, and needs no expert
        return super().forward(rows.flatten(0, 1), ids, torch.ones_like(ids, dtype=rows.dtype))
