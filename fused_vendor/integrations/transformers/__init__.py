"""transformers' layers. They are known by name, so that it is not imported."""

from torch import nn


def stores_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer whose weight is [in, out]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


# Its operators that compute what one of torch's does. It traces grouped products to this, except in bfloat16.
OPERATOR_SYNONYMS = {"transformers.grouped_mm_fallback": "_grouped_mm"}
# The package that chooses its layers' kernels. Its eager code cannot be traced, and does the same.
TOLD_OF_TRACING = ("kernels",)
# Their `lru_cache` only saves time, and their `try` is only for devices that lack an operator.
TRUSTED_IN_TRACES = ("transformers", "diffusers")
