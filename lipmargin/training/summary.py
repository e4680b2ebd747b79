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
)
_PRINTED = ("train_error", "test_error", "log_lipschitz", "normalized_margin")


def row(name: str, swept: Mapping[str, Any], run: runs.Run | None) -> dict[str, Any]:
    """Whether and when a run fitted, and its measures then (`fit/...`) and at its end."""
    fit_epoch = run.first_fit_epoch if run else None
    at_fit = run.evaluation(fit_epoch) if run and fit_epoch else {}
    at_end = run.evaluation() if run and run.status == "finished" else {}
    return {
        "run": name,
        **swept,
        "status": run.status if run else "unfinished",
        "diverged_at": run.info.get("diverged_at") if run else None,
        "fitted": fit_epoch is not None if run else None,
        "first_fit_epoch": fit_epoch,
        **{measure: at_end.get(measure) for measure in _MEASURES},
        **{f"fit/{measure}": at_fit.get(measure) for measure in _MEASURES},
    }


def save(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    with (
        files.replacing(path) as temporary,
        temporary.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def table(rows: Sequence[Mapping[str, Any]], fields: Sequence[str]) -> str:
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
