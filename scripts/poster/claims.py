"""The poster's claims. Each is one number and one criterion, the same for every preset."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lipmargin.figures import measures
from lipmargin.figures.correlations import rank_correlation
from lipmargin.runs import Run
from poster.settings import (
    CIFAR100,
    INPUTS,
    MNIST,
    PAPER_L2,
    PROBLEMS,
    RANDOM,
    RANDOM_MNIST,
    TRUE,
    Study,
    with_l2,
)

NOT_RUN = "not run"
CLEAR = 1.2  # Two figures differ if one is this many times the other, and are otherwise alike.


class Criterion(NamedTuple):
    """When a claim's number counts as support.

    Attributes:
        text: the condition in words.
        holds: the condition, as a function of the number.
    """

    text: str
    holds: Callable[[float], bool]


LARGER = Criterion(f"at least {CLEAR}", lambda ratio: ratio >= CLEAR)
ALIKE = Criterion(f"{1 / CLEAR:.2f} to {CLEAR}", lambda ratio: 1 / CLEAR < ratio < CLEAR)
GROWS = Criterion("above 1", lambda ratio: ratio > 1)
DOES_NOT_GROW = Criterion("at most 1", lambda ratio: ratio <= 1)
CORRELATED = Criterion("at least 0.5", lambda rho: rho >= 0.5)
ZERO = Criterion("0", lambda error: error == 0)


class Claim(NamedTuple):
    """One of the poster's claims.

    Attributes:
        text: the claim.
        figure: in words, the number that it is judged by.
        settings: the names of the runs that it needs.
        compute: gets the runs of each of `settings`, and returns that number.
        criterion: what the number must be.
        needs_fit: whether the runs must all have fitted their training set for a verdict.
    """

    text: str
    figure: str
    settings: Sequence[str]
    compute: Callable[..., float]
    criterion: Criterion
    needs_fit: bool = True


def final(runs: Sequence[Run], measure: str) -> float:
    """A measure at the last evaluation, as the median over seeds."""
    return float(np.median([measures.value(run.evaluation(), measure) for run in runs]))


def ratio(measure: str) -> Callable[..., float]:
    """Computes one setting's final measure over another's."""
    return lambda a, b: np.divide(final(a, measure), final(b, measure))


def growth(measure: str, since: Callable[[Run], int | None]) -> Callable[..., float]:
    """Computes a final measure over its value at the epoch `since(run)`."""

    def of(run: Run) -> float:
        end, start = (
            measures.value(run.evaluation(epoch), measure) for epoch in (None, since(run))
        )
        return np.divide(end, start)

    return lambda runs: np.median([of(run) for run in runs])


def halfway(run: Run) -> int:
    """The evaluated epoch nearest to the middle of the run."""
    epochs = [row["epoch"] for row in run.evaluations]
    return min(epochs, key=lambda epoch: abs(epoch - epochs[-1] / 2))


def fewest_avoidable_errors(run: Run) -> int:
    """The best evaluation's training errors, but for identical inputs with different labels."""
    return run.avoidable_errors(min(row["train_error"] for row in run.evaluations))


def correlation(
    measure: str, rows: Callable[[Run], Sequence[measures.Row]]
) -> Callable[..., float]:
    """Computes a measure's rank correlation with excess risk, over the `rows` of each run."""

    def compute(*settings: list[Run]) -> float:
        pooled = [row for runs in settings for run in runs for row in rows(run)]
        a, b = ([measures.value(row, m) for row in pooled] for m in (measure, "excess_risk"))
        return rank_correlation(np.array(a), np.array(b))

    return compute


def easier(text: str, a: str, b: str, criterion: Criterion) -> Claim:
    """A claim about how much larger setting `a`'s normalized margins are than `b`'s."""
    return Claim(text, f"normalized margin: {a} / {b}", (a, b), separation, criterion)


separation, first_fit = ratio("normalized_margin"), operator.attrgetter("first_fit_epoch")

CLAIMS = [
    Claim(
        "The network fits random labels",
        f"fewest avoidable training errors on {RANDOM}, in the worst seed",
        [RANDOM],
        lambda runs: max(map(fewest_avoidable_errors, runs)),
        ZERO,
        needs_fit=False,
    ),
    Claim(
        "Yet it generalizes on true labels",
        "test error: random / true labels",
        [RANDOM, TRUE],
        ratio("test_error"),
        LARGER,
    ),
    Claim(
        "The harder problem has the larger Lipschitz constant",
        "Lipschitz bound: random / true labels",
        [RANDOM, TRUE],
        ratio("lipschitz"),
        LARGER,
    ),
    Claim(
        "The Lipschitz constant correlates with excess risk",
        "rank correlation over all evaluations, true and random labels",
        [TRUE, RANDOM],
        correlation("lipschitz", lambda run: run.evaluations),
        CORRELATED,
    ),
    Claim(
        "The Lipschitz constant keeps growing",
        f"{TRUE}: last epoch / first fit",
        [TRUE],
        growth("lipschitz", first_fit),
        GROWS,
    ),
    Claim(
        "Lipschitz over margin does not",
        f"{TRUE}: last epoch / first fit",
        [TRUE],
        growth("lipschitz_over_margin", first_fit),
        DOES_NOT_GROW,
    ),
    Claim(
        "Lipschitz over margin correlates with excess risk",
        "rank correlation over the six problems, at the last epoch",
        PROBLEMS,
        correlation("lipschitz_over_margin", lambda run: [run.evaluation()]),
        CORRELATED,
    ),
    easier("Normalized margins tell true from random labels", TRUE, RANDOM, LARGER),
    Claim(
        "They do so better than raw margins",
        "that ratio / the same ratio of raw margins",
        [TRUE, RANDOM],
        lambda a, b: separation(a, b) / ratio("margin/median")(a, b),
        LARGER,
    ),
    easier("MNIST is easier than CIFAR-10", MNIST, TRUE, LARGER),
    easier("Random MNIST is as hard as random CIFAR-10", RANDOM_MNIST, RANDOM, ALIKE),
    easier("CIFAR-100 is as hard as random CIFAR-10", CIFAR100, RANDOM, ALIKE),
    easier("Random inputs are harder than random labels", RANDOM, INPUTS, LARGER),
    Claim(
        "Normalized margins settle as training goes on",
        f"{TRUE}: last epoch / halfway",
        [TRUE],
        growth("normalized_margin", halfway),
        ALIKE,
    ),
    Claim(
        "The paper's l2 levels barely move them",
        f"largest / smallest normalized margin, l2 from 0 to {PAPER_L2[-1]:g}",
        [TRUE, *map(with_l2, PAPER_L2)],
        lambda *levels: max(separation(a, b) for a in levels for b in levels),
        ALIKE,
    ),
]

BEYOND_THE_POSTER = [
    Claim(
        "Random labels take a longer code",
        "the rounding bound's nats: random / true labels",
        [RANDOM, TRUE],
        ratio("rounding_bound/nats"),
        LARGER,
    ),
    Claim(
        "They do so on MNIST too",
        "the same ratio on MNIST",
        [RANDOM_MNIST, MNIST],
        ratio("rounding_bound/nats"),
        LARGER,
    ),
]

# The one claim that compares two sizes of the study. Its settings are named by `at_both_sizes`.
GROWTH_WITH_N = Claim(
    "The separation grows with n",
    "true / random labels: preset full / preset cpu",
    [f"{size} {name}" for size in ("small", "large") for name in (TRUE, RANDOM)],
    lambda a, b, large_a, large_b: separation(large_a, large_b) / separation(a, b),
    GROWS,
)


def at_both_sizes(small: Study, large: Study) -> Study:
    """One study with the settings of two."""
    sizes = {"small": small, "large": large}
    return {f"{size} {name}": runs for size, study in sizes.items() for name, runs in study.items()}


def judge(claim: Claim, study: Study) -> str:
    """The claim's number and its verdict, or "not run"."""
    if not all(name in study for name in claim.settings):
        return NOT_RUN
    settings = [study[name] for name in claim.settings]
    with np.errstate(all="ignore"):
        measured = float(claim.compute(*settings))
    verdict = "held" if claim.criterion.holds(measured) else "failed"
    runs = [run for seeds in settings for run in seeds]
    if claim.needs_fit and any(run.first_fit_epoch is None for run in runs):
        verdict = "undecided: a run never fitted"
    elif math.isnan(measured):
        verdict = "undecided"
    return f"{measured:.3g}, {verdict}"
