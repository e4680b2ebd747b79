"""The rounding bound's value, and what it is made of."""

import dataclasses
import math

from lipmargin.bounds.binomial import binary_kl, kl_upper_limit


@dataclasses.dataclass(frozen=True)
class RoundingBound:
    """A bound on a model's error, from the length of a code for a rounded copy of it.

    With probability `1 - delta`, the model as given errs on a fresh example with probability at
    most `value`. `docs/rounding.md` has the statement and its proof.

    Attributes:
        margin_loss: The share of training examples on which the rounded copy's margin is at most
            theta, the most that rounding can have moved it. It is at least the training error.
        n: The number of training examples.
        delta: The part of the report's `delta` that is left for the sample, after the intervals'.
        classes: The number of classes.
        parts: The nats of each part of the code: of each array by its name, and of all the rest
            under names in parentheses. Arrays that equal their reference are left out.
        sizes: The number of weights in each array of `parts`.

    Example:
        >>> bound = RoundingBound(0.02, 60_000, 0.01, 10, {"dense": 1000.0}, {"dense": 700})
        >>> round(bound.value, 3), bound.vacuous, round(bound.bits_per_weight["dense"], 1)
        (0.057, False, 2.1)
    """

    margin_loss: float
    n: int
    delta: float
    classes: int
    parts: dict[str, float]
    sizes: dict[str, int]

    @property
    def nats(self) -> float:
        """The length of the whole code. A bit is ln 2 nats."""
        return math.fsum(self.parts.values())

    @property
    def value(self) -> float:
        """The largest q with `kl(margin_loss, q) <= (nats + ln(1 / delta)) / n`, at most 1."""
        return kl_upper_limit(self.margin_loss, self._cost / self.n)

    @property
    def vacuous(self) -> bool:
        """Whether `value` is no better than guessing, which errs at the rate `1 - 1 / classes`."""
        return not self.value < self._guessing_error

    @property
    def samples_needed(self) -> float:
        """The n beyond which the bound beats guessing, were `nats` and `margin_loss` to stay.

        It is infinite if `margin_loss` itself is no better than guessing.
        """
        if not self.margin_loss < self._guessing_error:
            return math.inf
        divergence = binary_kl(self.margin_loss, self._guessing_error)
        return self._cost / divergence if divergence > 0 else math.inf

    @property
    def shares(self) -> dict[str, float]:
        """Each part's share of `nats`. They add up to 1."""
        total = self.nats
        if total == math.inf:  # The model calls code whose numbers cannot be seen.
            return {name: 1.0 if nats == total else 0.0 for name, nats in self.parts.items()}
        return {name: nats / total for name, nats in self.parts.items()}

    @property
    def bits_per_weight(self) -> dict[str, float]:
        """For each array that is written down, its bits over its number of weights."""
        return {name: self.parts[name] / math.log(2) / size for name, size in self.sizes.items()}

    def after_search(self, settings: int) -> "RoundingBound":
        """This bound for a model whose structure or reference was chosen by looking at the data.

        Args:
            settings: How many pairs of a structure and a reference it was chosen from. Learning
                rates, penalties and all else that only changes the weights need not be counted.

        Raises:
            ValueError: If `settings` is below 1.
        """
        if not settings >= 1:
            raise ValueError(f"settings must be at least 1, but is {settings}.")
        nats = self.parts.get("(search)", 0.0) + math.log(settings)
        return dataclasses.replace(self, parts=self.parts | {"(search)": nats})

    def row(self) -> dict[str, float]:
        """What a table of results shows beside `value`."""
        return {
            "margin_loss": self.margin_loss,
            "nats": self.nats,
            "samples_needed": self.samples_needed,
        }

    def details(self) -> dict[str, str]:
        """Labelled lines for the long form of a report."""
        lines = {"margin loss": f"{self.margin_loss:.4g}", "nats of the code": f"{self.nats:,.0f}"}
        bits = self.bits_per_weight
        for name, share in self.shares.items():
            each = f", {bits[name]:.3g} bits a weight" if name in bits else ""
            lines[f"  {name}"] = f"{share:.1%}{each}"
        return lines | {"samples needed to beat guessing": f"{self.samples_needed:.3g}"}

    @property
    def _cost(self) -> float:
        return self.nats - math.log(self.delta)

    @property
    def _guessing_error(self) -> float:
        return 1 - 1 / self.classes
