"""What a network's weights and its data tell together."""

import dataclasses
import os
from collections import OrderedDict
from typing import Any, NamedTuple, cast

import numpy as np

from lipmargin import classification
from lipmargin.analysis import printing, storage
from lipmargin.bounds import rows
from lipmargin.bounds.held_out import HeldOutBound
from lipmargin.bounds.rounding import RoundingBound
from lipmargin.bounds.selection import Bound
from lipmargin.bounds.statistics import ErrorBound, Margins
from lipmargin.network.measurement import LayerNorms

ROW_RADII = (0.01, 0.1, 0.3, 1.0)
"""The radii at which a row gives the certified accuracy."""


class AsRun(NamedTuple):
    """How far a half-precision model, as it runs, departs from the real-valued function.

    Attributes:
        train_error: The training error of the model as run.
        test_error: Its test error, or None without a test set.
        largest_margin_change: The largest difference between the two margins of one prediction.
        changed_share: The share of all predictions that are right for only one of the two.
    """

    train_error: float
    test_error: float | None
    largest_margin_change: float
    changed_share: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The result of `analyze`, in NumPy arrays and Python numbers.

    Printing it answers three questions: how good the network is, how far these numbers are from
    the truth, and what to do next. `details()` is the longer form.

    Attributes:
        layers: Each layer's spectral interval and (2,1) norm, in forward order.
        log_lipschitz: ln of an upper bound on the l2 Lipschitz constant. Infinite if none is known.
        log_complexity: ln R_A, the spectral complexity. Infinite if no constant is known.
        data_norm: The Frobenius norm `||X||` of all training inputs.
        delta: The chance that each bound may fail.
        margins: One for each training example, or for each token that is not padding.
        test_margins: The same for the test set, or None.
        bounds: Each bound on the error that the model has, by name.
        earlier_bounds: ln of the leading term of each published bound that covers the network, and
            of lipmargin's.
        missing: Why the report lacks each of the other bounds, by name.
        obstacle: Why no Lipschitz constant is known, or None.
        log_lipschitz_lower: ln of a Jacobian norm that the model attains.
        tight: Whether the Lipschitz constant's ends and the radii come from the longer search.
        classes: The number of classes.
        token_counts: With logits for each token, how many of `margins` each example has.
        test_token_counts: The same for the test set.
        pair_radii: The certified radii from a constant for each pair of classes, or None if the
            report has only one constant for all. Read them as `certified_radii`.
        test_pair_radii: The same for the test set.
        sample_indices: The places of up to 128 training examples, spread evenly.
        local_margins: For that sample, the margin over the norm of its gradient in the input: a
            first-order estimate of the distance to an error.
        attack_distances: For that sample, the distance to a wrongly classified input that was
            found: 0 for an error, and infinite if none was found. None without `tight`.
        space: What the distances are between, in words.
        input_scale: The least length, in the data's own units, of one unit of the model's inputs.
        loose_bits: The bits, by name, of the numbers that might have been learned and that no
            layer or bias covers. The bounds from the training set pay for them.
        as_run: For a half-precision model, how it departs from the function that is reported on.

    >>> import lipmargin
    >>> inputs, kernel = np.float32([[1, 0], [0, -1]]), np.float32([3, 4])
    >>> report = lipmargin.analyze(lambda w, x: x @ w, kernel, inputs, [1, 0])
    >>> report.train_error, report.certified_radii.round(3).tolist()
    (0.0, [0.6, 0.8])
    """

    layers: OrderedDict[str, LayerNorms]
    log_lipschitz: float
    log_complexity: float
    data_norm: float
    delta: float
    margins: np.ndarray
    test_margins: np.ndarray | None
    bounds: dict[str, ErrorBound]
    earlier_bounds: dict[str, float]
    missing: dict[str, str] = dataclasses.field(default_factory=dict)
    obstacle: str | None = None
    log_lipschitz_lower: float | None = None
    tight: bool = False
    classes: int | None = None
    token_counts: np.ndarray | None = None
    test_token_counts: np.ndarray | None = None
    pair_radii: np.ndarray | None = None
    test_pair_radii: np.ndarray | None = None
    sample_indices: np.ndarray | None = None
    local_margins: np.ndarray | None = None
    attack_distances: np.ndarray | None = None
    space: str = "the inputs"
    input_scale: float = 1.0
    loose_bits: dict[str, float] = dataclasses.field(default_factory=dict)
    as_run: AsRun | None = None

    @property
    def n(self) -> int:
        """The number of training examples."""
        return Margins(self.margins, self.token_counts).n

    @property
    def test_n(self) -> int | None:
        """The number of test examples, or None."""
        if self.test_margins is None:
            return None
        return Margins(self.test_margins, self.test_token_counts).n

    @property
    def train_error(self) -> float:
        """The share of `margins` that are not positive."""
        return Margins(self.margins).error_rate

    @property
    def test_error(self) -> float | None:
        """The share of `test_margins` that are not positive, or None."""
        return None if self.test_margins is None else Margins(self.test_margins).error_rate

    @property
    def bound(self) -> Bound | None:
        """lipmargin's covering bound, or None where its proof does not cover the model."""
        return cast(Bound | None, self.bounds.get("bound"))

    @property
    def paper_bound(self) -> Bound | None:
        """The paper's bound, or None where its lemma does not cover the model."""
        return cast(Bound | None, self.bounds.get("paper_bound"))

    @property
    def rounding_bound(self) -> RoundingBound | None:
        """The bound from a code for a rounded copy of the model, or None if it was skipped."""
        return cast(RoundingBound | None, self.bounds.get("rounding_bound"))

    @property
    def test_bound(self) -> HeldOutBound | None:
        """The binomial upper limit on the error, or None without a test set."""
        return cast(HeldOutBound | None, self.bounds.get("test_bound"))

    @property
    def log_normalizer(self) -> float:
        """`ln(R_A ||X|| / n)`."""
        return float(classification.log_normalizer(self.log_complexity, self.n, self.data_norm))

    @property
    @np.errstate(all="ignore")
    def normalized_margins(self) -> np.ndarray:
        """`margins / (R_A ||X|| / n)`, in float64."""
        return self.margins.astype(float) * np.exp(-self.log_normalizer)

    @property
    def certified_radii(self) -> np.ndarray:
        """For each of `margins`, the l2 distance within which the prediction stays right.

        It is 0 for a wrong prediction, and for all if no Lipschitz constant is known.
        """
        return self._radii(self.margins, self.pair_radii)

    @property
    def test_certified_radii(self) -> np.ndarray | None:
        """The same as `certified_radii` for the test set, or None."""
        if self.test_margins is None:
            return None
        return self._radii(self.test_margins, self.test_pair_radii)

    @property
    def sample_radii(self) -> np.ndarray | None:
        """The certified radius of each example at `sample_indices`, or its tokens' least."""
        if self.sample_indices is None:
            return None
        radii = self.certified_radii
        if self.token_counts is not None:
            radii = np.minimum.reduceat(radii, np.cumsum(self.token_counts) - self.token_counts)
        return radii[self.sample_indices]

    def _radii(self, margins: np.ndarray, pair_radii: np.ndarray | None) -> np.ndarray:
        if pair_radii is not None:
            return pair_radii
        return np.asarray(classification.certified_radii(margins, self.log_lipschitz))

    def row(self) -> dict[str, float]:
        """The report's numbers under flat names, for a log or a table.

        Returns:
            The entries that `docs/report.md` lists. What the model lacks is left out.
        """
        quantiles = rows.margin_entries(self.margins.astype(float))
        row: dict[str, Any] = {"train_error": self.train_error, "test_error": self.test_error}
        row |= quantiles | {"log_lipschitz_lower": self.log_lipschitz_lower}
        # Local margins are NaN for a model that JAX cannot differentiate.
        if self.local_margins is not None and not np.isnan(self.local_margins).any():
            row["local_margin/median"] = np.median(self.local_margins)
        if self.obstacle is None:
            row |= {"log_lipschitz": self.log_lipschitz, "log_complexity": self.log_complexity}
            row |= rows.joint_entries(
                self.log_lipschitz,
                self.log_complexity,
                median=quantiles[rows.MEDIAN_MARGIN],
                n=self.n,
                data_norm=self.data_norm,
            )
            row |= _radius_entries("", self.certified_radii)
            row |= _radius_entries("test_", self.test_certified_radii)
        for name, bound in self.bounds.items():
            row[name] = bound.value
            row |= {f"{name}/{key}": value for key, value in bound.row().items()}
        row |= rows.layer_entries(
            {name: norms.spectral.upper for name, norms in self.layers.items()},
            {name: norms.group for name, norms in self.layers.items()},
        )
        return {name: float(value) for name, value in row.items() if value is not None}

    def __repr__(self) -> str:
        return printing.first_screen(self)

    def details(self) -> str:
        """The longer form, to be printed.

        Returns:
            The first screen, then each layer's norms, each bound taken apart, and the leading
            terms of earlier bounds.
        """
        return printing.longer_form(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one `.npz` file, for `Report.load` or `lipmargin plot`.

        Args:
            path: Used as it is, with no suffix added. An earlier report there stays until the new
                one is whole.

        Raises:
            FileExistsError: If `path` holds anything but a lipmargin report.
        """
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        storage.save(fields, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Reads a report that this or any earlier release saved.

        Args:
            path: The file that `save` wrote.

        Returns:
            The report. What its release did not compute has the default of its field.

        Raises:
            ValueError: If the file is damaged, is no report, or is from a later release.
        """
        fields = storage.load(path)
        if fields.get("as_run"):
            fields["as_run"] = AsRun(*fields["as_run"])
        return cls(**fields)


def _radius_entries(prefix: str, radii: np.ndarray | None) -> dict[str, float]:
    if radii is None:
        return {}
    accuracies = classification.certified_accuracy(radii, np.array(ROW_RADII))
    return {
        f"{prefix}certified_radius/median": float(np.median(radii)),
        **{
            f"{prefix}certified_accuracy/{radius:g}": float(accuracy)
            for radius, accuracy in zip(ROW_RADII, accuracies, strict=True)
        },
    }
