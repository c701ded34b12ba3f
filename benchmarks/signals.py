"""Lets a long run that is told to stop keep what it has measured."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from fused_vendor.cli.console import Terminated


@contextlib.contextmanager
def stopping_as_on_ctrl_c() -> Iterator[None]:
    """Makes `kill` and a closed terminal raise, so that `finally` can save what is finished."""

    def stop(number: int, frame: object) -> None:
        raise Terminated(number)

    # nohup ignores SIGHUP, and that must stay so. Only the main thread may set a handler.
    signals = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    numbers = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
