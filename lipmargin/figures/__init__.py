"""Reports and runs in, pictures out.

The `plot_...` functions draw on a matplotlib `Axes`. They take a mapping from a label to a report
or a run, or to a list of them, such as several seeds, which then share one colour.
"""

from lipmargin.figures.canvas import figure
from lipmargin.figures.correlations import plot_rank_correlations
from lipmargin.figures.of_bounds import plot_bounds, plot_code_lengths, plot_earlier_bounds
from lipmargin.figures.of_reports import (
    plot_attack_distances,
    plot_certified_accuracy,
    plot_margins,
)
from lipmargin.figures.of_runs import plot_corrupted_margins, plot_errors, plot_training
from lipmargin.figures.of_sweeps import plot_sweep
from lipmargin.figures.saving import plot, save_run_figure, save_sweep_figures, sweep_figure_names

__all__ = [
    "figure",
    "plot",
    "plot_attack_distances",
    "plot_bounds",
    "plot_certified_accuracy",
    "plot_code_lengths",
    "plot_corrupted_margins",
    "plot_earlier_bounds",
    "plot_errors",
    "plot_margins",
    "plot_rank_correlations",
    "plot_sweep",
    "plot_training",
    "save_run_figure",
    "save_sweep_figures",
    "sweep_figure_names",
]
