"""Tells what a single module computes. Names can mislead, so small modules are tried on test values."""

import copy
import re

import torch
import torch.nn.functional as F
from torch import nn

from fused_vendor.core.activations import ACTIVATIONS, activate
from fused_vendor.core.fp8_formats import is_fp8_linear

# Modules from these packages have no side effects, so it is safe to try them.
_LIBRARIES = ("torch.nn.modules.", "transformers.activations", "timm.layers.")
_PROBE_WIDTH = 8


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or stores_transposed(module) or is_fp8_linear(module)


def stores_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer whose weight is [in, out]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def drop_rate(module: nn.Module) -> float | None:
    """None unless the module is a dropout or an identity, which in eval mode do nothing."""
    cls = type(module)
    if cls is nn.Identity or cls is nn.Dropout:
        return getattr(module, "p", 0.0)
    if cls.__name__.endswith("DropPath") and cls.__module__.startswith(("timm.", "transformers.")):
        return getattr(module, "drop_prob", None) or 0.0
    return None


def activation_of(module: nn.Module) -> str | None:
    cls = type(module)
    is_candidate = cls.__module__.startswith(_LIBRARIES) and re.search("elu|silu", cls.__name__.lower())
    if not is_candidate or module.state_dict() or cls is nn.RReLU:
        return None
    # The large values expose clipping and leaks.
    large = torch.tensor([-1e9, 1e9], device="cpu")
    x = torch.cat([torch.linspace(-8, 8, 161, device="cpu"), large]).double()
    try:
        result = module.forward(x.clone())
    except (RuntimeError, TypeError):
        return None
    for name in ACTIVATIONS[1:]:
        if result.shape == x.shape and torch.allclose(result, activate(x, name), 1e-7, 1e-7):
            return name
    return None


def looks_like_norm(module: nn.Module) -> bool:
    name = type(module).__name__.lower()
    return isinstance(module, (nn.LayerNorm, nn.RMSNorm)) or name.endswith(("rmsnorm", "layernorm"))


def norm_of(module: nn.Module) -> tuple[bool, str] | None:
    """Whether the norm subtracts the mean, and the name of its epsilon. None if it is not one of ours."""
    eps_name = next((name for name in ("eps", "variance_epsilon") if hasattr(module, name)), None)
    parameters = dict(module.named_parameters())
    if eps_name is None or not set(module.state_dict()) <= {"weight", "bias"}:
        return None
    shape = getattr(module, "normalized_shape", None) or getattr(parameters.get("weight"), "shape", ())
    if not isinstance(shape, int) and len(shape) != 1:
        return None

    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
        for shape in ([_PROBE_WIDTH] * 4, _PROBE_WIDTH, _PROBE_WIDTH)
    )
    given = {name: value for name, value in (("weight", weight), ("bias", bias)) if name in parameters}
    probe, probe_shape = copy.copy(module), _PROBE_WIDTH if isinstance(shape, int) else (_PROBE_WIDTH,)
    vars(probe).update(
        {"_parameters": {**module._parameters, **given}, "normalized_shape": probe_shape, eps_name: 0.25}
    )
    expected = {True: F.layer_norm(x, [_PROBE_WIDTH], given.get("weight"), given.get("bias"), 0.25)}
    if "bias" not in given:
        expected[False] = F.rms_norm(x, [_PROBE_WIDTH], given.get("weight"), 0.25)
    try:
        result = type(module).forward(probe, x)
        matches = [centred for centred in expected if torch.allclose(result, expected[centred], 1e-5, 1e-5)]
        return (matches[0], eps_name) if matches else None
    except Exception:  # other people's code can object to the probe in any way
        return None
