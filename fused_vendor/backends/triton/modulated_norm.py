"""The norm with a weight and a bias for each batch. It takes the plain norm's tiles, one row at a time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fused_vendor.backends.triton.calls import Integer, KernelCall
from fused_vendor.backends.triton.launch import Run, TritonImplementation
from fused_vendor.backends.triton.rows import Tile, TritonNorm
from fused_vendor.core.op import Resize, Sizes, Tensors
from fused_vendor.core.problems.rows import ModulatedProblem
from fused_vendor.core.reasons import Decline

_PLAIN = TritonNorm()


def _with_one_row(name: str) -> str:
    tile = Tile.named(name)
    return Tile(1, tile.cols, max(1, tile.warps // tile.rows)).name


class TritonModulatedNorm(TritonImplementation[ModulatedProblem]):
    entries = (("triton_kernels/modulated_norm.py", "modulated_norm"),)

    def decline(self, problem: ModulatedProblem) -> Decline | None:
        return _PLAIN.decline(problem.plain)

    def configs(self, problem: ModulatedProblem) -> Sequence[str]:
        return [*dict.fromkeys(map(_with_one_row, _PLAIN.configs(problem.plain)))]

    def kernel_calls(self, problem: ModulatedProblem, config: str) -> Sequence[KernelCall]:
        plain = problem.plain
        (call,) = _PLAIN.kernel_calls(plain, config)
        own = {
            "length": Integer(plain.shape[1], bits=32),
            "batch_strides": tuple(map(Integer.aligned, problem.batch_strides)),
            "CENTRED": problem.centred,
        }
        names = dict.fromkeys(("module", "kernel"), "modulated_norm")
        return [replace(call, **names, scalars=call.scalars | own, varying=("row_count", "length"))]  # type: ignore[arg-type]

    def resizer(self, problem: ModulatedProblem, config: str, runs: Sequence[partial[Any]]) -> Resize:
        width, run = problem.plain.width, runs[0].func

        def resized(sizes: Sizes, _: Tensors) -> Run:
            _, batch, length = sizes
            outputs = [((batch, length, width), (length * width, width, 1), problem.dtype)]
            return partial(run, batch * length, (batch * length, length), (), outputs)

        return resized
