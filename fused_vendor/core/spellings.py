"""The other ways in which people write names and shapes, in flags and in tuning files."""

import re
from collections.abc import Iterable

ALIASES = {
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("fp32", "f32", "float"),
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh"),
    "silu": ("swish",),
    "sm_80": ("8.0", "compute_80", "A100"),
    "sm_90": ("9.0", "9.0a", "sm_90a", "compute_90", "compute_90a", "H100"),
}


def _bare(text: str) -> str:
    return re.sub(r"[\s_.-]", "", text.strip().lower().removeprefix("torch."))


def name_among(text: str, names: Iterable[str]) -> str | None:
    """The name that `text` stands for, whatever its case and punctuation."""
    meanings = {_bare(each): name for name in names for each in (name, *ALIASES.get(name, ()))}
    return meanings.get(_bare(text))


def shape_of(text: str) -> tuple[int, ...] | None:
    """M, N and K. Separators may not be mixed, since 16,384x768 is two numbers."""
    plain = re.sub("[X×*]", "x", text).strip().strip("()[]")
    match = re.fullmatch(r"\s*([1-9]\d*)\s*([x,\s])\s*([1-9]\d*)\s*\2\s*([1-9]\d*)\s*", plain)
    return tuple(map(int, match.group(1, 3, 4))) if match else None
