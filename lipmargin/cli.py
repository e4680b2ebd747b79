"""The `lipmargin` command. Each subcommand imports what it needs, so `--help` loads no trainer."""

import argparse
import atexit
import gc
import re
import signal
import sys
from collections.abc import Sequence
from typing import Any

_FIELDS_HELP = """\
Any field of the config is a flag: --config.l2=1e-4, --config.dataset=my.npz, --config.use_bias.
docs/training.md lists the fields and the presets."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line and returns its exit status. A user's mistake prints one line."""
    atexit.register(gc.freeze)  # Collecting all that JAX has traced takes a second, for nothing.
    parser = _parser()
    arguments, config_flags = parser.parse_known_args(argv)
    if config_flags and arguments.run is _plot:
        parser.error(f"unrecognized arguments: {' '.join(config_flags)}")
    try:
        arguments.run(arguments, config_flags)
    except (ValueError, OSError, FloatingPointError) as error:
        return _fail(" ".join(str(error).split()))
    except ModuleNotFoundError as error:
        return _fail(f"{error}; the commands need lipmargin's extra: pip install '.[train]'")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _fail(message: str) -> int:
    print(f"lipmargin: {message}", file=sys.stderr)
    return 1


def _train(arguments: argparse.Namespace, config_flags: list[str]) -> None:
    from lipmargin import training

    config, _ = _config(arguments, config_flags)
    _join_job(arguments)
    if training.train_and_evaluate(config, arguments.workdir):
        print(f"\nThe run and its figure are in {arguments.workdir}")


def _sweep(arguments: argparse.Namespace, config_flags: list[str]) -> None:
    from lipmargin import training
    from lipmargin.training.config import flag_field, with_flags

    config, preset_grid = _config(arguments, config_flags)
    fixed = set(map(flag_field, config_flags))
    grid: dict[str, list[Any]] = {}
    for name, texts in arguments.grid:
        if name in fixed:
            raise ValueError(f"{name} is both swept by --grid and fixed by --config.{name}")
        values = [with_flags(config, [f"--config.{name}={text}"])[name] for text in texts]
        grid.setdefault(name, []).extend(values)
    grid = {name: values for name, values in preset_grid.items() if name not in fixed} | grid
    training.sweep(config, arguments.workdir, grid, shard=arguments.shard)
    print(f"\nThe runs, summary.csv and the figures are in {arguments.workdir}")


def _plot(arguments: argparse.Namespace, _: list[str]) -> None:
    from lipmargin import figures

    figures.plot(arguments.paths, arguments.out, cumulative=arguments.cumulative)
    print(f"The figures are in {arguments.out}")


def _config(arguments: argparse.Namespace, config_flags: list[str]) -> tuple[Any, dict[str, Any]]:
    from lipmargin.training import config as configs

    config, grid = configs.read_config_file(arguments.config)
    return configs.checked(configs.with_flags(config, config_flags)), grid


def _join_job(arguments: argparse.Namespace) -> None:
    import jax

    by_hand = arguments.coordinator, arguments.num_processes, arguments.process_id
    if by_hand != (None, None, None):
        if None in by_hand or ":" not in arguments.coordinator:
            raise ValueError(
                "give --coordinator=HOST:PORT, --num_processes and --process_id together"
            )
        jax.distributed.initialize(*by_hand, cluster_detection_method="deactivate")
    elif arguments.distributed:
        jax.distributed.initialize()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lipmargin",
        description="Train classifiers while measuring their Lipschitz constants and margins.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.set_defaults(run=run)
        if run is not _plot:
            sub.epilog = _FIELDS_HELP
            sub.add_argument("--workdir", required=True, metavar="DIR", help="the output's folder")
            sub.add_argument("--config", default="digits", help="a preset's name or a Python file")
        return sub

    train = command("train", _train, "train one run, or resume it")
    job = train.add_argument_group("one run on several machines, with this command on each")
    job.add_argument("--distributed", action="store_true", help="ask Slurm, MPI or the TPU pod")
    job.add_argument("--coordinator", metavar="HOST:PORT", help="or by hand: process 0's address")
    job.add_argument("--num_processes", type=int, metavar="N")
    job.add_argument("--process_id", type=int, metavar="I")

    sweep = command("sweep", _sweep, "train a grid of runs, or what is missing of it")
    sweep.add_argument(
        "--grid",
        type=_levels,
        action="append",
        default=[],
        metavar="FIELD=A,B,C",
        help="a field's values; repeat it for more fields",
    )
    sweep.add_argument(
        "--shard",
        type=parse_shard,
        default=(0, 1),
        metavar="I/N",
        help="part I of N, counting from 0",
    )

    plot = command("plot", _plot, "draw figures from runs, sweeps and saved reports")
    plot.add_argument("paths", nargs="+", metavar="PATH")
    plot.add_argument("--out", default="figures", metavar="DIR", help="default: %(default)s")
    plot.add_argument("--cumulative", action="store_true", help="in place of densities")
    return parser


def _levels(text: str) -> tuple[str, list[str]]:
    name, _, values = text.partition("=")
    if not values:
        raise argparse.ArgumentTypeError(f"{text!r} is not like l2=0,1e-4,1e-3")
    return name, [value.strip() for value in values.split(",")]


def parse_shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 0/4")
    return int(match[1]), int(match[2])
