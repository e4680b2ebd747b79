"""The margin bound by rounding. `docs/rounding.md` has its statement and proof.

- `code` and `arrays` give the lengths of numbers and of arrays, and `message` those of a model.
- `theta` bounds how far rounding moves a margin.
- `search` chooses the steps, and `planning` puts all this together for `analyze`.
- `result` turns a length and a loss into a bound, and `surrogate` is a length to train with.
"""

from lipmargin.bounds.rounding.planning import Plan, Tolerances
from lipmargin.bounds.rounding.result import RoundingBound
from lipmargin.bounds.rounding.surrogate import code_length

__all__ = ["Plan", "RoundingBound", "Tolerances", "code_length"]
