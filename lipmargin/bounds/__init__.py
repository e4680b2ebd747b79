"""The generalization bounds and the steps of their proof. `docs/bound.md` has the mathematics."""
