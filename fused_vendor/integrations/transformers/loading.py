"""Loads a 4-bit checkpoint with its weights still packed."""

import copy
import json
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from fused_vendor.integrations.checkpoints import layout_of
from fused_vendor.integrations.verdicts import Left

# The options of `from_pretrained` that say where the files are.
_OF_FILES = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_OF_CODE = ("trust_remote_code", "code_revision")
# Where AutoGPTQ and AutoAWQ kept their settings before config.json had them, and what AutoAWQ calls two.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_SYNONYMS = {"w_bit": "bits", "q_group_size": "group_size"}


def _settings_elsewhere(config: Any, name: Any, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Those that transformers does not read, and where they are."""
    from transformers.utils import cached_file

    if settings := getattr(config, "compression_config", None):  # of early compressed-tensors
        return "compression_config", settings
    where = {each: options[each] for each in _OF_FILES if each in options}
    for file, method in _OWN_FILES.items():
        with suppress(OSError):
            if path := cached_file(name, file, **where):
                settings = {"quant_method": method, **json.loads(Path(path).read_bytes())}
                return file, {_SYNONYMS.get(key, key): value for key, value in settings.items()}
    raise Left("it is not quantised")


def _load(model_class: Any, name: Any, options: dict[str, Any]) -> Any:
    from transformers import AutoConfig, PreTrainedConfig

    from fused_vendor.integrations.transformers.quantizer import METHOD

    if given := next(
        filter(options.get, ("quantization_config", "tp_plan", "distributed_config", "gguf_file")), None
    ):
        raise Left(f"{given} was given")
    if isinstance(config := options.pop("config", None), PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        where = {each: options[each] for each in (*_OF_FILES, *_OF_CODE) if each in options}
        config = AutoConfig.from_pretrained(config or name, **where)
        for each in options.keys() - {"dtype", "torch_dtype", "quantization_config", *where}:
            if hasattr(config, each):  # as `from_pretrained` does when it reads the config itself
                setattr(config, each, options.pop(each))
    holders = [
        each
        for each in (config, config.get_text_config(decoder=True))
        if getattr(each, "quantization_config", None)
    ]

    def load_with(settings: Any) -> Any:
        layout_of(settings := settings if isinstance(settings, dict) else settings.to_dict())
        for each in holders or [config]:
            each.quantization_config = {"quant_method": METHOD, "checkpoint": settings}
        return model_class.from_pretrained(name, config=config, **options)

    if holders:
        return load_with(holders[0].quantization_config)
    place, settings = _settings_elsewhere(config, name, options)
    try:
        return load_with(settings)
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
        return _load(model_class, name, {**options})
    except Left as left:
        warnings.warn(f"fused_vendor leaves {name} to transformers: {left}", stacklevel=2)
    return model_class.from_pretrained(name, **options)
