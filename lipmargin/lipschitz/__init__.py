"""A model's Lipschitz constant from both sides, and the distances that follow from it."""
