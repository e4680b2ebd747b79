"""The study's results in Markdown."""

from collections.abc import Iterable, Sequence

from lipmargin.runs import Run
from poster import claims, yardsticks
from poster.settings import Study

_RUN_MEASURES = {
    "Training error": "train_error",
    "Test error": "test_error",
    "Median margin": "margin/median",
    "Median normalized margin": "normalized_margin",
    "Rounding bound's nats": "rounding_bound/nats",
}


def tables(study: Study, smaller: Study | None) -> str:
    """The claims and the runs. `smaller` is the same study on fewer examples."""
    tight = yardsticks.measured_by(yardsticks.tight_rows, study)
    local = yardsticks.measured_by(yardsticks.local_rows, study)
    by_yardstick = {"Product of norms": study, "Tight constant": tight, "Local margins": local}
    parts = [_verdicts(claims.CLAIMS, by_yardstick)]
    parts.append(_verdicts(claims.BEYOND_THE_POSTER, {"Measured": study}))
    if smaller is not None:
        both = claims.at_both_sizes(smaller, study)
        parts.append(_verdicts([claims.GROWTH_WITH_N], {"Measured": both}))
    return "\n".join([*parts, _runs(study), _steepness(study, tight, local)])


def _verdicts(chosen: Sequence[claims.Claim], columns: dict[str, Study]) -> str:
    rows = (
        [claim.text, claim.figure, claim.criterion.text]
        + [claims.judge(claim, study) for study in columns.values()]
        for claim in chosen
    )
    return _markdown(["Claim", "Figure", "Criterion", *columns], rows)


def _runs(study: Study) -> str:
    def row(name: str, runs: Sequence[Run]) -> list[str]:
        fits = ", ".join(str(run.first_fit_epoch or "never") for run in runs)
        epochs = ", ".join(dict.fromkeys(str(run.evaluation()["epoch"]) for run in runs))
        measured = (_final(study, name, measure) for measure in _RUN_MEASURES.values())
        return [name, f"{runs[0].n:,}", epochs, fits, *measured]

    header = ["Setting", "n", "Epochs", "First fit", *_RUN_MEASURES]
    return _markdown(header, (row(name, runs) for name, runs in study.items()))


def _steepness(study: Study, tight: Study, local: Study) -> str:
    """From the loosest upper end of the Lipschitz constant down to the slope at the examples."""
    columns = {
        "Product of norms": (study, "lipschitz"),
        "Tight constant": (tight, "lipschitz"),
        "Steepest slope found": (tight, "lipschitz_lower"),
        "Median slope of a margin": (local, "lipschitz"),
    }
    rows = ([name, *(_final(s, name, m) for s, m in columns.values())] for name in study)
    return _markdown(["Setting", *columns], rows)


def _final(study: Study, name: str, measure: str) -> str:
    return f"{claims.final(study[name], measure):.3g}" if name in study else claims.NOT_RUN


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
