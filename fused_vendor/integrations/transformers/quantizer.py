"""The quantizer through which `load_packed` takes part in `from_pretrained`. Importing this registers it."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fused_vendor.integrations.checkpoints import layout_of
from fused_vendor.integrations.transformers.staging import Staging
from fused_vendor.integrations.verdicts import Left

METHOD = "fused_vendor"


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    def __init__(self, checkpoint: dict[str, Any], quant_method: Any = METHOD) -> None:
        self.quant_method, self.checkpoint = quant_method, checkpoint  # the checkpoint's own settings


def _renamed(name: str, conversions: Sequence[Any]) -> str:
    return rename_source_key(name, [each for each in conversions if isinstance(each, WeightRenaming)], [])[0]


def _missed_renamings(names: Iterable[str], suffixes: Sequence[str], conversions: Sequence[Any]) -> list[Any]:
    """A rule that ends in `.weight` does not match that weight's packed parts."""
    missed = []
    for layer in [each.removesuffix(suffixes[0]) for each in names if each.endswith(suffixes[0])]:
        wanted = _renamed(f"{layer}.weight", conversions).removesuffix(".weight")
        if (found := _renamed(layer + suffixes[0], conversions).removesuffix(suffixes[0])) != wanted:
            missed += [WeightRenaming(f"^{re.escape(found + each)}$", wanted + each) for each in suffixes]
    return missed


def _paths(model: Any, names: Sequence[str], conversions: Sequence[Any]) -> list[str]:
    """What the model calls the checkpoint's tensors. One of the two may be the other's base model."""
    prefix, children = f"{model.base_model_prefix}.", model._modules

    def path(name: str) -> str:
        if name.partition(".")[0] in children:
            return name
        is_in_base = model.base_model is not model and name.partition(".")[0] in model.base_model._modules
        return prefix + name if is_in_base else name.removeprefix(prefix)

    return [path(_renamed(each, conversions)) for each in names]


def _tensors(model: Any) -> dict[str, Tensor]:
    return {name: each for name, each in model.state_dict(keep_vars=True).items() if torch.is_tensor(each)}


def _conform(model: Any, expected: Mapping[str, Tensor], packed: Collection[str]) -> None:
    """Under a quantizer, transformers may leave a shape unchecked, and a renamed tensor uncast."""
    loaded = {name: each for name, each in _tensors(model).items() if name in expected}
    in_float32 = [each.replace("*", ".*") for each in model._get_dtype_plan(model.config.dtype)]
    seen: set[Tensor] = set()
    for name in sorted(loaded, key=model.all_tied_weights_keys.__contains__):  # a tie follows its source
        tensor, shape, dtype = loaded[name], expected[name].shape, expected[name].dtype
        if tensor.shape != shape:
            raise ValueError(
                f"{name} must have shape {[*shape]}, got {[*tensor.shape]}. "
                "load_packed does not support ignore_mismatched_sizes"
            )
        # Only what came from the checkpoint has this mark. A new layer is not kept in float32.
        is_plain = name not in packed and getattr(tensor, "_is_hf_initialized", False)
        if is_plain and dtype.is_floating_point and any(re.search(each, name) for each in in_float32):
            dtype = torch.float32
        if tensor not in seen:
            tensor.data = tensor.data.to(dtype)  # the same object, so that ties hold
            seen.add(tensor)


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    requires_calibration = True  # it takes only checkpoints that are quantised already
    is_trainable = False
    is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def param_needs_quantization(self, *_: Any, **__: Any) -> bool:
        return True  # newer transformers then leaves the shapes to `_conform`, as older ones do

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = {*map(str, device_map.values())} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "packed weights cannot be offloaded: device_map must name only GPUs, or only the CPU"
            )

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        self.loading = model, given["checkpoint_files"]

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """The first moment at which the names of the checkpoint's tensors can be followed."""
        model, files = vars(self).pop("loading")
        stored = {
            name: each for file in files for name, each in load_state_dict(file, map_location="meta").items()
        }
        layout = layout_of(self.quantization_config.checkpoint)  # type: ignore[attr-defined]
        if layout.suffixes[0].startswith("."):  # the parts stand for a layer's `weight`
            conversions = [*conversions, *_missed_renamings(stored, layout.suffixes, conversions)]
        stored = dict(zip(_paths(model, [*stored], conversions), stored.values(), strict=True))
        converters = [each for each in conversions if isinstance(each, WeightConverter)]

        def joined_into(source: str) -> tuple[str, int] | None:
            for each in converters:
                target, pattern = each.rename_source_key(f"{source}.weight")
                steps = {type(step).__name__ for step in each.operations}
                if pattern is not None and steps - {"Concatenate"} == {"MergeModulelist"}:
                    return target, each.source_patterns.index(pattern)
            return None

        self.staging = Staging(model, layout, stored, joined_into)
        self.staging.stage()
        for name in [*model.all_tied_weights_keys]:  # a head that is stored packed has values of its own
            if name.rpartition(".")[0] in self.staging.layers and name.endswith(".weight"):
                del model.all_tied_weights_keys[name]
        # A converter that would take a packed layer's tensors for plain ones is dropped.
        ours = {
            name for path in self.staging.layers for name, _ in model.get_submodule(path).named_buffers(path)
        }
        for each in converters:
            matched = {name for name in stored if each.rename_source_key(name)[1] is not None}
            if matched & ours:
                if matched - ours:
                    raise Left(f"{min(matched - ours)} is not packed, but others like it are")
                conversions = [other for other in conversions if other is not each]
        self.expected = {name: each.detach() for name, each in _tensors(model).items()}, ours
        return conversions

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        _conform(model, *vars(self).pop("expected"))
        vars(self).pop("staging").repack()
        return model
