"""The progress bar of a long search."""

from tqdm import tqdm

QUIET_SECONDS = 3.0


def progress_bar(title: str, steps: int) -> tqdm:
    """A bar on standard error. It appears only if the search is slow, and leaves no trace."""
    return tqdm(total=steps, desc=title, unit=" steps", delay=QUIET_SECONDS, leave=False)
