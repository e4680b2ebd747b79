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
    """A signal takes its usual effect when the block ends. A second Ctrl-C does not wait.

    A signal that the process ignores, as a shell's background job does Ctrl-C, stays ignored.
    """
    stop = Stop()

    def note(number: int, _: object) -> None:
        if stop.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.signal = number

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    usual = {number: signal.signal(number, note) for number in heeded}
    try:
        yield stop
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if stop.signal:
        signal.raise_signal(stop.signal)
        if not callable(signal.getsignal(stop.signal)):
            # The signal should have ended the process, but a container's first process survives
            # it, and so does one that ignores a signal which another process of its job received.
            raise SystemExit(128 + stop.signal)
