"""An object that lives in a process of its own, whose output goes to a file."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

PATIENCE = 900  # seconds for one answer. The slowest is a start that compiles everything.


class Failed(Exception):
    """Another process raised, died or did not answer."""


def tail_of(log: Path, lines: int = 30) -> str:
    return "\n".join(each[:300] for each in log.read_text(errors="replace").splitlines()[-lines:])


def _serve(
    pipe: Any, log: Path, environment: Mapping[str, str], make: Callable[..., Any], *given: Any
) -> None:
    os.environ.update(environment)
    with log.open("ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    try:
        owner = make(*given)
        pipe.send(None)
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(owner, method)(*arguments))
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # an engine's threads would keep the process alive


class Remote:
    """Its first answer says that `make(*given)` has returned. Asking does not wait, so several can work."""

    def __init__(
        self, log: Path, environment: Mapping[str, str], make: Callable[..., Any], *given: Any
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self.log, (self._pipe, theirs) = log, context.Pipe()
        log.touch()
        self._process = context.Process(target=_serve, args=(theirs, log, environment, make, *given))
        self._process.start()
        theirs.close()

    def ask(self, method: str, *arguments: Any) -> None:
        with contextlib.suppress(OSError):  # `answer` says why
            self._pipe.send((method, arguments))

    def answer(self) -> Any:
        deadline = time.monotonic() + PATIENCE
        with contextlib.suppress(EOFError, OSError):
            # Its own children may hold the pipe open, so the end of the pipe does not show its death.
            while not self._pipe.poll(1) and self._process.is_alive() and time.monotonic() < deadline:
                pass
            if self._pipe.poll():
                return self._pipe.recv()
        self.close()
        raise Failed(f"its process failed or hung. Its output ends:\n{tail_of(self.log)}")

    def call(self, method: str, *arguments: Any) -> Any:
        self.ask(method, *arguments)
        return self.answer()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
