"""The poster's eight figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes

from lipmargin import Report, figures
from lipmargin.figures import pages, saving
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

_BESIDE_CIFAR10 = {
    "3_mnist": MNIST,
    "4_random_mnist": RANDOM_MNIST,
    "5_cifar100": CIFAR100,
    "6_random_inputs": INPUTS,
}


def draw(study: Study, out: Path, cumulative: bool) -> None:
    """Draws into `out` each of the eight figures whose runs are there."""

    def margins(
        reports: Mapping[str, Report | Sequence[Report]],
        normalized: Sequence[bool] = (True,),
        ordered: bool = False,
    ) -> pages.Page:
        """A page with one panel for each entry of `normalized`."""

        def fill(axes: list[Axes]) -> None:
            for ax, is_normalized in zip(axes, normalized, strict=True):
                figures.plot_margins(
                    ax, reports, normalized=is_normalized, cumulative=cumulative, ordered=ordered
                )

        return pages.Page(fill, columns=len(normalized))

    def last_reports(setting: str) -> list[Report]:
        return [run.report() for run in study[setting]]

    chosen = {}
    if TRUE in study and RANDOM in study:
        both = {setting: last_reports(setting) for setting in (TRUE, RANDOM)}
        chosen["1_training"] = pages.training_page({setting: study[setting] for setting in both})
        chosen["2_raw_and_normalized"] = margins(both, normalized=(False, True))
        for name, setting in _BESIDE_CIFAR10.items():
            if setting in study:
                chosen[name] = margins(both | {setting: last_reports(setting)})
    if TRUE in study:
        chosen["7_epochs"] = margins(pages.across_epochs(study[TRUE][0]), ordered=True)
        settings = {0: TRUE} | {level: with_l2(level) for level in PAPER_L2 + STRONG_L2}
        levels = {f"l2 = {l2:g}": last_reports(s) for l2, s in settings.items() if s in study}
        if len(levels) > 1:
            chosen["8_l2"] = margins(levels, ordered=True)
    saving.save_pages(out, chosen)
