"""The `lipmargin` command. Each subcommand imports what it needs, so `--help` loads no trainer."""

from __future__ import annotations

import argparse
import atexit
import gc
import re
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_Command = Callable[[argparse.Namespace, list[str]], None]  # Of its arguments and config flags.

_FIELDS_HELP = """\
Any field of the config is a flag: --config.l2=1e-4, --config.dataset=my.npz, --config.use_bias.
docs/training.md lists the fields and the presets."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line and returns its exit status. A user's mistake prints one line."""
    atexit.register(gc.freeze)  # Collecting all that JAX has traced takes a second, for nothing.
    parser = _parser()
    arguments, config_flags = parser.parse_known_args(argv)
    if config_flags and arguments.run not in (_train, _sweep):
        parser.error(f"unrecognized arguments: {' '.join(config_flags)}")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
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


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """One line, without the source code that Python would add."""
    print(f"lipmargin: warning: {message}", file=sys.stderr)


def _train(arguments: argparse.Namespace, config_flags: list[str]) -> None:
    from lipmargin import training
    from lipmargin.training.config import checked

    config = checked(_config(arguments, config_flags)[0])
    _prepare_process()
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
    _prepare_process()
    training.sweep(config, arguments.workdir, grid, shard=arguments.shard)
    print(f"\nThe runs, summary.csv and the figures are in {arguments.workdir}")


def _analyze(arguments: argparse.Namespace, _: list[str]) -> None:
    from lipmargin import training

    _prepare_process()
    report, path = training.analyze_run(
        arguments.workdir,
        epoch=arguments.epoch,
        tight=arguments.tight,
        data=arguments.data,
        config=arguments.config and training.load_config(arguments.config),
    )
    print(f"{report}\n\nThe report is in {path}")


def _plot(arguments: argparse.Namespace, _: list[str]) -> None:
    from lipmargin import figures

    figures.plot(arguments.paths, arguments.out, cumulative=arguments.cumulative)
    print(f"The figures are in {arguments.out}")


def _config(
    arguments: argparse.Namespace, config_flags: list[str]
) -> tuple[ConfigDict, dict[str, list[Any]]]:
    """The config file's config with the flags applied, and its grid."""
    from lipmargin.training.config import apply_flags
    from lipmargin.training.config_files import read_config_file

    config, grid = read_config_file(arguments.config)
    apply_flags(config, config_flags)  # In place, for the file's functions may have closed over it.
    return config, grid


def _prepare_process() -> None:
    """Loads the trainer, and tunes what only a command may: it has its process to itself."""
    # Imports make many objects and no garbage. Searching them for some takes a tenth of a run.
    gc.disable()
    try:
        from lipmargin.training import compilation_cache, trainer  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
    # Tracing makes many lasting objects too, so all objects are searched a tenth as often.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    compilation_cache.enable()


def _join_job(arguments: argparse.Namespace) -> None:
    """Connects to the run's other processes, if the command line names any."""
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

    def command(name: str, run: _Command, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.set_defaults(run=run)
        if run in (_train, _sweep):
            sub.epilog = _FIELDS_HELP
            sub.add_argument("--workdir", required=True, metavar="DIR", help="the output's folder")
            sub.add_argument("--config", default="digits", help="a preset, or FILE.py[:VARIANT]")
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

    analyze = command("analyze", _analyze, "print and save the report on a run's weights")
    analyze.add_argument("workdir", metavar="RUN", help="the run's folder")
    analyze.add_argument("--epoch", type=int, metavar="E", help="a kept epoch; default: the last")
    analyze.add_argument("--tight", action="store_true", help="a tighter constant, and an attack")
    analyze.add_argument("--config", help="the run's config file, if it has its own model")
    analyze.add_argument("--data", metavar="FILE", help="the run's .npz, if it has moved")

    plot = command("plot", _plot, "draw figures from runs, sweeps and saved reports")
    plot.add_argument("paths", nargs="+", metavar="PATH")
    plot.add_argument("--out", default="figures", metavar="DIR", help="default: %(default)s")
    plot.add_argument("--cumulative", action="store_true", help="in place of densities")
    return parser


def _levels(text: str) -> tuple[str, list[str]]:
    name, _, values = text.partition("=")
    if not values:
        raise argparse.ArgumentTypeError(f"{text!r} is not like l2=0,1e-4,1e-3")
    # A comma inside brackets belongs to a value, as in widths=(8,8),(16,16).
    return name, [value.strip() for value in re.split(r",(?![^(\[]*[)\]])", values)]


def parse_shard(text: str) -> tuple[int, int]:
    """The numbers I and N of a shard that is written as I/N."""
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 0/4")
    return int(match[1]), int(match[2])
