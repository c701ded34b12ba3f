"""The activations that ops accept, and what each means in plain torch."""

import torch
import torch.nn.functional as F

# A kernel receives the position in this tuple.
ACTIVATIONS = (None, "gelu", "gelu_tanh", "quick_gelu", "silu", "relu")


def activate(x: torch.Tensor, activation: str | None) -> torch.Tensor:
    if activation == "gelu":
        return F.gelu(x)
    if activation == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    if activation == "quick_gelu":
        return x * torch.sigmoid(1.702 * x)
    if activation == "silu":
        return F.silu(x)
    if activation == "relu":
        return F.relu(x)
    if activation is not None:
        raise NotImplementedError(f"{activation!r} has no branch in core.activations.activate")
    return x
