"""A sweep's summary: one row a run."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lipmargin import files, runs
from lipmargin.training import display

_MEASURES = (
    "train_error",
    "test_error",
    "log_lipschitz",
    "log_complexity",
    "margin/median",
    "normalized_margin",
    "lipschitz_over_margin",
    "bound",
    "bound/samples_needed",
    "rounding_bound",
    "rounding_bound/nats",
    "test_bound",
    "log_lipschitz_lower",
    "weight_norm",
    "distance_from_start",
)
_CERTIFIED = ("certified_", "test_certified_")  # How the names of radii and accuracies start.
_PRINTED = ("train_error", "test_error", "log_lipschitz", "normalized_margin")


def row(folder: str, swept: Mapping[str, Any], run: runs.Run | None) -> dict[str, Any]:
    """Whether and when a run fitted, and its measures then (`fit/...`) and at its end."""
    fit_epoch = run.first_fit_epoch if run else None
    at_fit = run.evaluation(fit_epoch) if run and fit_epoch else {}
    at_end = run.evaluation() if run and run.status == "finished" else {}
    measures = [*_MEASURES, *(name for name in at_end | at_fit if name.startswith(_CERTIFIED))]
    return {
        "run": folder,
        **swept,
        "status": run.status if run else "unfinished",
        "diverged_at": run.info.get("diverged_at") if run else None,
        "fitted": fit_epoch is not None if run else None,
        "first_fit_epoch": fit_epoch,
        **{measure: at_end.get(measure) for measure in measures},
        **{f"fit/{measure}": at_fit.get(measure) for measure in measures},
    }


def save(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Writes the rows as CSV. A column that some of them lack is empty there."""
    columns = dict.fromkeys(name for row in rows for name in row)
    with (
        files.writing(path) as temporary,
        temporary.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.DictWriter(file, list(columns))
        writer.writeheader()
        writer.writerows(rows)


def table(rows: Sequence[Mapping[str, Any]], fields: Sequence[str]) -> str:
    """The swept `fields`, each run's outcome and its main measures, for a terminal."""
    return display.table(
        [
            {name: row[name] for name in fields}
            | {"outcome": _outcome(row)}
            | {name: row[name] for name in _PRINTED}
            for row in rows
        ]
    )


def _outcome(row: Mapping[str, Any]) -> str:
    if row["status"] == "diverged":
        return f"diverged at step {row['diverged_at']}"
    if row["status"] == "unfinished":
        return "unfinished"
    return f"fitted at epoch {row['first_fit_epoch']}" if row["fitted"] else "never fitted"
