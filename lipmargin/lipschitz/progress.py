"""The progress bar of a long search."""

import sys

from tqdm import tqdm

QUIET_SECONDS = 3.0


def progress_bar(title: str, steps: int) -> tqdm:
    """A bar on standard error. It appears only if the search is slow, and leaves no trace."""
    return tqdm(
        total=steps,
        desc=title,
        unit=" steps",
        delay=QUIET_SECONDS,
        mininterval=0.1 if sys.stderr.isatty() else 10,  # Seconds; a log file needs few lines.
        leave=False,
    )
