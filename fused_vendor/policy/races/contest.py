"""One race: checks a rewrite against torch and times the two, at each size that its graph may serve."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_vendor.core.contexts import relaxed_capture
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.reasons import BackendError
from fused_vendor.patterns import effects
from fused_vendor.patterns.replay import effect_of
from fused_vendor.patterns.spellings import name_of
from fused_vendor.patterns.values import tensors_of, value_of
from fused_vendor.policy.races import rivals, runnable, stopwatch
from fused_vendor.policy.races.excerpts import CannotRace, Excerpt
from fused_vendor.policy.races.operands import blanks_for, bytes_of, check_no_indices, made_up
from fused_vendor.policy.races.rivals import Rival
from fused_vendor.policy.races.sizes import Values
from fused_vendor.tools.accuracy import Yardstick
from fused_vendor.tools.timing import input_set_count

# A winner is no slower at any size, and this many times as fast in the mean.
CLEARLY = 1.05
# Our error may be this many times what the accuracy contract allows. A broken kernel's is far more.
SLACK = 2
# A size is left out if its tensors take this much more than at the smallest, as a head's logits may.
MOST_EXTRA_BYTES = 2**30
# A check holds the tensors in float32 too, and must leave room for the process's other threads.
ROOM_NEEDED = 4
MOST_SETS = 16
JUDGED_AT_ONCE = 2**22  # values, since a yardstick works in float64
_COULD_CHANGE = ("build_failed", "load_failed", "cache_not_writable")


class Verdict(NamedTuple):
    finding: str
    backend: str | None = None  # the winner, if it is one of ours


@dataclass(frozen=True)
class _Heat:
    """The race at one size."""

    blanks: list[Any]
    shape: str
    bytes: int


def _widened(operand: Any) -> Any:
    return operand.float() if isinstance(operand, Tensor) and operand.is_floating_point() else operand


def _fault(results: Sequence[Tensor], eager: Sequence[Tensor], exact: Sequence[Tensor]) -> str | None:
    for tensors in zip(results, eager, exact, strict=True):
        if tensors[0].shape != tensors[1].shape:
            return f"its result is {list(tensors[0].shape)}, not {list(tensors[1].shape)}"
        narrowest = min(tensors[1].dtype, torch.bfloat16, key=lambda dtype: dtype.itemsize)
        count = -(-tensors[0].numel() // JUDGED_AT_ONCE)
        for ours, theirs, right in zip(*[each.flatten().chunk(count) for each in tensors], strict=True):
            if violation := Yardstick(right, theirs, narrowest).violation(ours, SLACK):
                return violation
    return None


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class Contest:
    """It reads the graph only while it is made, so `run` may go on in another thread."""

    def __init__(self, excerpt: Excerpt, rival: Rival, has_pass: bool, facts: DeviceFacts) -> None:
        self._rival, self._has_pass, self._facts = rival, has_pass, facts
        self._theirs, self._ours = excerpt.as_it_is.graph, excerpt.rewritten.graph
        if any(effect_of(each).is_random and name_of(each) != "sdpa" for each in excerpt.calls):
            raise CannotRace("it draws random numbers")
        check_no_indices(excerpt.calls, excerpt.match)
        self._device = value_of(excerpt.match.root).device
        dtypes = [each.dtype for node in excerpt.calls for each in tensors_of(node) if each.itemsize == 2]
        self._autocast = dtypes[0] if dtypes and effects.is_under_autocast(excerpt.match.root) else None
        operands = [*dict.fromkeys([*excerpt.operands, *excerpt.rewritten.operands])]
        self._count, self._picked = len(excerpt.operands), [*map(operands.index, excerpt.rewritten.operands)]

        def heat(values: Values) -> _Heat:
            size = bytes_of([*operands, *excerpt.calls], values)
            return _Heat(blanks_for(operands, excerpt.match, values), excerpt.shape_at(values), size)

        others = [*map(heat, excerpt.sizes.ladder())]
        most = min([each.bytes for each in others], default=0) + MOST_EXTRA_BYTES
        self._others, self._traced = (
            [each for each in others if each.bytes <= most],
            heat(excerpt.sizes.traced),
        )

    def has_kernels_in(self, backend: str) -> bool:
        return all(op.implementation(backend) for op in runnable.new_ops(self._ours))

    def _as_in_the_model(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._autocast, enabled=self._autocast is not None)

    def _operands(self, heat: _Heat, seed: int = 0) -> tuple[list[Any], list[Any]]:
        """torch's and ours."""
        values = made_up(heat.blanks, self._device, seed)
        return values[: self._count], [values[at] for at in self._picked]

    def _fits_the_graph(self, heat: _Heat) -> bool:
        """Sizes may be tied to each other in ways that the ladder does not know. torch then refuses them."""
        try:
            with self._as_in_the_model():
                runnable.on_backend(self._theirs, "torch").forward(*self._operands(heat)[0])
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError):
            return False
        return True

    def _fault_at(self, heat: _Heat, backend: str, checkpoint: Callable[[], None]) -> str | None:
        """Each side gets operands of its own, since it may write to them. `forward` runs no global hooks."""
        ours = runnable.on_backend(self._ours, backend, is_direct=True, once_compiled=checkpoint)
        with self._as_in_the_model():
            results = ours.forward(*self._operands(heat)[1])
            eager = runnable.on_backend(self._theirs, backend).forward(*self._operands(heat)[0])
        exact = runnable.in_float32(self._theirs).forward(*map(_widened, self._operands(heat)[0]))
        return _fault(results, eager, exact)

    def _speed_up_at(self, heat: _Heat, backend: str, checkpoint: Callable[[], None]) -> float:
        """Calls take turns on several sets of operands, since a model's weights are not in L2."""
        is_eager, count = self._rival is Rival.EAGER, min(MOST_SETS, input_set_count(heat.bytes, self._facts))
        sets = [self._operands(heat, seed) for seed in range(count)]
        theirs, ours = [
            runnable.on_backend(each, backend, is_direct=is_eager) for each in (self._theirs, self._ours)
        ]
        with self._as_in_the_model():
            rival = [
                partial(theirs.forward, *each)
                if is_eager
                else rivals.least_work(theirs.graph, each, self._has_pass)
                for each, _ in sets
            ]
            own = [partial(ours.forward, *each) for _, each in sets]
            jobs = [lambda call: rival[call % count](), lambda call: own[call % count]()]
            before, after = stopwatch.compare(jobs, self._device, checkpoint)
        on_device = before.on_device / after.on_device
        return (
            on_device
            if self._rival is Rival.INDUCTOR_GRAPHED
            else min(on_device, before.waited / after.waited)
        )

    def _heats(self, checkpoint: Callable[[], None]) -> Iterator[_Heat]:
        served = 0
        for heat in [*self._others[:1], self._traced, *self._others[1:]]:
            checkpoint()
            if self._device.type == "cuda" and ROOM_NEEDED * heat.bytes > _free_bytes(self._device):
                raise MemoryError
            if heat is self._traced or self._fits_the_graph(heat):
                served += heat is not self._traced
                yield heat
        if 2 * served < len(self._others):
            raise CannotRace("its sizes may change, and too few others could be made up")

    def _verdict_on(self, backend: str, checkpoint: Callable[[], None]) -> Verdict:
        speed_ups, ours = [], f"our {backend} kernel" if runnable.new_ops(self._ours) else "the rewrite"
        for heat in self._heats(checkpoint):
            if fault := self._fault_at(heat, backend, checkpoint):
                return Verdict(f"{ours} is wrong at {heat.shape}: {fault}")
            speed_ups.append(self._speed_up_at(heat, backend, checkpoint))
            if speed_ups[-1] < 1:
                return Verdict(f"{ours} is slower at {heat.shape}: {self._times(speed_ups[-1])}")
        if (mean := statistics.geometric_mean(speed_ups)) < CLEARLY:
            return Verdict(f"{ours} is not clearly faster: {self._times(mean)}")
        return Verdict(f"{ours} is right, and {self._times(mean)}", backend)

    def _times(self, speed_up: float) -> str:
        return f"{speed_up:.2f}× as fast as {self._rival.value}"

    def run(self, backends: Sequence[str], checkpoint: Callable[[], None]) -> Verdict:
        """The first of the back ends to win. `checkpoint` raises once the time is up."""
        findings = []
        with torch.no_grad(), contextlib.ExitStack() as stack:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
                stack.enter_context(
                    relaxed_capture()
                )  # or loading a kernel would end another thread's capture
            for backend in backends:
                try:
                    verdict = self._verdict_on(backend, checkpoint)
                except BackendError as error:
                    if error.reason in _COULD_CHANGE:
                        raise
                    verdict = Verdict(str(error))
                if verdict.backend:
                    return verdict
                findings.append(verdict.finding)
        return Verdict("; ".join(findings))
