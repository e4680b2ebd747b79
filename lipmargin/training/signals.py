"""Holds back Ctrl-C and SIGTERM until the runs have saved their state."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator


@dataclasses.dataclass
class Stop:
    """Runs look at this between stretches of steps, and stop when it holds a signal's number."""

    signal: int = 0


@contextlib.contextmanager
def deferred() -> Iterator[Stop]:
    """A signal takes its usual effect when the block ends. A second Ctrl-C does not wait."""
    stop = Stop()

    def note(number: int, _: object) -> None:
        if stop.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.signal = number

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    usual = {number: signal.signal(number, note) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if stop.signal:
        signal.raise_signal(stop.signal)
