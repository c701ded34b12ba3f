"""Loads a 4-bit checkpoint with its weights still packed."""

import copy
import json
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fused_vendor.integrations.checkpoints import CODES, layout_of
from fused_vendor.integrations.transformers.places import NothingPacked
from fused_vendor.integrations.verdicts import Left

# The options of `from_pretrained` that say where the files are.
_OF_FILES = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_OF_CODE = ("trust_remote_code", "code_revision")
# Where AutoGPTQ and AutoAWQ kept their settings before config.json had them, and what AutoAWQ calls two.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_SYNONYMS = {"w_bit": "bits", "q_group_size": "group_size"}


def _only(names: Sequence[str], options: dict[str, Any]) -> dict[str, Any]:
    return {each: options[each] for each in names if each in options}


def _find(name: Any, file: str, options: dict[str, Any]) -> str | None:
    from transformers.utils import cached_file

    with suppress(OSError):
        return cached_file(name, file, **_only(_OF_FILES, options))
    return None


def _settings_elsewhere(config: Any, name: Any, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Those that transformers does not read, and where they are."""
    if settings := getattr(config, "compression_config", None):  # of early compressed-tensors
        return "compression_config", settings
    for file, method in _OWN_FILES.items():
        if path := _find(name, file, options):
            settings = {"quant_method": method, **json.loads(Path(path).read_bytes())}
            return file, {_SYNONYMS.get(key, key): value for key, value in settings.items()}
    raise Left("its config does not say that it is quantised")


def _config(name: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """One that may be changed, and the options that are not its own."""
    from transformers import AutoConfig, PreTrainedConfig

    options = {**options}
    if isinstance(config := options.pop("config", None), PreTrainedConfig):
        return copy.deepcopy(config), options
    kept = _only(("dtype", "torch_dtype", "quantization_config"), options)
    others = {key: value for key, value in options.items() if key not in kept}
    config, unused = AutoConfig.from_pretrained(config or name, return_unused_kwargs=True, **others)
    return config, kept | _only((*_OF_FILES, *_OF_CODE, *unused), options)


def _from_pretrained(model_class: Any, name: Any, options: dict[str, Any], why: str) -> Any:
    """transformers passes over packed weights that it has no place for, and makes up others."""
    model, info = model_class.from_pretrained(name, **options | {"output_loading_info": True})
    # A head may be dropped, or be new.
    dropped = [each for each in info["unexpected_keys"] if each.endswith(CODES) and each.count(".") > 1]
    if dropped and (made_up := [each for each in info["missing_keys"] if each.count(".") > 1]):
        raise ValueError(
            f"{name} cannot be loaded: {why}. {min(dropped)} would be dropped, and {min(made_up)} be random"
        )
    return (model, info) if options.get("output_loading_info") else model


def _load(model_class: Any, name: Any, options: dict[str, Any]) -> Any:
    from fused_vendor.integrations.transformers.quantizer import METHOD

    if options.get("gguf_file"):
        raise Left("gguf_file was given")
    config, options = _config(name, options)
    holders = [
        each
        for each in (config, config.get_text_config(decoder=True))
        if getattr(each, "quantization_config", None)
    ]

    def load_with(settings: Any) -> Any:
        if given := next(filter(options.get, ("quantization_config", "tp_plan", "distributed_config")), None):
            raise Left(f"{given} was given")
        settings = settings if isinstance(settings, dict) else settings.to_dict()
        if settings.get("quant_method") == METHOD:  # the config of a model that is packed already
            settings = settings["checkpoint"]
        layout_of(settings)
        # AutoGPTQ gives the file of weights a name of its own.
        stem = settings.get("model_file_base_name")
        if stem and _find(name, file := f"{stem}.safetensors", options):
            config.transformers_weights = file
        for each in holders or [config]:
            each.quantization_config = {"quant_method": METHOD, "checkpoint": settings}
        why = "its names are not the model's"
        # Newer transformers would fetch kernels from the Hub, which hide their steps from our rewrites.
        return _from_pretrained(model_class, name, {"use_kernels": False, **options, "config": config}, why)

    if holders:
        return load_with(holders[0].quantization_config)
    place, settings = _settings_elsewhere(config, name, options)
    try:
        return load_with(settings)
    except NothingPacked:
        raise
    except Left as left:  # transformers would take it for a plain model, and make up its weights
        raise ValueError(
            f"{name} cannot be loaded packed: {left}. transformers does not read its {place}"
        ) from None


def load_packed(model_class: Any, name: str | os.PathLike[str], /, **options: Any) -> Any:
    """`model_class.from_pretrained(name, **options)`, for a transformers checkpoint with 4-bit weights.

    GPTQ, AWQ, compressed-tensors W4A16 and gpt-oss's MXFP4 stay in 4 bits, and run on `linear` and `moe`.
    Any other checkpoint is left to transformers, with a warning that says why.
    """
    if not hasattr(model_class, "from_pretrained"):
        raise TypeError(f"model_class must be a class such as AutoModelForCausalLM, got {model_class!r}")
    try:
        return _load(model_class, name, options)
    except Left as left:
        reason = str(left)
    warnings.warn(f"fused_vendor leaves {name} to transformers: {reason}", stacklevel=2)
    return _from_pretrained(model_class, name, options, reason)
