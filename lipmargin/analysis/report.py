"""What a network's weights and its training set tell together, and its stored form."""

import dataclasses
import json
import os
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from lipmargin import classification, files
from lipmargin.analysis import printing
from lipmargin.bounds.selection import Bound
from lipmargin.network.measurement import LayerNorms
from lipmargin.norms.intervals import Interval

FORMAT_VERSION = 1
_ARRAYS = ("margins", "test_margins")


def _error(margins: np.ndarray) -> float:
    return float(np.mean(~(margins > 0)))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The result of `analyze`, in NumPy arrays and Python numbers. It prints as a table."""

    layers: OrderedDict[str, LayerNorms]
    log_lipschitz: float
    log_complexity: float
    data_norm: float
    """The Frobenius norm of all training inputs."""
    delta: float
    margins: np.ndarray
    test_margins: np.ndarray | None
    bound: Bound
    paper_bound: Bound | None
    """None where the paper's lemma does not cover the network."""
    earlier_bounds: dict[str, float]
    """ln of the leading term of each bound that covers the network, ours included."""

    @property
    def n(self) -> int:
        return len(self.margins)

    @property
    def train_error(self) -> float:
        return _error(self.margins)

    @property
    def test_error(self) -> float | None:
        return None if self.test_margins is None else _error(self.test_margins)

    @property
    @np.errstate(all="ignore")
    def log_normalizer(self) -> float:
        """ln(R_A ||X|| / n)."""
        return float(self.log_complexity + np.log(self.data_norm / self.n))

    @property
    @np.errstate(all="ignore")
    def normalized_margins(self) -> np.ndarray:
        return self.margins.astype(float) * np.exp(-self.log_normalizer)

    @property
    def certified_radii(self) -> np.ndarray:
        """The l2 distance from each training input within which its prediction stays right."""
        return np.asarray(classification.certified_radii(self.margins, self.log_lipschitz))

    @property
    def test_certified_radii(self) -> np.ndarray | None:
        if self.test_margins is None:
            return None
        return np.asarray(classification.certified_radii(self.test_margins, self.log_lipschitz))

    @np.errstate(all="ignore")
    def row(self) -> dict[str, float]:
        """The report's numbers under flat names, for a log or a table."""
        p10, median = np.quantile(self.margins.astype(float), [0.1, 0.5])
        row = {
            "train_error": self.train_error,
            "test_error": self.test_error,
            "log_lipschitz": self.log_lipschitz,
            "log_complexity": self.log_complexity,
            "log_normalizer": self.log_normalizer,
            "margin/p10": p10,
            "margin/median": median,
            "normalized_margin": median * np.exp(-self.log_normalizer),
            "lipschitz_over_margin": np.exp(self.log_lipschitz - np.log(np.maximum(median, 0))),
        }
        for name, bound in (("bound", self.bound), ("paper_bound", self.paper_bound)):
            if bound is not None:
                row[name] = bound.value
                row[f"{name}/gamma"] = bound.gamma
                row[f"{name}/samples_needed"] = bound.samples_needed
        row |= {
            f"spectral_norm/{name}": norms.spectral.upper for name, norms in self.layers.items()
        }
        row |= {f"group_norm/{name}": norms.group for name, norms in self.layers.items()}
        return {name: float(value) for name, value in row.items() if value is not None}

    def __repr__(self) -> str:
        return printing.describe(self)

    def save(self, path: str | os.PathLike) -> None:
        """Writes one `.npz` file at exactly this path. An old one stays until the new is whole."""
        fields = dataclasses.asdict(self)
        arrays = {name: array for name in _ARRAYS if (array := fields.pop(name)) is not None}
        with files.replacing(Path(path)) as temporary, temporary.open("wb") as file:
            np.savez(file, report_version=FORMAT_VERSION, fields=json.dumps(fields), **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Report":
        try:
            with open(path, "rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                version, stored = int(file["report_version"]), dict(file)
        except (KeyError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is not a whole lipmargin report: {error}") from error
        if version > FORMAT_VERSION:
            raise ValueError(f"{path} has report format {version}: upgrade lipmargin to read it.")
        fields: dict[str, Any] = json.loads(str(stored["fields"]))
        fields["layers"] = OrderedDict(
            (name, LayerNorms(Interval(*ends), group))
            for name, (ends, group) in fields["layers"].items()
        )
        for name in ("bound", "paper_bound"):
            fields[name] = fields[name] and Bound(**fields[name])
        return cls(**fields, margins=stored["margins"], test_margins=stored.get("test_margins"))
