"""A report's fields as one `.npz` file: its arrays, its format's version, and the rest as JSON."""

import dataclasses
import json
import os
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from lipmargin import files
from lipmargin.bounds import catalog, selection
from lipmargin.network.measurement import LayerNorms
from lipmargin.norms.intervals import Interval

FORMAT_VERSION = 2

Fields = dict[str, Any]


def save(fields: Fields, path: str | os.PathLike[str]) -> None:
    """Writes the fields of a `Report`, unless that would destroy a file that is no report."""
    path = files.local_path(path, "A report's path").resolve()
    if path.exists() and not _may_replace(path):
        raise FileExistsError(
            f"{path} is not a lipmargin report, so it is left as it is: move it, or save the "
            "report under another name."
        )
    arrays: Fields = {
        name: value for name, value in fields.items() if isinstance(value, np.ndarray)
    }
    rest = {name: value for name, value in fields.items() if name not in arrays}
    text = json.dumps(rest, default=dataclasses.asdict)
    with files.replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(file, report_version=FORMAT_VERSION, fields=text, **arrays)


def load(path: str | os.PathLike[str]) -> Fields:
    """The fields of a stored `Report`, brought to today's format."""
    path = files.local_path(path, "A report's path")
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            arrays = dict(file)
        version = int(arrays.pop("report_version"))
        fields = json.loads(str(arrays.pop("fields"))) | arrays
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a whole lipmargin report: {error}") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has report format {version}: upgrade lipmargin to read it.")
    if version == 1:
        fields = _from_format_1(fields)
    fields["layers"] = OrderedDict(
        (name, LayerNorms(Interval(*ends), group))
        for name, (ends, group) in fields["layers"].items()
    )
    fields["bounds"] = {
        name: catalog.BOUNDS[name].result(**stored) for name, stored in fields["bounds"].items()
    }
    return fields


def _may_replace(path: Path) -> bool:
    """Whether this is a report, or an empty file such as `tempfile` makes."""
    if not path.is_file():
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return {"report_version.npy", "fields.npy"} <= set(archive.namelist())
    except zipfile.BadZipFile:
        return path.stat().st_size == 0


def _from_format_1(fields: Fields) -> Fields:
    """Format 1 had a field for each of its two bounds, and no factors in them."""
    fields = {"test_margins": None, "bounds": {}, "missing": {}} | fields
    for name in ("bound", "paper_bound"):
        bound = fields.pop(name)
        if bound is None:
            fields["missing"][name] = "The paper's lemma covers only chains without biases."
            continue
        factors = selection.log_factors(
            fields["log_lipschitz"],
            fields["log_complexity"],
            bound["gamma"],
            len(fields["margins"]),
            fields["data_norm"],
        )
        fields["bounds"][name] = bound | {"log_factors": factors}
    return fields
