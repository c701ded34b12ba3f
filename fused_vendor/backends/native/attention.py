"""The three attention ops on our own Hopper kernels: one for few queries, one for many, or both in a chain.

Either kernel is right for any number of queries, so a configuration decides only the speed.
"""

from __future__ import annotations

import ctypes
import struct
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fused_vendor import build
from fused_vendor.backends.native import attention_decode as decode
from fused_vendor.backends.native import attention_params as abi
from fused_vendor.backends.native import attention_prefill as prefill
from fused_vendor.backends.native.attention_decode import DecodeTiles
from fused_vendor.backends.native.attention_params import UNBOUNDED, Packer
from fused_vendor.backends.native.attention_prefill import PrefillTiles
from fused_vendor.core.op import Implementation, Launch, Sizes, Tensors
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.attention import AttentionProblem, PackedAttentionProblem
from fused_vendor.core.reasons import Decline

MAX_HEAD_SIZE = 256
ANY_QUERIES = 2**31 - 1

P = TypeVar("P", bound=AttentionProblem | PackedAttentionProblem)
Run = Callable[..., Any]
Refit = Callable[[Sizes, bytes, tuple[int, ...]], Run]  # takes the sizes, and what a Packer makes of them


@dataclass(frozen=True)
class Config:
    decode: DecodeTiles | None
    prefill: PrefillTiles | None

    @property
    def name(self) -> str:
        return "+".join(each.name for each in (self.decode, self.prefill) if each)


_PREFILLS = list(dict.fromkeys(tiles for each in prefill.TILES.values() for tiles in each))
_PAIRS = [Config(first, second) for first in (None, *decode.TILES) for second in (None, *_PREFILLS)]
CONFIGS = {each.name: each for each in _PAIRS if each.name}


class NativeAttention(Implementation[P]):
    backend = "native"
    entries = (*decode.ENTRIES, *prefill.ENTRIES)
    layout: str
    inputs: tuple[str, ...]  # the field that each of the op's tensors goes to

    @abstractmethod
    def group(self, problem: P) -> int:
        """How many heads share their keys."""

    @abstractmethod
    def queries(self, problem: P) -> int:
        """The most that a sequence is expected to have."""

    @abstractmethod
    def largest_count(self, problem: P) -> int:
        """Of those that the kernels hold in 32 bits."""

    @abstractmethod
    def repeats_rows(self, problem: P) -> bool:
        """Whether q, k or v has a stride of 0, which TMA does not take."""

    @abstractmethod
    def sizes(self, problem: P) -> tuple[Sizes, Packer]: ...

    @abstractmethod
    def result(self, problem: P) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Its shape, and the order of its dimensions if that is not the plain one."""

    @abstractmethod
    def prefill_needs(self, problem: P, tiles: PrefillTiles) -> tuple[int, Callable[[Sizes], int]]:
        """How many heads go into a tile, and the bytes of workspace."""

    def is_masked(self, problem: P) -> bool:
        return False

    def has_summary(self, problem: P) -> bool:
        """Whether the mask's summary comes as one more tensor."""
        return False

    def may_be_mixed(self, problem: P) -> bool:
        """Whether short queries on long keys may lie among the long queries."""
        return False

    def few_queries(self, problem: P) -> int:
        """Up to this many, the decode kernel reads the keys once or twice. Hints are powers of two too."""
        return max(4, min(16, 64 // power_of_two_at_least(self.group(problem))))

    def decline(self, problem: P) -> Decline | None:
        width, operands = problem.q.shape[-1], (problem.q, problem.k, problem.v)
        if problem.dtype not in (torch.float16, torch.bfloat16):
            return Decline("unsupported_dtype", "it takes float16 and bfloat16 only")
        if problem.widest > MAX_HEAD_SIZE:
            return Decline("too_wide", f"the head size must be at most {MAX_HEAD_SIZE}")
        if width % 8 != 0 or width != problem.v.shape[-1]:
            return Decline("unsupported_shape", "q, k and v must have one head size, a multiple of 8")
        if 0 in problem.k.shape:
            return Decline("empty_reduction", "there must be at least one key")
        if not all(each.has_aligned_rows() for each in operands):
            return Decline("unaligned", "each head of q, k and v must be contiguous and 16-byte aligned")
        if self.largest_count(problem) >= UNBOUNDED:
            return Decline("too_large", f"the keys, and the heads of all queries, must be under {UNBOUNDED}")
        return self.decline_prefill(problem) if self.queries(problem) > self.few_queries(problem) else None

    def decline_prefill(self, problem: P) -> Decline | None:
        """The decode kernel has none of these limits, but is too slow to stand in."""
        start = f"with over {self.few_queries(problem)} queries,"
        if self.repeats_rows(problem):
            return Decline("unsupported_broadcast", f"{start} q, k and v must have no stride of 0")
        if not 1e-30 <= problem.scale <= 1e30:
            return Decline("unsupported_operand", f"{start} the scale must be from 1e-30 to 1e30")
        if (problem.softcap or 0) > prefill.MAX_SOFTCAP:
            return Decline("unsupported_operand", f"{start} softcap must be at most {prefill.MAX_SOFTCAP}")
        return None

    def accepts(self, problem: P, config: str) -> bool:
        if (chosen := CONFIGS.get(config)) is None or (width := problem.q.shape[-1]) > MAX_HEAD_SIZE:
            return False
        if chosen.decode and not chosen.decode.suits(width, self.is_masked(problem)):
            return False
        if chosen.prefill and (
            self.decline_prefill(problem) or chosen.prefill not in prefill.tiles_for(width)
        ):
            return False
        return not (chosen.decode and chosen.prefill and self.layout == "dense")

    def configs(self, problem: P) -> Sequence[str]:
        prefills = prefill.tiles_for(min(problem.q.shape[-1], MAX_HEAD_SIZE))
        listed = [Config(each, None) for each in decode.LISTED]
        listed += [Config(first, second) for first in (None, decode.SHORT) for second in prefills]
        return [each.name for each in listed if self.accepts(problem, each.name)]

    def default_config(self, problem: P) -> str:
        queries, width = self.queries(problem), problem.q.shape[-1]
        has_many = queries > self.few_queries(problem)
        rows = self.group(problem) * (1 if has_many else queries)
        is_tall = rows > decode.SHORT.rows and decode.TALL.suits(width, self.is_masked(problem))
        for_few = decode.TALL if is_tall else decode.SHORT
        if not has_many:
            return for_few.name
        for_many = prefill.default_tiles(width, self.is_masked(problem))
        return Config(for_few if self.may_be_mixed(problem) else None, for_many).name

    def candidates(self, problem: P) -> Sequence[str]:
        has_many = self.queries(problem) > self.few_queries(problem)
        return [name for name in self.configs(problem) if CONFIGS[name].prefill or not has_many]

    def builds(self, problem: P, config: str) -> Sequence[build.BuildSpec]:
        chosen, form = CONFIGS[config], (problem.dtype, self.layout, problem.q.shape[-1])
        first = [chosen.decode.spec(*form, self.is_masked(problem))] if chosen.decode else []
        return first + ([chosen.prefill.spec(*form)] if chosen.prefill else [])

    def prepare(self, problem: P, config: str) -> Launch:
        chosen, specs, (sizes, packer) = CONFIGS[config], self.builds(problem, config), self.sizes(problem)
        start = packer(sizes)[0]
        if not chosen.prefill:
            run, refit = self._decode(problem, chosen, specs[0], start)
            return Launch(run, "decode_attention", resized=lambda sizes, _: refit(sizes, *packer(sizes)))
        second, refit_second = self._prefill(problem, chosen, specs[-1], start, sizes)
        note = "a small launch may come first, to plan the tiles or to summarise the mask"
        if not chosen.decode:
            return Launch(
                second, "attend_prefill", 1, note, lambda sizes, _: refit_second(sizes, *packer(sizes))
            )
        first, refit_first = self._decode(problem, chosen, specs[0], start)

        def resized(sizes: Sizes, _: Tensors) -> Run:
            start, shape = packer(sizes)
            return self._chained(refit_first(sizes, start, shape), refit_second(sizes, start, shape))

        return Launch(self._chained(first, second), "decode_attention+attend_prefill", 2, note, resized)

    def _chained(self, first: Run, second: Run) -> Run:
        """Both write into one result, which the caller may have given after the inputs."""
        count = len(self.inputs) + 4
        return lambda *tensors: second(*tensors[:count], first(*tensors))

    def _launcher(
        self, problem: P, spec: build.BuildSpec, params: ctypes.Structure, more: Any, **options: Any
    ) -> Run:
        shape, order = self.result(problem)
        return build.launcher(
            spec,
            params,
            inputs=(
                "q.data",
                "k.data",
                "v.data",
                *self.inputs,
                "sinks",
                *["summary"] * self.has_summary(problem),
            ),
            outputs={"out.data": (shape, problem.dtype), **more},
            device_index=problem.device.index,
            order=order,
            **options,
        )

    def _decode(self, problem: P, config: Config, spec: build.BuildSpec, start: bytes) -> tuple[Run, Refit]:
        tiles = config.decode
        assert tiles
        few_queries = self.few_queries(problem) if config.prefill else ANY_QUERIES
        workspace = tiles.workspace_bytes(problem.q.shape[-1], problem.device.sm_count)
        rest = abi.options_of(problem, few_queries, clears_padding=not config.prefill)
        rest += struct.pack("2q", tiles.cluster, workspace)
        params = abi.DecodeParams.from_buffer_copy(start + rest)
        run = self._launcher(problem, spec, params, {}, workspace_bytes=workspace)
        return run, lambda _, start, shape: build.refitted(run, start + rest, (shape,))

    def _prefill(
        self, problem: P, config: Config, spec: build.BuildSpec, start: bytes, sizes: Sizes
    ) -> tuple[Run, Refit]:
        """Its workspace changes with the sizes, and so is a second output."""
        assert config.prefill
        pack, workspace_for = self.prefill_needs(problem, config.prefill)
        options = abi.options_of(
            problem, self.few_queries(problem) if config.decode else 0, clears_padding=True
        )
        workspace = workspace_for(sizes)
        params = abi.PrefillParams.from_buffer_copy(start + options + abi.PREFILL_END.pack(workspace, pack))
        run = self._launcher(problem, spec, params, {"workspace": ((workspace,), torch.uint8)})

        def refit(sizes: Sizes, start: bytes, shape: tuple[int, ...]) -> Run:
            workspace = workspace_for(sizes)
            params = start + options + abi.PREFILL_END.pack(workspace, pack)
            return _first_result(build.refitted(run, params, (shape, (workspace,))))

        return _first_result(run), refit


def _first_result(run: Run) -> Run:
    return lambda *tensors: run(*tensors)[0]
