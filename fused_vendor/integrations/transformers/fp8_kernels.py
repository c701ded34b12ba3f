"""Plain torch in place of the FP8 products that transformers fetches from the Hub, while a check runs."""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core.formats.fp8 import FORMAT
from fused_vendor.core.schemes import SPAN
from fused_vendor.integrations.stand_ins import grouped_product

_lock = threading.Lock()


# These take only the arguments that we know the meaning of, so a new one fails the check.
def _matmul(
    x: Tensor, data: Tensor, scale: Tensor, block_size: Any, dtype: Any, activation_scale: Any
) -> Tensor:
    """The ops quantise x by its own values, so a stored scale for it is of no use to them."""
    return (x.double() @ _wide(data, scale, block_size).T).to(dtype)


def _batched(x: Tensor, data: Tensor, scale: Tensor, block_size: Any, expert_ids: Tensor) -> Tensor:
    pairs = zip(x, expert_ids.tolist(), strict=True)
    return torch.stack([_wide(data[each], scale[each], block_size) @ row for row, each in pairs])


def _grouped(
    x: Tensor, data: Tensor, scale: Tensor, offsets: Tensor, tokens_per_expert: Tensor, block_size: Any
) -> Tensor:
    return grouped_product(x, (_wide(*each, block_size).T for each in zip(data, scale, strict=True)), offsets)


def _wide(data: Tensor, scale: Tensor, block_size: Any) -> Tensor:
    if (scale.numel() != 1) if block_size is None else (*block_size,) != (SPAN, SPAN):
        raise ValueError(f"its blocks are {block_size}")
    return FORMAT.dequantize(torch.float64, data, scale)


_KERNELS = SimpleNamespace(matmul=_matmul, batched_matmul=_batched, grouped_matmul=_grouped)
_ANSWERS = {"load_finegrained_fp8_kernel": _KERNELS, "is_deepgemm_loadable": False}


@contextmanager
def in_plain_torch() -> Iterator[None]:
    """Only for this thread: any other still gets the library's own."""
    names, thread = vars(sys.modules["transformers.integrations.finegrained_fp8"]), threading.get_ident()

    def answer(name: str, *args: Any, **kwargs: Any) -> Any:
        return _ANSWERS[name] if threading.get_ident() == thread else own[name](*args, **kwargs)

    with _lock:
        own = {name: names[name] for name in _ANSWERS}
        names.update({name: functools.partial(answer, name) for name in _ANSWERS})
        try:
            yield
        finally:
            names.update(own)
