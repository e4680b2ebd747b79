"""The poster's eight figures."""

from pathlib import Path
from typing import Any

from lipmargin import figures
from lipmargin.figures import pages
from poster.settings import (
    CIFAR100,
    INPUTS,
    MNIST,
    PAPER_L2,
    RANDOM,
    RANDOM_MNIST,
    STRONG_L2,
    TRUE,
    Study,
    with_l2,
)


def draw(study: Study, out: Path, cumulative: bool) -> None:
    """Each of the eight figures whose runs are there."""

    def margins(name: str, reports: Any, raw_too: bool = False, ordered: bool = False) -> None:
        with figures.figure(out / name, 1 + raw_too) as axes:
            for ax in axes:
                options = {"cumulative": cumulative, "ordered": ordered}
                figures.plot_margins(ax, reports, normalized=ax is axes[-1], **options)

    def last(*names: str) -> dict[str, Any]:
        return {name: [run.report() for run in study[name]] for name in names}

    if TRUE in study and RANDOM in study:
        pages.save_training_page(out / "1_training", {name: study[name] for name in (TRUE, RANDOM)})
        margins("2_raw_and_normalized", last(TRUE, RANDOM), raw_too=True)
    for name, compared in {
        "3_mnist": (TRUE, RANDOM, MNIST),
        "4_random_mnist": (TRUE, RANDOM, RANDOM_MNIST),
        "5_cifar100": (TRUE, RANDOM, CIFAR100),
        "6_random_inputs": (TRUE, RANDOM, INPUTS),
    }.items():
        if all(each in study for each in compared):
            margins(name, last(*compared))
    if TRUE in study:
        margins("7_epochs", pages.across_epochs(study[TRUE][0]), ordered=True)
        levels = {f"l2 = {level:g}": with_l2(level) for level in PAPER_L2 + STRONG_L2}
        levels = {"l2 = 0": TRUE} | {k: name for k, name in levels.items() if name in study}
        if len(levels) > 1:
            margins("8_l2", {k: last(name)[name] for k, name in levels.items()}, ordered=True)
