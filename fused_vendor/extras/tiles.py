"""Taking square tiles out of a map, and putting them back."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.triton.tiles import TritonPackOpUnpack, TritonTilePack, TritonTileUnpack
from fused_vendor.core import checks
from fused_vendor.core.layouts import Output
from fused_vendor.core.op import MakeTensor, Options, Sample, Tensors
from fused_vendor.core.traits import ChecksValues
from fused_vendor.extras import coefficients
from fused_vendor.extras import tile_grid as grid
from fused_vendor.extras.base import Coefficient
from fused_vendor.ops.arguments import flag, integer
from fused_vendor.ops.common import widened
from fused_vendor.ops.tensor_op import TensorOp
from fused_vendor.runtime import dispatch

UNCHECKED = {"validate": False}


class TileOp(TensorOp, ChecksValues):
    """An op on the tiles that `ids` lists. Its first tensor is the map, and its last option `validate`."""

    needs_distinct_ids = False

    def tile_size(self, tensors: Tensors, options: Options) -> int:
        return options[0]

    def value_check(self, options: Options) -> Callable[..., None] | None:
        def check(*tensors: Tensor) -> None:
            ids, size = tensors[self.tensor_names.index("ids")], self.tile_size(tensors, options)
            grid.check_id_values(tensors[0], ids, size, distinct=self.needs_distinct_ids)

        return check if options[-1] else None


class TilePack(TileOp):
    name = "tile_pack"
    tensor_names = ("input", "ids")
    option_schema = ("int tile_size", "bool validate")
    implementations = (TritonTilePack(),)

    def check(self, x: Tensor, ids: Tensor, size: int, validate: bool) -> None:
        grid.check_map("input", x)
        grid.check_ids(x, ids, size)

    def reference(self, x: Tensor, ids: Tensor, size: int, validate: bool) -> Tensor:
        return grid.pick(grid.to_cells(x, size), ids, 0).contiguous()

    def results(self, x: Tensor, ids: Tensor, size: int, validate: bool) -> list[Output]:
        return [Output((*ids.shape, x.shape[1], size, size), x.dtype)]

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        x = make(2, 5, 24, 32)
        ids = partial(torch.tensor, device=x.device)
        yield Sample("strays", (x, ids([[3, -1, 11], [12, 0, 2**40]]), 8), UNCHECKED)
        yield Sample("repeats", (x, ids([[47, 5, 5], [0, 9, 8]]).int(), 4))
        yield Sample("odd", (make(1, 9, 15, 40).permute(0, 3, 1, 2), ids([[14, 7]]), 3), UNCHECKED)


class TileUnpack(TileOp):
    name, outputs = "tile_unpack", 2
    tensor_names = ("base", "tiles", "ids", "levels")
    option_schema = ("bool validate",)
    implementations = (TritonTileUnpack(),)

    def check(self, base: Tensor, tiles: Tensor, ids: Tensor, levels: Tensor | None, validate: bool) -> None:
        grid.check_map("base", base)
        checks.check_operand("tiles", tiles, base)
        checks.check_dims("tiles", tiles, "B, K, C, t, t")
        grid.check_ids(base, ids, tiles.shape[-1], levels, "tiles' size")
        checks.check_shape("tiles", tiles, (*ids.shape, base.shape[1], tiles.shape[-1], tiles.shape[-1]))

    def tile_size(self, tensors: Tensors, options: Options) -> int:
        return tensors[1].shape[-1]

    def reference(self, base: Tensor, tiles: Tensor, ids: Tensor, levels: Any, _: bool) -> Tensors:
        size = tiles.shape[-1]
        winners = grid.winners_of(base, ids, levels, size)
        shown = grid.from_cells(grid.pick(tiles, winners, 0), base)
        merged = torch.where(grid.spread(winners >= 0, base, size), shown, base)
        return merged.contiguous(), grid.priority_of(base, winners, levels, size)

    def results(self, base: Tensor, tiles: Tensor, ids: Tensor, levels: Any, validate: bool) -> list[Output]:
        return [Output(base.shape, base.dtype), grid.priority_output(base, levels)]

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        base = make(2, 5, 24, 32)
        ids = torch.tensor([[3, 7, 3, 3], [11, 0, 11, 4]], device=base.device)
        levels = torch.tensor([[2, 0, 2, 1], [5, -3, 4, 1]], device=base.device)
        strays = torch.tensor([[3, -1, 3, 12], [2**40, 0, 11, -12]], device=base.device)
        yield Sample("strays", (base, make(2, 4, 5, 8, 8), strays), UNCHECKED)
        yield Sample("levels", (base, make(2, 4, 5, 8, 8), ids, levels))
        yield Sample("odd", (make(2, 11, 9, 15), make(2, 4, 11, 3, 3).mT, ids.int(), levels.int()), UNCHECKED)


class PackOpUnpack(TileOp):
    name = "pack_op_unpack"
    tensor_names = ("input", "ids", "a", "b", "c", "d")
    option_schema = ("int tile_size", "float[] numbers", "bool validate")
    implementations = (TritonPackOpUnpack(),)
    needs_distinct_ids = True

    def check(self, x: Tensor, ids: Tensor, *arguments: Any) -> None:
        grid.check_map("input", x)
        grid.check_ids(x, ids, arguments[4])
        coefficients.check(self.tensor_names[2:], arguments[:4], x, x.shape[1])

    def reference(self, x: Tensor, ids: Tensor, *arguments: Any) -> Tensor:
        size, numbers, _ = arguments[4:]
        listed = grid.spread(grid.winners_of(x, ids, None, size) >= 0, x, size)
        wide = widened(torch.where(listed, x, 0))  # a NaN elsewhere must not reach the gradients
        a, b, c, d = [each.reshape(-1, 1, 1) for each in coefficients.joined(arguments[:4], numbers, wide)]
        return torch.where(listed, ((a * wide + b) * (c * wide + d).relu()).to(x.dtype), x).contiguous()

    def results(self, x: Tensor, *_: Any) -> list[Output]:
        return [Output(x.shape, x.dtype)]

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        x = make(2, 5, 24, 32)
        ids = torch.tensor([[3, 4, 11], [0, 7, 2]], device=x.device)
        strays = torch.tensor([[3, -1, 12], [2**32, 7, 7]], device=x.device)
        yield Sample("strays", (x, strays, 8, 1.5, -0.25, -0.5, 0.75), UNCHECKED)
        yield Sample("per_channel", (x, ids, 4, make(5), make(5).float(), make(1), make(5)))
        many = torch.tensor([list(range(0, 768, 3))], device=x.device)
        yield Sample("many_ids", (make(1, 2, 24, 32), many, 1, make(2), 0.5), UNCHECKED)
        yield Sample("odd", (make(2, 7, 6, 150), ids.int() * 9, 3, make(), 1, 2, 0.5), UNCHECKED)


TILE_PACK, TILE_UNPACK, PACK_OP_UNPACK = TilePack(), TileUnpack(), PackOpUnpack()


@dispatch.register(TILE_PACK)
def tile_pack(
    input: Tensor,
    ids: Tensor,
    tile_size: int,
    *,
    validate: bool = True,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """The tiles [B, K, C, t, t] of a map [B, C, H, W] that have the row-major `ids` [B, K].

    `validate` refuses an id out of range, and synchronises. Without it, such an id gives a tile of zeros.
    """
    options = integer("tile_size", tile_size, 1), flag("validate", validate)
    return dispatch.call(TILE_PACK, (input, ids), options, backend, config)


@dispatch.register(TILE_UNPACK)
def tile_unpack(
    base: Tensor,
    tiles: Tensor,
    ids: Tensor,
    levels: Tensor | None = None,
    *,
    validate: bool = True,
    backend: str = "auto",
    config: str | None = None,
) -> tuple[Tensor, Tensor]:
    """(a copy of `base` with the tiles on it, each pixel's winning level as [B, 1, H, W]).

    Of tiles with one id, the highest level wins, and then the last. Levels default to 0; a pixel with no tile
    has -1. Without `validate`, a tile whose id is out of range is ignored.
    """
    options = (flag("validate", validate),)
    return dispatch.call(TILE_UNPACK, (base, tiles, ids, levels), options, backend, config)


@dispatch.register(PACK_OP_UNPACK)
def pack_op_unpack(
    input: Tensor,
    ids: Tensor,
    tile_size: int,
    a: Coefficient = 1.0,
    b: Coefficient = 0.0,
    c: Coefficient = 1.0,
    d: Coefficient = 0.0,
    *,
    validate: bool = True,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """A copy of the map in which each x of the listed tiles is (a * x + b) * relu(c * x + d).

    A coefficient is a number, or a tensor [C]. `validate` also refuses an id that is listed twice.
    """
    tensors, numbers = coefficients.split("abcd", (a, b, c, d))
    options = integer("tile_size", tile_size, 1), numbers, flag("validate", validate)
    return dispatch.call(PACK_OP_UNPACK, (input, ids, *tensors), options, backend, config)
