"""The study's runs, with something nearer to the truth in place of the product of norms."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lipmargin import Report
from lipmargin.runs import Run
from lipmargin.runs.folder_format import analysis_path
from poster.settings import RANDOM, TRUE, Study

Row = dict[str, Any]


def analyze_tightly(study: Study) -> None:
    """Adds the tight analyses that are missing to the runs' folders.

    Every run gets one of its last weights. The two that are followed through training also get one
    at their first fit, and at half, a quarter, an eighth and so on of their epochs.
    """
    from lipmargin.training import analyze_run, checkpoints

    for name, runs in study.items():
        for run in runs:
            last = run.evaluation()["epoch"]
            wanted = {last}
            if name in (TRUE, RANDOM):
                wanted |= {run.first_fit_epoch, *(last >> k for k in range(last.bit_length()))}
            for epoch in sorted(wanted & checkpoints.saved(run.path, "weights").keys()):
                if not analysis_path(run.path, epoch, tight=True).exists():
                    print(f"Analysing epoch {epoch} of {run.path}", flush=True)
                    analyze_run(run.path, epoch=epoch, tight=True)


def _replaced(row: Row, slope: float, distance: float) -> Row:
    """The row with `slope` as its Lipschitz constant, and `distance` as its margin over that.

    The spectral complexity is the product of norms times a sum over the layers. The sum stays.
    """
    rest_of_normalizer = math.exp(row["log_normalizer"] - row["log_lipschitz"])
    return row | {
        "log_lipschitz": math.log(slope),
        "lipschitz_over_margin": 1 / distance if distance > 0 else math.nan,
        "normalized_margin": distance / rest_of_normalizer,
    }


def tight_rows(run: Run) -> Iterator[Row]:
    """The evaluations that were analysed tightly, with the constant's upper end from there."""
    for row in run.evaluations:
        if (path := analysis_path(run.path, row["epoch"], tight=True)).exists():
            report = Report.load(path)
            constant = math.exp(report.log_lipschitz)
            row = row | {"log_lipschitz_lower": report.log_lipschitz_lower}
            yield _replaced(row, constant, row["margin/median"] / constant)


def local_rows(run: Run) -> Iterator[Row]:
    """The evaluations with the median local margin, and the median norm of a margin's gradient."""
    for row in run.evaluations:
        report = run.report(row["epoch"])
        if report.local_margins is not None:
            # A report's distances are in the data's units, and its constants in the model's.
            distances = report.local_margins / report.input_scale
            slopes = report.margins[report.sample_indices] / distances
            yield _replaced(row, float(np.nanmedian(slopes)), float(np.median(distances)))


def measured_by(rows_of: Callable[[Run], Iterator[Row]], study: Study) -> Study:
    """The settings whose runs all have such rows up to their end, with them as evaluations."""
    changed = {}
    for name, runs in study.items():
        new = [dataclasses.replace(run, evaluations=list(rows_of(run))) for run in runs]
        if list(map(_last_epoch, new)) == list(map(_last_epoch, runs)):
            changed[name] = new
    return changed


def _last_epoch(run: Run) -> int | None:
    return run.evaluation()["epoch"] if run.evaluations else None
