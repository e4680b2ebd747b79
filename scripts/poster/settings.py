"""The study's runs, under the names that its figures and claims use."""

import sys
from collections.abc import Mapping
from pathlib import Path

from lipmargin.runs import Run, load_run

PAPER_L2 = [1e-6, 1e-5, 1e-4]
STRONG_L2 = [1e-3, 6e-3, 2e-2]

TRUE, RANDOM, INPUTS = "CIFAR-10", "CIFAR-10, random labels", "CIFAR-10, random inputs"
MNIST, RANDOM_MNIST, CIFAR100 = "MNIST", "MNIST, random labels", "CIFAR-100"
PROBLEMS = [MNIST, TRUE, CIFAR100, RANDOM_MNIST, RANDOM, INPUTS]

Study = Mapping[str, list[Run]]  # Each setting's finished runs, one a seed.


def with_l2(level: float) -> str:
    """The name of CIFAR-10 with this l2 penalty."""
    return f"{TRUE}, l2 = {level:g}"


def setting(run: Run) -> str:
    """The name of what a run trained on, from its sweep's folder and its config."""
    fields = run.config
    if run.path.parent.name == "l2":
        return with_l2(fields["l2"])
    name = {"mnist": MNIST, "cifar100": CIFAR100}.get(run.path.parent.name, TRUE)
    noise = ", random labels" if fields["label_noise"] == 1 else ""
    return INPUTS if fields["random_inputs"] else name + noise


def load(folder: Path) -> Study:
    """The finished runs in a preset's folder, by setting, in the order of the tables."""
    study: dict[str, list[Run]] = {}
    for run in (load_run(path.parent) for path in sorted(folder.glob("*/*/run.json"))):
        if run.status == "finished":
            study.setdefault(setting(run), []).append(run)
        else:
            print(f"{run.path} is left out: it is {run.status}.", file=sys.stderr)
    order = PROBLEMS + [with_l2(level) for level in PAPER_L2 + STRONG_L2]
    return {name: study[name] for name in order if name in study}
