"""The run folder: its format, and how it is read and written.

    run.json        the format's version, the status, and what the run was trained on
    config.json     the settings that the run used, by name
    metrics.jsonl   one row a step
    metrics.f32     the same rows as packed float32, which load without parsing
    eval.jsonl      one row an evaluation
    reports/        each evaluation's `Report`, with its training and test margins
    corrupted.npy   which training labels were redrawn

The logs only grow at their ends and every other file is replaced in one move, so a reader never
sees half a row or half a file, whenever the writer was stopped. At each checkpoint, `run.json`
records how long the logs are, so a reader can tell a log that has lost rows.
"""

from lipmargin.runs.folder_format import FORMAT, LOGS, is_run
from lipmargin.runs.reading import Run, load_run
from lipmargin.runs.writing import RunWriter

__all__ = ["FORMAT", "LOGS", "Run", "RunWriter", "is_run", "load_run"]
