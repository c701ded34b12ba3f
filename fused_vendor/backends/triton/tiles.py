"""The tile ops and the fusion gate."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fused_vendor.backends.triton.calls import Caller, Integer, KernelCall, entries_in
from fused_vendor.backends.triton.launch import Run
from fused_vendor.backends.triton.rows import Tile
from fused_vendor.backends.triton.tensors import TritonTensors, coefficients, extents, strides, tile_count
from fused_vendor.core.layouts import Output
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.tensors import TensorProblem

GATE_COEFFICIENTS = ("boundary_weight", "uncertainty_weight", "bias")
WINNERS_BLOCK = 1024
# Each program of pack_op_unpack reads all ids, so it takes at least this many pixels for each.
PIXELS_PER_ID = 8


def _tile_size(problem: TensorProblem) -> int:
    tiles = problem.operands.get("tiles")
    return tiles.shape[-1] if tiles else problem.options.get("tile_size", 1)


def _count(problem: TensorProblem) -> int:
    return problem.operands["ids"].shape[1] if "ids" in problem.operands else 0


class TritonMap(TritonTensors):
    def counts(self, problem: TensorProblem) -> Sequence[int]:
        batch, channels, height, width = problem.first.shape
        elements = channels * _tile_size(problem) ** 2
        return batch * max(channels, height, _count(problem)), height * width, elements

    def tile(self, problem: TensorProblem) -> Tile:
        """Channels by pixels."""
        rows = min(8, power_of_two_at_least(problem.first.shape[1]))
        return Tile(rows, min(1024, 4096 // rows), 4)

    def map_launch(self, problem: TensorProblem, kernel: str, config: str) -> Caller:
        tile, (batch, channels, height, width) = Tile.named(config), problem.first.shape
        launch = self.launch(problem, kernel, batch * tile_count(tile, channels, height * width), tile)
        return partial(launch, sizes=extents(channels, height, width), T=_tile_size(problem))

    def winners_call(self, problem: TensorProblem) -> KernelCall:
        """Makes a table of which tile each cell of the map shows."""
        batch, _, height, width = problem.first.shape
        cells = height * width // _tile_size(problem) ** 2
        has_levels = "levels" in problem.operands
        return self.launch(problem, "tile_winners", batch, {"num_warps": 8})(
            "ids",
            "levels",
            outputs=[Output((batch, cells), dtype) for dtype in (torch.int32, torch.int64)[: 1 + has_levels]],
            strides=(strides(problem, "ids"), strides(problem, "levels")),
            count=Integer(_count(problem), bits=32),
            cells=Integer(cells, bits=32),
            BLOCK=WINNERS_BLOCK,
            **({} if has_levels else {"best": None}),
        )


def _winners(run: Run, ids: torch.Tensor, levels: torch.Tensor | None) -> torch.Tensor:
    return run(ids, None) if levels is None else run(ids, levels)[0]


class TritonTilePack(TritonMap):
    entries = entries_in("tiles", "tile_pack")

    def tile(self, problem: TensorProblem) -> Tile:
        elements = power_of_two_at_least(math.prod(problem.results[0].shape[2:]))
        return Tile.of(min(2048, max(256, elements)), 1, 16)

    def kernel_calls(self, problem: TensorProblem, config: str) -> Sequence[KernelCall]:
        tile, shape = Tile.named(config), problem.results[0].shape
        programs = tile_count(tile, shape[0] * shape[1], math.prod(shape[2:]))
        call = self.launch(problem, "tile_pack", programs, tile)(
            "input",
            "ids",
            strides=(strides(problem, "input"), strides(problem, "ids")),
            sizes=extents(*problem.first.shape[1:]),
            count=Integer(shape[1], bits=32),
            T=shape[-1],
            BLOCK=tile.cols,
        )
        return [call]


class TritonTileUnpack(TritonMap):
    entries = entries_in("tiles", "tile_unpack", "tile_winners")

    def kernel_calls(self, problem: TensorProblem, config: str) -> Sequence[KernelCall]:
        winners, names = self.winners_call(problem), ("base", "tiles", "levels")
        steps = tuple(strides(problem, name) for name in names)
        unpack = self.map_launch(problem, "tile_unpack", config)
        return [winners, unpack(*names, winners.outputs[0], strides=steps)]

    def join(self, problem: TensorProblem, config: str, runs: Sequence[Run]) -> Run:
        return lambda base, tiles, ids, levels: runs[1](base, tiles, levels, _winners(runs[0], ids, levels))


class TritonGate(TritonMap):
    """`fusion_gate`, and with ids `gather_gate_scatter`."""

    def __init__(self, *, tiled: bool) -> None:
        self.tiled = tiled
        self.entries = entries_in("tiles", "fusion_gate", *["tile_winners"] * tiled)

    def kernel_calls(self, problem: TensorProblem, config: str) -> Sequence[KernelCall]:
        maps = ("base", "heavy", "boundary", "uncertainty")
        steps = *[strides(problem, name, problem.first.shape) for name in maps], strides(problem, "levels")
        given = coefficients(problem, *GATE_COEFFICIENTS)
        launch = self.map_launch(problem, "fusion_gate", config)
        gate = partial(launch, *maps, *GATE_COEFFICIENTS, strides=steps, given=given)
        if not self.tiled:
            return [gate(levels=None, winners=None, priority=None, alphas=None)]
        winners = self.winners_call(problem)
        return [winners, gate("levels", winners.outputs[0])]

    def join(self, problem: TensorProblem, config: str, runs: Sequence[Run]) -> Run:
        def run(*tensors: Any) -> Any:
            *others, ids, levels = tensors
            return runs[1](*others, levels, _winners(runs[0], ids, levels))

        return run if self.tiled else runs[0]


class TritonPackOpUnpack(TritonMap):
    entries = entries_in("tiles", "pack_op_unpack", "tile_winners")

    def tile(self, problem: TensorProblem) -> Tile:
        """Lines by pixels. The pixels of one line may touch at most 31 cells."""
        width = problem.first.shape[3]
        cols = min(256, power_of_two_at_least(width), power_of_two_at_least(15 * _tile_size(problem)))
        while cols > 64 and -width % cols > width // 4:
            cols //= 2
        return Tile(4096 // cols, cols, 4)

    def kernel_calls(self, problem: TensorProblem, config: str) -> Sequence[KernelCall]:
        tile, (batch, channels, height, width) = Tile.named(config), problem.first.shape
        size, count = _tile_size(problem), _count(problem)
        blocks = math.ceil(channels * size / tile.rows)
        # Where the ids outnumber all the values that a program can take, they are first made a table.
        table = [self.winners_call(problem)] if count > channels * size * tile.cols else []
        steps = 1 if table else min(blocks, max(1, PIXELS_PER_ID * count // (tile.rows * tile.cols)))
        programs = batch * (height // size) * math.ceil(blocks / steps) * math.ceil(width / tile.cols)
        inputs = "input", "ids", *"abcd", table[0].outputs[0] if table else None
        call = self.launch(problem, "pack_op_unpack", programs, tile)(
            *inputs,
            strides=(strides(problem, "input"), strides(problem, "ids")),
            given=coefficients(problem, *"abcd"),
            sizes=extents(channels, height, width),
            count=Integer(count, bits=32),
            steps=1 if steps == 1 else Integer(steps, bits=32),
            T=size,
            IDS=512 if problem.device.kind != "cpu" else 16,  # the interpreter reduces element by element
        )
        return [*table, call]

    def join(self, problem: TensorProblem, config: str, runs: Sequence[Run]) -> Run:
        return lambda x, ids, *terms: runs[-1](x, ids, *terms, runs[0](ids, None) if len(runs) > 1 else None)
