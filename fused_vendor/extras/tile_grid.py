"""The grid of cells on a [B, C, H, W] map, and the ids that name them: checks and plain-torch helpers."""

from typing import Any

import torch
from torch import Tensor

from fused_vendor.core import checks
from fused_vendor.core.layouts import Output
from fused_vendor.core.torch_private import is_stream_capturing

INDEX_DTYPES = (torch.int32, torch.int64)
UNCOVERED = -1


def check_map(name: str, x: Any) -> None:
    checks.check_tensor(name, x, checks.DTYPES)
    checks.check_dims(name, x, "B, C, H, W")


def check_ids(x: Tensor, ids: Any, size: int, levels: Any = None, size_name: str = "tile_size") -> None:
    sides = list(x.shape[2:])
    if size < 1 or sides[0] % size or sides[1] % size:
        raise ValueError(f"{size_name} must divide the map's height and width {sides}, got {size}")
    for name, tensor in (("ids", ids), *([] if levels is None else [("levels", levels)])):
        checks.check_tensor(name, tensor, INDEX_DTYPES)
        checks.check_device(name, tensor, x)
        checks.check_dims(name, tensor, "B, K")
        checks.check_shape(name, tensor, (x.shape[0], ids.shape[1]))


def cell_count(x: Tensor, size: int) -> int:
    return (x.shape[2] // size) * (x.shape[3] // size)


def check_id_values(x: Tensor, ids: Tensor, size: int, *, distinct: bool = False) -> None:
    """Reads the ids, so it waits for the GPU."""
    if ids.numel() == 0 or ids.is_meta:
        return
    if ids.is_cuda and is_stream_capturing():
        raise ValueError(
            "validate must be False while a CUDA graph is captured, since the check synchronises"
        )
    ordered = ids.sort().values if distinct else ids
    repeats = [(ordered[:, 1:] == ordered[:, :-1]).any()] if distinct else []
    lowest, highest, *repeated = map(int, torch.stack([*ids.aminmax(), *repeats]).cpu())
    cells = cell_count(x, size)
    if lowest < 0 or highest >= cells:
        raise ValueError(f"ids must be from 0 to {cells - 1}, got {lowest if lowest < 0 else highest}")
    if any(repeated):
        row, place = (ordered[:, 1:] == ordered[:, :-1]).nonzero()[0].tolist()
        twice = int(ordered[row, place])
        raise ValueError(f"ids must be distinct in each row, got {twice} twice in row {row}")


def to_cells(x: Tensor, size: int) -> Tensor:
    """[B, cells, C, size, size]"""
    batch, channels, height, width = x.shape
    split = x.reshape(batch, channels, height // size, size, width // size, size)
    return split.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)


def from_cells(cells: Tensor, like: Tensor) -> Tensor:
    (batch, _, channels, size, _), (height, width) = cells.shape, like.shape[2:]
    split = cells.reshape(batch, height // size, width // size, channels, size, size)
    return split.permute(0, 3, 1, 4, 2, 5).reshape(batch, channels, height, width)


def spread(per_cell: Tensor, like: Tensor, size: int) -> Tensor:
    """[B, cells] as a [B, 1, H, W] map."""
    return from_cells(per_cell[:, :, None, None, None].expand(-1, -1, 1, size, size), like).contiguous()


def pick(table: Tensor, index: Tensor, absent: int) -> Tensor:
    """table[b, index[b, i]], or `absent` where the index is out of range."""
    count = table.shape[1]
    padded = torch.cat([table, table.new_full((table.shape[0], 1, *table.shape[2:]), absent)], 1)
    rows = torch.arange(table.shape[0], device=table.device)[:, None]
    return padded[rows, torch.where((index >= 0) & (index < count), index, count)]


def winners_of(x: Tensor, ids: Tensor, levels: Tensor | None, size: int) -> Tensor:
    """For each cell, the position in `ids` of the tile that it shows, or UNCOVERED."""
    cells = cell_count(x, size)
    slots = torch.where((ids >= 0) & (ids < cells), ids, cells).long()  # the last slot takes ids out of range
    order = torch.arange(ids.shape[1], device=ids.device).expand_as(slots)

    def highest(values: Tensor) -> Tensor:
        table = values.new_full((ids.shape[0], cells + 1), UNCOVERED)
        return table.scatter_reduce(1, slots, values, "amax", include_self=False)

    if levels is not None:
        order = torch.where(levels == highest(levels).gather(1, slots), order, UNCOVERED)
    return highest(order)[:, :cells]


def priority_of(x: Tensor, winners: Tensor, levels: Tensor | None, size: int) -> Tensor:
    return spread(winners.clamp(max=0).int() if levels is None else pick(levels, winners, UNCOVERED), x, size)


def plane(x: Tensor, dtype: torch.dtype) -> Output:
    return Output((x.shape[0], 1, *x.shape[2:]), dtype)


def priority_output(x: Tensor, levels: Tensor | None) -> Output:
    return plane(x, torch.int32 if levels is None else levels.dtype)
