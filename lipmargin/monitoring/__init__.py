"""Estimates at every training step: the state, the rows and the penalty."""
