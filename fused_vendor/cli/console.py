"""How every command meets its terminal: narrow encodings, closed pipes, signals and mistakes."""

import codecs
import contextlib
import functools
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TextIO

P = ParamSpec("P")
_LOOKALIKES = str.maketrans("×µ", "xu")


class CommandError(Exception):
    """A mistake to report without a traceback."""


class Terminated(KeyboardInterrupt):
    """Another signal than Ctrl-C's asked the command to stop. Its argument is that signal's number."""


def _in_ascii(error: Any) -> tuple[str, int]:
    text = error.object[error.start : error.end].translate(_LOOKALIKES)
    return text.encode("ascii", "backslashreplace").decode(), error.end


def _discard(stream: TextIO) -> None:
    """Otherwise Python would try the unwritten text again when it exits, and complain."""
    with contextlib.suppress(io.UnsupportedOperation), open(os.devnull, "w") as sink:
        os.dup2(sink.fileno(), stream.fileno())


def show(text: str, stream: TextIO | None, end: str = "\n") -> bool:
    """Prints at once. It returns False if the reader has just left, so that the work can go on."""
    if stream is None:  # it was closed when Python started
        return True
    try:
        print(text, end=end, file=stream, flush=True)
    except OSError as error:
        _discard(stream)
        if not isinstance(error, BrokenPipeError):
            raise
        return False
    return True


def command(*mistakes: type[Exception]) -> Callable[[Callable[P, int | None]], Callable[P, int]]:
    """Makes a `main` return an exit status, with one line for a CommandError, an OSError or `mistakes`."""

    def decorate(main: Callable[P, int | None]) -> Callable[P, int]:
        @functools.wraps(main)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> int:
            codecs.register_error("ascii_lookalike", _in_ascii)
            for stream in (sys.stdout, sys.stderr):
                if isinstance(stream, io.TextIOWrapper):
                    stream.reconfigure(errors="ascii_lookalike")
            reported: tuple[type[Exception], ...] = (CommandError, OSError, *mistakes)
            try:
                try:
                    return main(*args, **kwargs) or 0
                finally:
                    show("", sys.stdout, end="")  # a full disk may show only when the buffer is written
            except BrokenPipeError:
                return 128 + signal.SIGPIPE
            except KeyboardInterrupt as interrupt:
                show("stopped", sys.stderr)
                return 128 + (interrupt.args[0] if isinstance(interrupt, Terminated) else signal.SIGINT)
            except reported as error:
                show(f"error: {error}", sys.stderr)
                return 1

        return guarded

    return decorate
