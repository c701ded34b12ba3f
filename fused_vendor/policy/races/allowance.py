"""Holds all of a process's races to one allowance of time, compiling included."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from fused_vendor.policy.races import stopwatch

VARIABLE = "FUSED_VENDOR_RACE_SECONDS"
DEFAULT_SECONDS = 30.0
# Shares of the allowance. What is beyond the last is for noting the races that could not start.
FOR_ONE_RACE, FOR_LONG_RACES, FOR_ALL_RACES = 0.5, 0.75, 0.9

Result = TypeVar("Result")


class OutOfTime(Exception):
    pass


def seconds_allowed() -> float:
    text = os.environ.get(VARIABLE) or DEFAULT_SECONDS
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    raise ValueError(f"{VARIABLE} must be a number of seconds from 0 up, got {text!r}")


class Allowance:
    def __init__(self) -> None:
        self.spent, self._since = 0.0, 0.0
        self._lock = threading.Lock()

    def renew(self) -> None:
        self.spent = 0.0

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        with self._lock:
            self._since = stopwatch.clock()
            try:
                yield
            finally:
                self.spent += stopwatch.clock() - self._since

    def left(self, share: float = FOR_ALL_RACES) -> float:
        """Only while `spending`."""
        return max(0.0, share * seconds_allowed() - self.spent - (stopwatch.clock() - self._since))

    def run(self, race: Callable[[Callable[[], None]], Result], is_long: bool) -> Result:
        """`race` gets a function to call between its steps, which raises once its time is up.

        It has a thread of its own. That has none of the caller's modes, and need not be waited for while a
        compiler runs over. Long races come first in a graph, so they must leave time for the others.
        """
        seconds = min(
            FOR_ONE_RACE * seconds_allowed(), self.left(FOR_LONG_RACES if is_long else FOR_ALL_RACES)
        )
        end, is_given_up = stopwatch.clock() + seconds, threading.Event()

        def checkpoint() -> None:
            if is_given_up.is_set() or stopwatch.clock() >= end:
                raise OutOfTime

        checkpoint()
        pool = ThreadPoolExecutor(1, "fused_vendor race")
        try:
            future = pool.submit(race, checkpoint)
            if not wait([future], self.left()).done:
                raise OutOfTime
            return future.result()
        finally:
            is_given_up.set()
            pool.shutdown(wait=False)


ALLOWANCE = Allowance()
