"""The generalization bounds and the steps of their proofs. `docs/bound.md` has the mathematics.

`catalog` lists the bounds of a report. Each is a pure function of `statistics.Statistics`.
"""

from lipmargin.bounds import covering, rademacher, theorem

__all__ = ["covering", "rademacher", "theorem"]
