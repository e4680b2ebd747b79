"""Labels for runs, from the fields in which their configs differ."""

import json
from collections.abc import Iterable, Sequence

from lipmargin.runs import Run

Level = bool | int | float | str | None
"""A config's value, as far as figures need it. None stands for a field that the run did not use."""

SEEDS = ("seed", "data_seed")
_WITHOUT_EFFECT = ("data_dir", "eval_every", "checkpoint_seconds", "keep_weights")
_IN_WORDS: dict[tuple[str, Level], str] = {
    ("label_noise", 0): "true labels",
    ("label_noise", 1): "random labels",
    ("random_inputs", False): "real inputs",
    ("random_inputs", True): "random inputs",
}


def level(run: Run, field: str) -> Level:
    """The run's value of a field. A list or a mapping comes as its text."""
    value = run.config.get(field)
    return value if isinstance(value, Level) else json.dumps(value, ensure_ascii=False)


def differing_fields(runs: Sequence[Run]) -> list[str]:
    """The fields that tell these runs apart.

    A field that some runs merely lack, as Adam's lack `momentum`, counts only where the others
    would give two such runs one label.
    """
    names = dict.fromkeys(field for run in runs for field in run.config)
    candidates = [field for field in names if field not in _WITHOUT_EFFECT]
    fields = [f for f in candidates if len({level(run, f) for run in runs} - {None}) > 1]
    for field in candidates:
        if field not in fields and len(grouped(runs, [*fields, field])) > len(
            grouped(runs, fields)
        ):
            fields.append(field)
    return fields


def without_seeds(fields: Iterable[str]) -> list[str]:
    """The fields that make a different setting, and not just another draw of the same."""
    return [field for field in fields if field not in SEEDS]


def grouped(runs: Iterable[Run], fields: Sequence[str]) -> dict[str, list[Run]]:
    """The runs by their values of `fields`, in the order of those values. Seeds stay together."""
    fields = without_seeds(fields)
    groups: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: [sort_key(level(run, f)) for f in fields]):
        words = [_in_words(f, level(run, f)) for f in fields if level(run, f) is not None]
        label = ", ".join(words) or ("other runs" if fields else "all runs")
        groups.setdefault(label, []).append(run)
    return groups


def is_number(value: Level) -> bool:
    """Whether a value has a place on a numeric axis. True and False do not."""
    return type(value) in (int, float)


def sort_key(value: Level) -> tuple[int, float, str]:
    """Orders numbers by size, and all else after them as text."""
    return (0, value, "") if isinstance(value, int | float) else (1, 0, str(value))


def _in_words(field: str, value: Level) -> str:
    text = str(value).removesuffix(".0") if is_number(value) else value
    return _IN_WORDS.get((field, value), f"{field} = {text}")
