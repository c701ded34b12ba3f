"""Argument checks that ops share. They also run on fake tensors with symbolic shapes."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.core.torch_private import DISABLED_TORCH_FUNCTION

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_PLAIN_HANDLER = vars(torch.Tensor)["__torch_function__"].__func__


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary array of values."""
    return tensor.layout == torch.strided and not tensor.is_nested and not is_causal_bias(tensor)


def is_causal_bias(value: Any) -> bool:
    """torch's causal masks are tensors in name only: their memory is never written."""
    # Importing their module takes seconds, and whoever has such a mask has done so.
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(value, module.CausalBias)


def redefines_functions(tensor: torch.Tensor | None) -> bool:
    """Such a subclass may mean other values than it stores, and knows torch's functions but not ours."""
    kind: Any = type(tensor)
    if tensor is None or kind is torch.Tensor or kind is torch.nn.Parameter:
        return False
    handler = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    return handler is not _PLAIN_HANDLER and handler is not DISABLED_TORCH_FUNCTION


def check_tensor(name: str, tensor: Any, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(tensor, torch.Tensor):
        kind = type(tensor).__name__
        hint = ". A GEMM's weights may be Quantized if all are, and only then x" * (kind == "Quantized")
        raise TypeError(f"{name} must be a tensor, got {kind}{hint}")
    if is_causal_bias(tensor):
        raise TypeError(
            f"{name} must be a dense tensor, got a CausalBias, which only attention's mask may be"
        )
    if not is_dense(tensor):
        kind = "a nested tensor" if tensor.is_nested else f"layout {tensor.layout}"
        raise TypeError(f"{name} must be a dense tensor, got {kind}")
    if tensor.dtype not in dtypes:
        allowed = " or ".join(dict.fromkeys([dtype_name(dtype) for dtype in dtypes]))
        raise TypeError(f"{name} must have dtype {allowed}, got {dtype_name(tensor.dtype)}")


def check_input(x: Any) -> None:
    check_tensor("x", x, DTYPES)
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension, got a scalar")


def check_operand(name: str, tensor: Any, x: torch.Tensor, *other_dtypes: torch.dtype) -> None:
    """`tensor` must be on x's device, and have x's dtype or one of the others."""
    check_tensor(name, tensor, (x.dtype, *other_dtypes))
    check_device(name, tensor, x)


def check_device(name: str, tensor: torch.Tensor, x: torch.Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(f"{name} must be on {x.device}, as the first tensor is, got {tensor.device}")


def check_dims(name: str, tensor: torch.Tensor, *forms: str) -> None:
    """Each form names the dimensions, as "B, K" does."""
    if tensor.dim() not in [form.count(",") + 1 for form in forms]:
        needed = " or ".join([f"[{form}]" for form in forms])
        raise ValueError(f"{name} must have shape {needed}, got {list(tensor.shape)}")


def check_shape(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def check_vector(name: str, tensor: Any, x: torch.Tensor, length: int, *other_dtypes: torch.dtype) -> None:
    if tensor is not None:
        check_operand(name, tensor, x, *other_dtypes)
        check_shape(name, tensor, (length,))


def check_weight_shape(name: str, weight: Any, features: int) -> None:
    if len(weight.shape) != 2 or weight.shape[1] != features:
        hint = f". For weights stored as [K, N], pass {name}.T" * isinstance(weight, torch.Tensor)
        raise ValueError(f"{name} must have shape [N, {features}], got {list(weight.shape)}{hint}")


def check_broadcast(
    name: str, tensor: Any, x: torch.Tensor, shape: Sequence[int], *other_dtypes: torch.dtype
) -> None:
    if tensor is None:
        return
    check_operand(name, tensor, x, *other_dtypes)
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or not all([size == full or size == 1 for size, full in pairs]):
        raise ValueError(f"{name} must broadcast to shape {list(shape)}, got {list(tensor.shape)}")


def check_activation(activation: Any) -> None:
    check_choice("activation", activation, ACTIVATIONS)


def check_number(name: str, value: Any, least: float = -math.inf) -> None:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_choice(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def result_dtype(x: torch.Tensor, residual: torch.Tensor | None) -> torch.dtype:
    # torch's promotion lets a tensor with no dimensions count as a scalar.
    return x.dtype if residual is None or residual.dim() == 0 else residual.dtype
