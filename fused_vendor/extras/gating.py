"""Blending two maps by a gate, everywhere or on listed tiles."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.triton.tiles import GATE_COEFFICIENTS, TritonGate
from fused_vendor.core import checks
from fused_vendor.core.layouts import Output
from fused_vendor.core.op import MakeTensor, Sample, Tensors
from fused_vendor.extras import coefficients
from fused_vendor.extras import tile_grid as grid
from fused_vendor.extras.base import Coefficient
from fused_vendor.extras.tiles import TileOp
from fused_vendor.ops.arguments import flag, integer
from fused_vendor.ops.common import widened
from fused_vendor.ops.tensor_op import TensorOp
from fused_vendor.runtime import dispatch

GATE_NAMES = ("base", "heavy", "boundary", "uncertainty", *GATE_COEFFICIENTS)


def _check(base: Tensor, heavy: Tensor, boundary: Tensor, uncertainty: Tensor, *gate: Any) -> None:
    grid.check_map("base", base)
    checks.check_operand("heavy", heavy, base, *checks.DTYPES)  # under autocast, a convolution's is narrower
    checks.check_shape("heavy", heavy, base.shape)
    for name, tensor in (("boundary", boundary), ("uncertainty", uncertainty)):
        checks.check_operand(name, tensor, base, *checks.DTYPES)
        checks.check_broadcast(name, tensor, base, (base.shape[0], 1, *base.shape[2:]), *checks.DTYPES)
    coefficients.check(GATE_COEFFICIENTS, gate, base, 1)


def _blend(tensors: Tensors, numbers: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """The blended map and alpha."""
    base, heavy, boundary, uncertainty = map(widened, tensors[:4])
    boundary_weight, uncertainty_weight, bias = coefficients.joined(tensors[4:], numbers, base)
    alpha = torch.sigmoid(boundary_weight * boundary + uncertainty_weight * uncertainty + bias)
    alpha = alpha.expand(base.shape[0], 1, *base.shape[2:])
    blended, dtype = base + alpha * (heavy - base), tensors[0].dtype
    return blended.to(dtype).contiguous(), alpha.to(dtype).contiguous()


def _sample_maps(make: MakeTensor, *shape: int) -> tuple[Tensor, ...]:
    plane = (shape[0], 1, *shape[2:])
    return make(*shape), make(*shape), make(*plane), make(*plane)


class FusionGate(TensorOp):
    name = "fusion_gate"
    tensor_names = GATE_NAMES
    option_schema = ("float[] numbers",)
    implementations = (TritonGate(tiled=False),)

    def check(self, *arguments: Any) -> None:
        _check(*arguments[:-1])

    def reference(self, *arguments: Any) -> Tensor:
        return _blend(arguments[:-1], arguments[-1])[0]

    def results(self, base: Tensor, *_: Any) -> list[Output]:
        return [Output(base.shape, base.dtype)]

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        yield Sample("numbers", (*_sample_maps(make, 2, 11, 24, 32), 1.5, -0.7, 0.3))
        yield Sample("learned", (*_sample_maps(make, 2, 3, 7, 9), make(), make(1), make(1).float()))
        yield Sample("shared", (*_sample_maps(make, 2, 3, 16, 8)[:2], make(16, 8).float(), make(2, 1, 16, 1)))


class GatherGateScatter(TileOp):
    name, outputs = "gather_gate_scatter", 3
    tensor_names = (*GATE_NAMES, "ids", "levels")
    option_schema = ("int tile_size", "float[] numbers", "bool validate")
    implementations = (TritonGate(tiled=True),)

    def check(self, *arguments: Any) -> None:
        ids, levels, size = arguments[7:10]
        _check(*arguments[:7])
        grid.check_ids(arguments[0], ids, size, levels)

    def reference(self, *arguments: Any) -> tuple[Tensor, ...]:
        base, (ids, levels, size, numbers, _) = arguments[0], arguments[7:]
        winners = grid.winners_of(base, ids, levels, size)
        covered = grid.spread(winners >= 0, base, size)
        # A NaN outside the tiles must not reach the gate's gradients.
        maps = [torch.where(covered, each, 0) for each in arguments[:2]]
        blended, alpha = _blend((*maps, *arguments[2:7]), numbers)
        merged = torch.where(covered, blended, base).contiguous()
        return merged, grid.priority_of(base, winners, levels, size), alpha

    def results(self, base: Tensor, *arguments: Any) -> list[Output]:
        priority = grid.priority_output(base, levels=arguments[7])
        return [Output(base.shape, base.dtype), priority, grid.plane(base, base.dtype)]

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        maps = _sample_maps(make, 2, 11, 24, 32)
        ids = torch.tensor([[3, 7, 3], [11, 0, 4]], device=maps[0].device)
        levels = torch.tensor([[2, 0, 1], [5, 3, 4]], device=maps[0].device)
        yield Sample("numbers", (*maps, ids, 8, 1.5, -0.7, 0.3), {"validate": False})
        yield Sample("learned", (*maps, ids, 4, make(), make(1), make(1)), {"levels": levels})
        odd = _sample_maps(make, 2, 3, 6, 9)
        yield Sample("strays", (*odd, ids - 1, 3), {"levels": levels, "validate": False})


FUSION_GATE, GATHER_GATE_SCATTER = FusionGate(), GatherGateScatter()


@dispatch.register(FUSION_GATE)
def fusion_gate(
    base: Tensor,
    heavy: Tensor,
    boundary: Tensor,
    uncertainty: Tensor,
    boundary_weight: Coefficient = 1.0,
    uncertainty_weight: Coefficient = 1.0,
    bias: Coefficient = 0.0,
    *,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """base + alpha * (heavy - base), on maps [B, C, H, W].

    alpha is sigmoid(boundary_weight * boundary + uncertainty_weight * uncertainty + bias), on [B, 1, H, W].
    """
    gate, numbers = coefficients.split(GATE_COEFFICIENTS, (boundary_weight, uncertainty_weight, bias))
    return dispatch.call(
        FUSION_GATE, (base, heavy, boundary, uncertainty, *gate), (numbers,), backend, config
    )


@dispatch.register(GATHER_GATE_SCATTER)
def gather_gate_scatter(
    base: Tensor,
    heavy: Tensor,
    boundary: Tensor,
    uncertainty: Tensor,
    ids: Tensor,
    tile_size: int,
    boundary_weight: Coefficient = 1.0,
    uncertainty_weight: Coefficient = 1.0,
    bias: Coefficient = 0.0,
    *,
    levels: Tensor | None = None,
    validate: bool = True,
    backend: str = "auto",
    config: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """(merged, priority, alpha): the listed tiles of `fusion_gate`'s result, unpacked onto `base`.

    `priority` is as from `tile_unpack`. `alpha` covers the whole map.
    """
    gate, numbers = coefficients.split(GATE_COEFFICIENTS, (boundary_weight, uncertainty_weight, bias))
    tensors = base, heavy, boundary, uncertainty, *gate, ids, levels
    options = integer("tile_size", tile_size, 1), numbers, flag("validate", validate)
    return dispatch.call(GATHER_GATE_SCATTER, tensors, options, backend, config)
