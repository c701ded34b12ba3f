"""torchao's Float8Tensor, as the weight of F.linear."""

from typing import Any

import torch
import torch.nn.functional as F

from fused_vendor.core.checks import DTYPES
from fused_vendor.core.quantized import Quantized, unchecked
from fused_vendor.integrations import fp8
from fused_vendor.integrations.stand_ins import StandIn, made_up, made_up_scale
from fused_vendor.integrations.verdicts import Facts, Left, verdict

_LISTS_OF_FIELDS = (
    "tensor_data_names",
    "tensor_attribute_names",
    "optional_tensor_data_names",
    "optional_tensor_attribute_names",
)


def _check(facts: Facts) -> str:
    real: Any = StandIn(facts)
    cls, data, scale, of_x = real.__class__, real.qdata, real.scale, real.act_quant_kwargs
    if of_x is None:
        raise Left("it quantises only its weight, and the ops may quantise x too")
    if of_x.hp_value_lb is not None or of_x.hp_value_ub is not None:
        raise Left("it puts bounds on x's scale")
    fp8.check_dtypes(data, scale)
    if real.dtype not in DTYPES:
        raise Left("its values are not float32, bfloat16 or float16")
    is_x_taken = of_x.granularity.__class__.__name__ in ("PerRow", "PerTensor")
    if not (is_x_taken and data.dim() == 2 and scale.shape in ((1, 1), (data.shape[0], 1))):
        raise Left("its FP8 scales are not per tensor or per row of a matrix")

    rows = 1 if len(scale) == 1 and of_x.granularity.__class__.__name__ == "PerTensor" else fp8.N
    ours = unchecked(fp8.made_up_weight(), made_up_scale(rows, 1, seed=3), torch.float32)
    in_torch = type(real.kernel_preference).TORCH  # its other kernels need a GPU
    given = {".qdata": ours.data, ".scale": ours.scale, ".block_size": [fp8.N // rows, fp8.K]}
    given |= {".kernel_preference": in_torch, ".act_quant_kwargs.kernel_preference": in_torch}
    small = StandIn(facts, given | {".dtype": torch.float32})
    theirs = cls(
        **{name: getattr(small, name) for each in _LISTS_OF_FIELDS for name in getattr(cls, each, ())}
    )
    bias = made_up(fp8.N, seed=4).float()
    fp8.check_linear(lambda x: F.linear(x, theirs), ours, None)
    fp8.check_linear(lambda x: F.linear(x, theirs, bias), ours, bias)
    return "linear"


def read_weight(weight: Any) -> Quantized | str | None:
    """A record that shares its memory, or why the ops cannot stand in for it. None for any other weight."""
    if type(weight).__name__ != "Float8Tensor" or not type(weight).__module__.startswith("torchao."):
        return None
    reason, _, values = verdict(_check, weight)
    return reason or unchecked(values[".qdata"], values[".scale"], values[".dtype"])
