"""Hands a run's rows to the user's callback, on a thread of its own, so that no device waits."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Callback = Callable[[str, dict[str, Any]], object]  # (kind, row), kind being "step" or "evaluation"


class Messenger:
    """Calls a callback with one row after another, in order. After a failure it calls no more.

    Leaving its `with` block waits until every row is delivered, then raises any failure.

    Attributes:
        failure: what the callback raised, if it did.
    """

    def __init__(self, callback: Callback | None) -> None:
        self._callback = callback
        self._thread = ThreadPoolExecutor(1)
        self.failure: BaseException | None = None

    def send(self, kind: str, rows: Iterable[dict[str, Any]]) -> None:
        """Returns at once. A generator of `rows` is run on the other thread too."""
        if self._callback is not None:
            self._thread.submit(self._deliver, self._callback, kind, rows)

    def __enter__(self) -> "Messenger":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is not KeyboardInterrupt:  # A second Ctrl-C does not wait.
                self._thread.shutdown()
        finally:
            self._thread.shutdown(wait=False, cancel_futures=True)
        if self.failure is not None:
            raise self.failure

    def _deliver(self, callback: Callback, kind: str, rows: Iterable[dict[str, Any]]) -> None:
        if self.failure is not None:
            return
        try:
            for row in rows:
                callback(kind, row)
        except BaseException as error:
            self.failure = error
