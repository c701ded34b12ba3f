"""Decides on a rewrite by racing it against torch, on a GPU for which there are no rules. See docs/tuning.md.

Whatever goes wrong, the answer is a reason to leave the calls as they are.
"""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch.fx import Graph, Node

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.torch_private import is_stream_capturing
from fused_vendor.patterns.editor import our_op
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.values import value_of
from fused_vendor.policy import rewrites
from fused_vendor.policy.races import entrants, rivals
from fused_vendor.policy.races.allowance import ALLOWANCE, VARIABLE, OutOfTime, seconds_allowed
from fused_vendor.policy.races.contest import Contest, Verdict
from fused_vendor.policy.races.excerpts import BACKEND, CannotRace, Excerpt, pin
from fused_vendor.policy.races.rivals import Rival
from fused_vendor.runtime.tuning import outcomes, store
from fused_vendor.runtime.tuning.outcomes import RaceOutcome

__all__ = ["ALLOWANCE", "ON_THIS_GPU", "Referee", "Rival", "pin"]

ON_THIS_GPU = "on this GPU "  # each of its reasons starts so
_NOT_RACED = "it needs a race, but "


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _why_unfinished(error: Exception) -> str:
    if isinstance(error, OutOfTime):
        return "the time for races ran out"
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return "too little memory was free"
    return f"that failed: {_first_line(error)}"


def _stands(outcome: RaceOutcome | None) -> bool:
    """Even one that is unfinished, or every run would pay again. Only more time brings another try."""
    return bool(outcome and (outcome.unfinished_in is None or outcome.unfinished_in >= seconds_allowed()))


def _lock_seconds() -> float:
    return min(1.0, ALLOWANCE.left(share=1))


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and is_stream_capturing()


@contextmanager
def _alone_on_the_track(path: Path) -> Iterator[None]:
    """Processes that raced at once would spoil each other's times, and the second need not race at all."""
    from filelock import FileLock, Timeout

    try:
        with FileLock(f"{path.resolve()}.race.lock", timeout=ALLOWANCE.left()):
            yield
    except Timeout as error:
        raise OutOfTime from error


class Referee:
    """For the matches of one graph. Each that it allows must be applied, or fail to be, before the next."""

    def __init__(self, rival: Rival) -> None:
        self._rival = rival
        self._outcomes: dict[DeviceFacts, dict[str, RaceOutcome]] = {}
        self._why_unwritable = ""
        self._latest: tuple[Graph, set[Node], str] | None = None  # a graph, its nodes then, and a winner

    def why_not(self, match: Match) -> str | None:
        """For a match that the policy's rules allow."""
        self.mark_winners()
        if not rewrites.needs_races(value_of(match.root).device):
            return None
        try:
            outcome = self._outcome_of(match)
        except Exception as error:
            return ON_THIS_GPU + _NOT_RACED + _first_line(error)
        if outcome.backend:
            self._latest = match.root.graph, {*match.root.graph.nodes}, outcome.backend
            return None
        again = f" (it is tried again if {VARIABLE} is over {outcome.unfinished_in or 0:g})"
        return ON_THIS_GPU + outcome.finding + again * (outcome.unfinished_in is not None)

    def mark_winners(self) -> None:
        """Notes the back end on the ops of the latest rewrite, for `pin`. The last one needs a call too."""
        if self._latest:
            (graph, before, backend), self._latest = self._latest, None
            for node in graph.nodes:
                if node not in before and our_op(node):
                    node.meta[BACKEND] = backend

    def _outcome_of(self, match: Match) -> RaceOutcome:
        facts, excerpt = rewrites.facts_of(value_of(match.root).device), Excerpt(match)
        has_pass = self._rival is not Rival.EAGER and rivals.needs_a_pass(excerpt.calls, excerpt.ends)
        if self._rival is not Rival.EAGER and (
            reason := rivals.why_no_bound(self._rival, excerpt.calls, has_pass)
        ):
            raise CannotRace(reason)
        if not entrants.backends_for(facts):
            raise CannotRace("Triton is not installed")
        path, version = store.path_for(facts), entrants.version_for(facts)
        if facts not in self._outcomes:
            self._outcomes[facts] = outcomes.read(path, facts, version)
        known, calls = self._outcomes[facts], excerpt.checksum(self._rival.name, has_pass)
        if not _stands(known.get(calls)):
            if path == Path(os.devnull):
                raise CannotRace(f"{store.VARIABLE} leaves no file to keep its outcome in")
            if not seconds_allowed():
                raise CannotRace(f"{VARIABLE} is 0")
            if _is_capturing():
                raise CannotRace("a CUDA graph is being captured")
            if self._why_unwritable:
                raise CannotRace(self._why_unwritable)
            try:
                with ALLOWANCE.spending():
                    known[calls] = self._new_outcome(excerpt, has_pass, facts, calls)
            except OSError as error:  # a full disk or a held lock, which each layer would meet again
                self._why_unwritable = _first_line(error)
                raise
        if (winner := known[calls].backend) and winner not in entrants.backends_for(facts):
            raise CannotRace(f"{path} names {winner} as its winner, which takes no part")
        return known[calls]

    def _new_outcome(self, excerpt: Excerpt, has_pass: bool, facts: DeviceFacts, calls: str) -> RaceOutcome:
        """It raises at once if the outcome could not be kept, since then every run would race."""
        path, version = store.path_for(facts), entrants.version_for(facts)
        outcomes.prepare(path, facts, _lock_seconds())
        label = f"{excerpt.match.description()} at {excerpt.shape_at()}"
        outcome = partial(RaceOutcome, label, calls, version)
        try:
            with _alone_on_the_track(path):
                if (meanwhile := outcomes.read(path, facts, version).get(calls)) and _stands(meanwhile):
                    return meanwhile
                verdict = self._verdict(excerpt, has_pass, facts)
                return outcomes.save(path, facts, outcome(*verdict), _lock_seconds())
        except Exception as error:
            finding = _NOT_RACED + _why_unfinished(error)
            traceback.clear_frames(error.__traceback__)  # which hold the race's tensors
        finally:
            torch.cuda.empty_cache()
        return outcomes.save(path, facts, outcome(finding, None, seconds_allowed()), _lock_seconds())

    def _verdict(self, excerpt: Excerpt, has_pass: bool, facts: DeviceFacts) -> Verdict:
        device = value_of(excerpt.match.root).device
        if not ALLOWANCE.left():
            raise OutOfTime
        try:
            contest = Contest(excerpt, self._rival, has_pass, facts)
            if not (backends := [*filter(contest.has_kernels_in, entrants.backends_for(facts))]):
                return Verdict("we have no kernel for it")
            if device.type == "cuda":  # or the model's own work would be timed too
                torch.cuda.current_stream(device).synchronize()
            return ALLOWANCE.run(
                partial(contest.run, backends), any(map(rivals.is_library_call, excerpt.calls))
            )
        except CannotRace as error:
            return Verdict(_NOT_RACED + str(error))
