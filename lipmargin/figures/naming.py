"""Labels for runs, from the fields in which their configs differ."""

from collections.abc import Iterable, Sequence
from typing import Any

from lipmargin.runs import Run

SEEDS = ("seed", "data_seed")
_WITHOUT_EFFECT = ("data_dir", "eval_every", "checkpoint_seconds")
_IN_WORDS = {
    ("label_noise", 0): "true labels",
    ("label_noise", 1): "random labels",
    ("random_inputs", False): "real inputs",
    ("random_inputs", True): "random inputs",
}


def differing_fields(runs: Sequence[Run]) -> list[str]:
    fields = dict.fromkeys(field for run in runs for field in run.config)
    return [
        field
        for field in fields
        if field not in _WITHOUT_EFFECT and len({run.config.get(field) for run in runs}) > 1
    ]


def grouped(runs: Iterable[Run], fields: Sequence[str]) -> dict[str, list[Run]]:
    """The runs by their values of `fields`, in the order of those values. Seeds stay together."""
    fields = [field for field in fields if field not in SEEDS]
    groups: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: [sort_key(run.config.get(f)) for f in fields]):
        words = [_setting(field, run.config.get(field)) for field in fields]
        groups.setdefault(", ".join(words) or "all runs", []).append(run)
    return groups


def sort_key(value: Any) -> tuple[bool, Any]:
    is_number = isinstance(value, int | float)
    return not is_number, value if is_number else str(value)


def _setting(field: str, value: Any) -> str:
    return _IN_WORDS.get((field, value), f"{field} = {value}".removesuffix(".0"))
