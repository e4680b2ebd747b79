"""Reproduces the experiments on the poster of Bartlett, Foster and Telgarsky (2017).

    python scripts/study.py --preset=cpu --workdir=runs/study

trains and analyses what is missing, draws the poster's eight figures, and checks its claims. Any
field of the config can be changed for all runs, as in --config.data_dir=DIR or --config.epochs=320.
"""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from poster.drawing import draw
from poster.settings import PAPER_L2, STRONG_L2, load
from poster.tables import tables
from poster.yardsticks import analyze_tightly

from lipmargin import cli, files

# The paper's setting, plain SGD at 0.01 with nothing tuned between data sets, for every preset.
COMMON = {
    "dataset": "cifar10",
    "model": "alexnet",
    "batch_size": 32,
    "epochs": 160,
    "eval_every": 5,
    "keep_weights": "all",  # The tight analyses come after training.
}
SWEEPS: dict[str, dict[str, list[float | str]]] = {
    "cifar10": {"label_noise": [0.0, 1.0]},
    "mnist": {"dataset": ["mnist"], "label_noise": [0.0, 1.0]},
    "cifar100": {"dataset": ["cifar100"]},
    "random_inputs": {"random_inputs": [True]},
    "l2": {"l2": PAPER_L2 + STRONG_L2},
}


class Preset(NamedTuple):
    """The size of a study.

    Attributes:
        train_size: the same for every data set, since normalized margins depend on it.
        width: the AlexNet's channels.
        seeds: the runs of each setting.
        sweeps: which of `SWEEPS` are trained.
    """

    train_size: int
    width: int
    seeds: int
    sweeps: Sequence[str]


PRESETS = {
    "cpu": Preset(10_000, 32, 1, list(SWEEPS)),
    "full": Preset(50_000, 32, 1, ["cifar10"]),
    "paper": Preset(50_000, 64, 3, list(SWEEPS)),
}


def train(preset: Preset, folder: Path, shard: tuple[int, int], flags: Sequence[str]) -> None:
    """Deals the runs of all sweeps out in turn, so that the shards get even shares."""
    from lipmargin.training import config, sweep

    if varied := set(map(config.flag_field, flags)) & {"seed"}.union(*SWEEPS.values()):
        raise ValueError(f"the study itself sets {', '.join(sorted(map(str, varied)))}")
    fields = config.checked(COMMON, train_size=preset.train_size, width=preset.width)
    fields = config.with_flags(fields, flags)
    (index, shards), dealt = shard, 0
    if index >= shards:
        raise ValueError(f"shard must be I/N with I from 0 to N - 1; it is {index}/{shards}")
    for name in preset.sweeps:
        grid = SWEEPS[name] | {"seed": list(range(preset.seeds))}
        size, first = math.prod(map(len, grid.values())), (index - dealt) % shards
        if first < size:
            sweep(fields, folder / name, grid, shard=(first, shards))
        dealt += size


def report(workdir: Path, preset: str, cumulative: bool) -> None:
    """Draws a preset's figures, and writes and prints its table of claims."""
    folder = workdir / preset
    if not (study := load(folder)):
        raise FileNotFoundError(f"{folder} holds no finished run")
    draw(study, folder / "figures", cumulative)
    text = tables(study, load(workdir / "cpu") if preset == "full" else None)
    with files.writing(folder / "claims.md") as temporary:
        temporary.write_text(text, encoding="utf-8")
    print(f"\n{text}\nThe figures and claims.md are in {folder}")


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a command line. A user's mistake ends it with one line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--preset", choices=PRESETS, default="cpu")
    parser.add_argument("--workdir", required=True, help="gets a folder for the preset")
    parser.add_argument("--seeds", type=int, help="how many, in place of the preset's number")
    only = parser.add_mutually_exclusive_group()
    only.add_argument(
        "--shard",
        type=cli.parse_shard,
        metavar="I/N",
        help="train part I of N, from 0; draw nothing",
    )
    only.add_argument("--report", action="store_true", help="draw and judge; train nothing")
    parser.add_argument("--cumulative", action="store_true", help="in place of densities")
    arguments, flags = parser.parse_known_args(argv)
    if flags and arguments.report:
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    try:
        workdir, preset = files.local_path(arguments.workdir, "workdir"), arguments.preset
        files.check_writable([workdir / preset / "claims.md"])
        if not arguments.report:
            sizes = PRESETS[preset]._replace(seeds=arguments.seeds or PRESETS[preset].seeds)
            train(sizes, workdir / preset, arguments.shard or (0, 1), flags)
        if not (arguments.shard or arguments.report):
            analyze_tightly(load(workdir / preset))
        if not arguments.shard:
            report(workdir, preset, arguments.cumulative)
    except (ValueError, OSError) as error:
        sys.exit(f"study: {error}")


if __name__ == "__main__":
    main()
